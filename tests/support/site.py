"""One test's own database and queues on shared servers, and the model of what was sent there."""

import os
import subprocess
import sys
import uuid
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pika
import psycopg

from procs.local.daemon import free_port
from procs.runtime.database import connection_parameters, new_database
from procs.runtime.settings import load_settings
from tests.support.messages import TYPES, encode, file_complete
from tests.support.model import Model
from tests.support.service import Service
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
NEVER_TOO_OLD = "36500"  # the tests' dumps have fixed dates
PERSISTENT = {"content_type": "application/json", "delivery_mode": 2}


class Site:
    def __init__(self, server_environment, *, is_own=True, popen=subprocess.Popen):
        """Unless it is its own, it is the servers' usual database and queues, which need no `close`."""
        self.name = f"test_{uuid.uuid4().hex[:12]}" if is_own else "discogsography-musicbrainz"
        self.model = Model()
        self.services = []
        self.popen = popen
        self._is_own = is_own
        self._idle = []  # connections, since opening one for each look would be most of a test's work
        self.settings = load_settings(server_environment)
        if not is_own:
            return
        self._cleanup = ExitStack()
        # Not pytest's folder, whose path can be too long for a socket.
        self.folder = Path(self._cleanup.enter_context(TemporaryDirectory(prefix="site-")))
        self._admin = connection_parameters(load_settings(server_environment))
        self.environment = server_environment | {
            "PATH": os.environ["PATH"],
            "POSTGRES_DATABASE": self.name,
            "MUSICBRAINZ_EXCHANGE_PREFIX": self.name,
            "STARTUP_DELAY": "0",
            "MIRROR_MAX_AGE_DAYS": NEVER_TOO_OLD,
            # So that no test can reach MusicBrainz's real servers.
            "MUSICBRAINZ_DUMPS_URL": "http://127.0.0.1:1",
            "MUSICBRAINZ_EXPORT_URL": "http://127.0.0.1:1",
            "METABRAINZ_API_URL": "http://127.0.0.1:1",
            "HEALTH_PORT": str(free_port()),
            "CONTROL_SOCKET": str(self.folder / "control.sock"),
        }
        self.settings = load_settings(self.environment)
        self.administer(f"CREATE DATABASE {self.name}")

    def close(self):
        self._cleanup.close()
        self.administer(f"DROP DATABASE {self.name} WITH (FORCE)")
        with self.channel() as channel:
            for kind in TYPES:
                for queue in (self.queue(kind), self.queue(kind) + ".dlq"):
                    channel.queue_delete(queue)
                for exchange in (self.exchange(kind), self.queue(kind) + ".dlx"):
                    channel.exchange_delete(exchange)

    def administer(self, statement):
        self._hang_up()  # it may concern them
        with psycopg.connect(**self._admin, autocommit=True) as connection:
            connection.execute(statement)

    def connect(self):
        return psycopg.connect(**connection_parameters(self.settings), autocommit=True)

    def database(self, **settings):
        return self.closing(new_database(replace(self.settings, **settings)))

    def closing(self, resource):
        return self.entering(closing(resource))

    def entering(self, context):
        return self._cleanup.enter_context(context)

    def sql(self, query, parameters=None):
        def ask(connection):
            cursor = connection.execute(query, parameters)
            return cursor.fetchall() if cursor.description else None

        return self._on_connection(ask)

    def _on_connection(self, job):
        try:
            connection, is_new = self._idle.pop(), False
        except IndexError:
            connection, is_new = self.connect(), True
        try:
            return job(connection)
        except psycopg.Error:
            if is_new or not connection.broken:
                raise
            return self._on_connection(job)
        finally:
            if self._is_own and not connection.broken:
                self._idle.append(connection)
            else:
                connection.close()

    def _hang_up(self):
        while self._idle:
            self._idle.pop().close()

    def value(self, query, parameters=None):
        return self.sql(query, parameters)[0][0]

    def count(self, table):
        return self.value(f"SELECT count(*) FROM musicbrainz.{table}")

    def slow_down_writes(self, seconds):
        """Inside each batch's first transaction, which even an unchanged batch has."""
        self.sql(
            f"""
            CREATE OR REPLACE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN PERFORM pg_sleep({seconds}); RETURN NULL; END';
            CREATE OR REPLACE TRIGGER dawdle AFTER INSERT ON musicbrainz.ingest_sightings
                EXECUTE FUNCTION dawdle()
            """
        )

    @contextmanager
    def locked(self, table):
        with self.connect() as connection, connection.transaction():
            connection.execute(f"LOCK musicbrainz.{table}")
            yield

    @contextmanager
    def row_locked(self, table, mbid):
        with self.connect() as connection, connection.transaction():
            connection.execute(f"SELECT FROM musicbrainz.{table} WHERE mbid = %s FOR UPDATE", [mbid])
            yield

    def add_trigger(self, table, body, when="BEFORE INSERT OR UPDATE"):
        """A user's row trigger, which `DROP FUNCTION meddle CASCADE` removes."""
        is_deferred = when.startswith("AFTER")
        self.sql(
            f"""
            CREATE OR REPLACE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql
                AS $$ BEGIN {body}; RETURN coalesce(NEW, OLD); END $$;
            CREATE {"CONSTRAINT" * is_deferred} TRIGGER meddle {when} ON musicbrainz.{table}
                {"INITIALLY DEFERRED" * is_deferred} FOR EACH ROW EXECUTE FUNCTION meddle()
            """
        )

    def names(self, table):
        return [name for (name,) in self.sql(f"SELECT name FROM musicbrainz.{table} ORDER BY mbid")]

    def exchange(self, kind):
        return f"{self.name}-{kind}"

    def queue(self, kind):
        return f"{self.name}-brainztableinator-{kind}"

    @contextmanager
    def channel(self):
        settings = self.settings
        login = pika.PlainCredentials(settings.rabbitmq_username, settings.rabbitmq_password)
        parameters = [
            pika.ConnectionParameters(*broker, settings.rabbitmq_vhost, login, heartbeat=0)
            for broker in settings.brokers
        ]
        with pika.BlockingConnection(parameters) as connection:
            yield connection.channel()

    def declare(self, kinds=TYPES):
        """As the pipeline does. The broker would refuse the service's declaration if it differed."""
        with self.channel() as channel:
            for kind in kinds:
                queue = self.queue(kind)
                quorum = {
                    "x-queue-type": "quorum",
                    "x-delivery-limit": 20,
                    "x-dead-letter-exchange": f"{queue}.dlx",
                }
                for exchange, name, arguments in (
                    (self.exchange(kind), queue, quorum),
                    (f"{queue}.dlx", f"{queue}.dlq", {"x-queue-type": "classic"}),
                ):
                    channel.exchange_declare(exchange, "fanout", durable=True)
                    channel.queue_declare(name, durable=True, arguments=arguments)
                    channel.queue_bind(name, exchange, "")

    def publish(self, kind, messages, headers=None, exchange=None):
        """Dictionaries enter the model; bytes, which tests use for bad messages, do not."""
        properties = pika.BasicProperties(**PERSISTENT, headers=headers)
        with self.channel() as channel:
            channel.tx_select()
            for number, message in enumerate(messages, 1):
                channel.basic_publish(exchange or self.exchange(kind), "", encode(message), properties)
                if number % 2000 == 0 or number == len(messages):
                    channel.tx_commit()
        self.model.receive(kind, messages)

    def publish_dump(self, dump):
        for kind, messages in dump.items():
            self.publish(kind, [*messages, file_complete(len(messages))])

    def look_at(self, queue):
        with self.channel() as channel:
            return channel.queue_declare(queue, passive=True).method

    def messages_in(self, queue):
        """Headers and body of each, left where they are."""
        found = []
        with self.channel() as channel:
            while (delivery := channel.basic_get(queue))[0]:
                found.append((delivery[1].headers or {}, delivery[2]))
        return found

    def dead_letters(self, kind):
        return self.messages_in(self.queue(kind) + ".dlq")

    def start(self, *, healthy=True, command=(BIN / "brainztableinator", "run"), **settings):
        environment = self.environment | {name: str(value) for name, value in settings.items()}
        service = Service(command, environment, self.folder / f"service-{len(self.services)}.log", self.popen)
        self.services.append(service)
        self._cleanup.callback(service.kill)
        if healthy:
            service.wait_for("healthy")
        return service

    def start_another(self, **settings):
        port = free_port()
        return self.start(HEALTH_PORT=port, CONTROL_SOCKET=self.folder / f"{port}.sock", **settings)

    def launch(self, *arguments, **settings):
        """A command that is left running, with its output in one pipe."""
        environment = self.environment | {name: str(value) for name, value in settings.items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = self.popen(
            [BIN / "brainztableinator", *arguments], env=environment, cwd=self.folder, **pipes
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def command(self, *arguments, status=0, stdin=b"", program=BIN / "brainztableinator", **settings):
        environment = self.environment | {name: str(value) for name, value in settings.items()}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with self.popen([program, *arguments], env=environment, cwd=self.folder, **pipes) as process:
            try:
                output = process.communicate(stdin)
            finally:
                process.kill()  # if the test has timed out
        done = subprocess.CompletedProcess(arguments, process.returncode, *map(bytes.decode, output))
        assert status in (None, done.returncode), (done.returncode, done.stdout, done.stderr)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def differences(self):
        return self._on_connection(self.model.differences)

    def assert_exact(self, dead_letters=0, seconds=60):
        """Once the queues are empty, the tables are the model's, and no other message was set aside."""
        running = [service for service in self.services if service.process.poll() is None]

        def settled():
            if any(service.progress().get("totals", {}).get("backlog") != 0 for service in running):
                return False
            return (
                not any(self.look_at(self.queue(k)).message_count for k in kinds) and not self.differences()
            )

        kinds = {kind for s in running for kind in eventually(s.progress)["types"]}
        try:
            eventually(settled, seconds, interval=0.1)
        except AssertionError:
            consumers = [service.health().get("consumers") for service in running]
            raise AssertionError(f"{consumers}\n{self.differences()}") from None
        if dead_letters is not None:
            queues = [f"{self.queue(kind)}.dlq" for kind in kinds]
            eventually(lambda: sum(self.look_at(queue).message_count for queue in queues) == dead_letters, 5)
