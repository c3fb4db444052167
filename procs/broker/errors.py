"""pika's failures, as ours."""

import ssl

from pika import exceptions

from procs.errors import Failure


class BrokerUnavailable(Failure):
    """Connect again and go on: no message is at fault."""


class BrokerRefused(BrokerUnavailable):
    """The broker closed a channel over something we asked for. The connection lives."""

    @property
    def not_found(self) -> bool:
        return "NOT_FOUND" in str(self).split()[:2]


def as_unavailable(error: BaseException, where: str) -> BrokerUnavailable:
    if isinstance(error, exceptions.ChannelClosedByBroker):
        return BrokerRefused(f"RabbitMQ: {error.reply_text}")
    if isinstance(error, exceptions.ProbableAuthenticationError | exceptions.AuthenticationError):
        problem = "login refused (check RABBITMQ_USERNAME and RABBITMQ_PASSWORD)"
    elif isinstance(error, exceptions.ProbableAccessDeniedError):
        problem = "access refused (check RABBITMQ_VHOST and the user's permissions on it)"
    elif isinstance(error, exceptions.ConnectionClosedByBroker):
        problem = error.reply_text
    elif isinstance(error, exceptions.AMQPHeartbeatTimeout):
        problem = "its heartbeats stopped"
    elif isinstance(error, exceptions.StreamLostError):
        problem = "the connection was lost"
    elif isinstance(cause := _root_cause(error), ssl.SSLCertVerificationError):
        problem = f"bad certificate: {cause.verify_message} (check RABBITMQ_HOST and RABBITMQ_CA_FILE)"
    else:
        detail = getattr(cause, "strerror", None) or "no AMQP answer"
        problem = f"{detail} (check that it is up, and RABBITMQ_HOST, RABBITMQ_PORT and RABBITMQ_TLS)"
    return BrokerUnavailable(f"RabbitMQ at {where}: {problem}")


def _root_cause(error: BaseException) -> BaseException:
    """pika wraps a failed connection attempt several times, each time in a different way."""
    wrapped = [getattr(error, "exception", None), *getattr(error, "exceptions", ()), *error.args]
    inner = next((each for each in wrapped if isinstance(each, BaseException)), None)
    return _root_cause(inner) if inner else error
