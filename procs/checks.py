"""What `check` tries. Nothing here changes anything."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from db import schema
from db.connection import Database
from db.data_types import DATA_TYPES
from procs.broker.connection import connect
from procs.broker.topology import Topology, inspect
from procs.database import open_database
from procs.errors import Failure
from procs.logs import silence_libraries
from procs.settings import Settings

_OLDEST_BROKER = (3, 10)  # the first whose quorum queues return messages in order


@dataclass
class Result:
    check: str
    outcome: str  # ok, warning or failed
    detail: str


def run_checks(settings: Settings) -> list[Result]:
    silence_libraries()
    results = [Result("settings", "ok", "all valid")]
    results += [Result("settings", "warning", warning) for warning in settings.warnings]
    try:
        with open_database(settings, any_version=True) as database:
            for result in _check_database(settings, database):
                results.append(result)  # one by one, to keep those before a failure
    except Failure as failure:
        results.append(Result("PostgreSQL", "failed", str(failure)))
    try:
        results += asyncio.run(_check_broker(settings))
    except Failure as failure:
        results.append(Result("RabbitMQ", "failed", str(failure)))
    return results


def _check_database(settings: Settings, database: Database) -> Iterator[Result]:
    with database.reading() as connection:
        server_version = connection.info.parameter_status("server_version")
        yield Result("PostgreSQL", "ok", f"connected, version {server_version}")
        version, role = schema.current_version(connection), settings.postgres_username
        if version == schema.LATEST_VERSION:
            yield Result("schema", "ok", f"version {version}, up to date")
            data_types = [DATA_TYPES[name] for name in settings.data_types]
            grants = schema.missing_grants(connection, data_types)
            detail = (
                f"as the tables' owner, run: {' '.join(grants)}" if grants else f"{role} may read and write"
            )
            yield Result("privileges", "failed" if grants else "ok", detail)
        else:
            behind = f"version {version} of {schema.LATEST_VERSION}"
            if schema.may_migrate(connection):
                yield Result("schema", "warning", f"{behind}; `run` or `migrate` will bring it up to date")
                yield Result("privileges", "ok", f"{role} may migrate")
            else:
                fix = "run `brainztableinator migrate` as the owner of the database or of its tables"
                yield Result("schema", "failed", f"{behind}, and {role} may not migrate: {fix}")


async def _check_broker(settings: Settings) -> list[Result]:
    async with connect(settings, "check") as broker:
        version = str((broker.raw.server_properties or {}).get("version", "0"))
        if tuple(int(part) for part in version.split(".")[:2] if part.isdecimal()) < _OLDEST_BROKER:
            return [Result("RabbitMQ", "failed", f"version {version} is too old: upgrade to 4")]
        results = [Result("RabbitMQ", "ok", f"connected to {broker.where}, version {version}")]
        for name in settings.data_types:
            missing, problems = await inspect(broker, Topology(settings.musicbrainz_exchange_prefix, name))
            if problems:
                outcome, detail = "failed", "; ".join(problems)
            elif missing:
                outcome, detail = "warning", f"{missing[-1]} is missing; `run` or `publish` will declare it"
            else:
                outcome, detail = "ok", "exchanges and queues are as they should be"
            results.append(Result(f"topology of {name}", outcome, detail))
        return results
