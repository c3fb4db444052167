"""What `check` tries. Nothing here changes anything."""

import asyncio
import os
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from db import lease, mirror_status, schema
from db.connection import Connection, Database
from db.model.data_types import QUEUE_TYPES
from procs.broker.connection import connect
from procs.broker.topology import Topology, inspect, look_at
from procs.runtime.database import open_database
from procs.runtime.errors import Failure
from procs.runtime.settings import Settings

_OLDEST_BROKER = (3, 10)  # the first whose quorum queues return messages in order


class Outcome(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"


@dataclass
class Result:
    check: str
    outcome: Outcome
    detail: str


def run_checks(settings: Settings) -> list[Result]:
    results = [Result("settings", Outcome.OK, "all valid")]
    results += [Result("settings", Outcome.WARNING, warning) for warning in settings.warnings]
    is_mirror = False
    try:
        with open_database(settings, any_version=True) as database:
            for result in _check_database(settings, database):
                results.append(result)  # one by one, to keep those before a failure
                is_mirror |= result.check == "mirror"
            is_mirror = is_mirror and not _has_had_consumer(database)
    except Failure as failure:
        results.append(Result("PostgreSQL", Outcome.FAILED, str(failure)))
    if settings.database_url is not None or (is_mirror and not os.getenv("RABBITMQ_HOST")):
        return results
    try:
        results += asyncio.run(_check_broker(settings))
    except Failure as failure:
        if is_mirror:
            results.append(
                Result("RabbitMQ", Outcome.WARNING, f"only `run` and `publish` need it: {failure}")
            )
        else:
            results.append(Result("RabbitMQ", Outcome.FAILED, str(failure)))
    return results


def _has_had_consumer(database: Database) -> bool:
    with database.reading() as connection:
        return lease.has_had_consumer(connection)


def _check_mirror(connection: Connection) -> Iterator[Result]:
    rows = mirror_status.read(connection)
    if behind := next((row for row in rows if not row.is_current), None):
        yield Result("mirror", Outcome.WARNING, f"{behind.entity_type}: {behind.reason}")
    elif rows:
        yield Result("mirror", Outcome.OK, "current")


def _check_database(settings: Settings, database: Database) -> Iterator[Result]:
    with database.reading() as connection:
        server_version = connection.info.parameter_status("server_version")
        yield Result("PostgreSQL", Outcome.OK, f"connected, version {server_version}")
        version, role = schema.current_version(connection), connection.info.user
        if version == schema.CORE.latest_version:
            yield Result("schema", Outcome.OK, f"version {version}, up to date")
            data_types = [QUEUE_TYPES[name] for name in settings.data_types]
            grants = schema.missing_grants(connection, data_types)
            detail = (
                f"as the tables' owner, run: {' '.join(grants)}" if grants else f"{role} may read and write"
            )
            yield Result("privileges", Outcome.FAILED if grants else Outcome.OK, detail)
            if tables := schema.published_without_identity(connection):
                cure = "run `brainztableinator migrate`, or give them a REPLICA IDENTITY"
                detail = f"{', '.join(tables)} are published, and cannot be written without a key: {cure}"
                yield Result("replication", Outcome.FAILED, detail)
            if not grants:
                yield from _check_mirror(connection)
        else:
            behind = f"version {version} of {schema.CORE.latest_version}"
            if schema.may_migrate(connection):
                yield Result(
                    "schema", Outcome.WARNING, f"{behind}; `run` or `migrate` will bring it up to date"
                )
                yield Result("privileges", Outcome.OK, f"{role} may migrate")
            else:
                fix = "run `brainztableinator migrate` as the owner of the database or of its tables"
                yield Result("schema", Outcome.FAILED, f"{behind}, and {role} may not migrate: {fix}")


async def _check_broker(settings: Settings) -> list[Result]:
    async with connect(settings, "check") as broker:
        version = str((broker.raw.server_properties or {}).get("version", "0"))
        if tuple(int(part) for part in version.split(".")[:2] if part.isdecimal()) < _OLDEST_BROKER:
            return [Result("RabbitMQ", Outcome.FAILED, f"version {version} is too old: upgrade to 4")]
        results = [Result("RabbitMQ", Outcome.OK, f"connected to {broker.where}, version {version}")]
        for name in settings.data_types:
            topology = Topology(settings.musicbrainz_exchange_prefix, name)
            missing, problems = await inspect(broker, topology)
            if problems:
                outcome, detail = Outcome.FAILED, "; ".join(problems)
            elif missing:
                outcome = Outcome.WARNING
                detail = f"{missing[-1]} is missing; `run` or `publish` will declare it"
            else:
                outcome, detail = Outcome.OK, "exchanges and queues are as they should be"
            results.append(Result(f"topology of {name}", outcome, detail))
            if topology.dead_letter_queue not in missing:
                letters = await look_at(await broker.channel(), topology.dead_letter_queue)
                if count := letters.message_count:
                    detail = f"{count:,} waiting: `brainztableinator dlq list {name}` says why"
                    results.append(Result(f"dead letters of {name}", Outcome.WARNING, detail))
        return results
