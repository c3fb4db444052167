"""pika's failures, as ours."""

import socket
import ssl

from pika import exceptions

from db.errors import Outage
from procs.runtime.errors import Failure
from procs.runtime.settings import Settings

_LOGIN = ("rabbitmq_username", "rabbitmq_password")


class BrokerUnavailable(Failure, Outage):
    """Connect again and go on: no message is at fault."""

    was_connected = True


class BrokerRefused(BrokerUnavailable):
    """The broker closed a channel over something we asked for. The connection lives."""

    @property
    def not_found(self) -> bool:
        return "NOT_FOUND" in str(self).split()[:2]

    @property
    def is_node_down(self) -> bool:
        return self.not_found and "is down or inaccessible" in str(self)

    @property
    def is_locked(self) -> bool:
        return "RESOURCE_LOCKED" in str(self).split()[:2]


class BrokerUnreachable(BrokerUnavailable):
    was_connected = False


def as_unavailable(error: BaseException, where: str, settings: Settings) -> BrokerUnavailable:
    if isinstance(error, exceptions.ChannelClosedByBroker):
        return BrokerRefused(f"RabbitMQ: {error.reply_text}")
    if isinstance(error, exceptions.ProbableAuthenticationError | exceptions.AuthenticationError):
        problem = f"login refused (check {' and '.join(map(settings.variable, _LOGIN))})"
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
    elif isinstance(cause, socket.gaierror):
        problem = f"{cause.strerror} (check RABBITMQ_HOST)"
    elif isinstance(cause, OSError) and cause.strerror and not isinstance(cause, ssl.SSLError):
        has_own_port = all(server.port for server in settings.rabbitmq_host)
        variables = "RABBITMQ_HOST" if has_own_port else "RABBITMQ_HOST and RABBITMQ_PORT"
        problem = f"{cause.strerror} ({settings.advice_for_silence(variables)})"
    else:
        expected = "AMQP over TLS" if settings.broker_uses_tls else "plain AMQP"
        problem = f"it does not answer in {expected} (check RABBITMQ_PORT and RABBITMQ_TLS)"
    return BrokerUnavailable(f"RabbitMQ at {where}: {problem}")


def _root_cause(error: BaseException) -> BaseException:
    """pika wraps a failed connection attempt several times, each time in a different way."""
    wrapped = [getattr(error, "exception", None), *getattr(error, "exceptions", ()), *error.args]
    inner = next((each for each in wrapped if isinstance(each, BaseException)), None)
    return _root_cause(inner) if inner else error
