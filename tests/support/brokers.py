"""Doing things to a private RabbitMQ."""

import subprocess


def rabbitmqctl(broker, *arguments):
    command = [broker.scripts / "rabbitmqctl", "--quiet", *arguments]
    return subprocess.check_output(command, env=broker.erlang_environment, text=True)


def crash(broker):
    # A quorum queue that is under a second old is not yet registered on disk, and would come back dead.
    rabbitmqctl(broker, "eval", "[dets:sync(Table) || Table <- dets:all()].")
    broker.stop(patience=0)


def start(broker):
    broker.begin_starting()
    broker.finish_starting()
