"""Every setting, declared once. A field's name in capitals is its environment variable."""

import difflib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any

from db.model.data_types import QUEUE_TYPES
from db.model.versions import USUAL_MAX_AGE_DAYS
from procs.runtime import setting_kinds as kinds
from procs.runtime.errors import UsageError
from procs.runtime.setting_kinds import Server

_FROM_FILES = ("_USERNAME", "_PASSWORD", "_TOKEN")
LOCAL_FOLDER_VARIABLE = "BRAINZTABLEINATOR_LOCAL"  # set by `local`, and in the settings.sh that it writes
# Known to the service that we replace, or to the servers' own images. They do no harm.
_NOT_MISTAKES = {"POSTGRES_BATCH_MODE", "POSTGRES_POOL_MIN_SIZE", "RABBITMQ_HOME", "POSTGRES_HOME"}


class DatabaseNotNamed(UsageError):
    """A setting that says which database to use is missing, perhaps among other problems."""


def _setting[T](default: T, parse: Callable[[str], T], required_as: str = "", *, secret: bool = False) -> T:
    return field(default=default, repr=not secret, metadata={"parse": parse, "required_as": required_as})


@dataclass(frozen=True)
class Settings:
    postgres_host: kinds.Hosts = _setting((), kinds.hosts, "the database server, as host or host:port")
    postgres_port: int = _setting(5432, kinds.port)
    postgres_username: str = _setting("", str, "the database role (or set POSTGRES_USERNAME_FILE)")
    postgres_password: str = _setting("", str, "its password (or set POSTGRES_PASSWORD_FILE)", secret=True)
    postgres_database: str = _setting("", str, "the name of the database")
    postgres_tls: bool = _setting(False, kinds.switch)
    postgres_ca_file: str = _setting("", kinds.ca_file)
    postgres_pool_max_size: int = _setting(12, kinds.whole_number(1, 10_000))
    postgres_writers: int = _setting(2, kinds.whole_number(1, 64))
    postgres_batch_size: int = _setting(2000, kinds.whole_number(1, 100_000))
    postgres_batch_flush_interval: float = _setting(0.05, kinds.seconds)
    rabbitmq_host: kinds.Hosts = _setting((Server("rabbitmq"),), kinds.hosts)
    rabbitmq_port: int = _setting(0, kinds.port)
    rabbitmq_username: str = _setting("discogsography", str)
    rabbitmq_password: str = _setting("discogsography", str, secret=True)
    rabbitmq_vhost: str = _setting("/", kinds.amqp_name)
    rabbitmq_tls: bool = _setting(False, kinds.switch)
    rabbitmq_ca_file: str = _setting("", kinds.ca_file)
    musicbrainz_exchange_prefix: str = _setting("discogsography-musicbrainz", kinds.amqp_name)
    data_types: tuple[str, ...] = _setting(tuple(QUEUE_TYPES), kinds.data_types)
    prune_after_import: bool = _setting(False, kinds.switch)
    consumer_cancel_delay: float = _setting(300.0, kinds.seconds)
    queue_check_interval: float = _setting(3600.0, kinds.positive_seconds)
    stuck_check_interval: float = _setting(30.0, kinds.positive_seconds)
    heartbeat_timeout: float = _setting(60.0, kinds.positive_seconds)
    batch_timeout: float = _setting(120.0, kinds.positive_seconds)
    topology_refresh_interval: float = _setting(30.0, kinds.seconds)
    startup_delay: float = _setting(5.0, kinds.seconds)
    startup_idle_timeout: float = _setting(30.0, kinds.seconds)
    idle_log_interval: float = _setting(300.0, kinds.positive_seconds)
    progress_log_interval: float = _setting(10.0, kinds.positive_seconds)
    log_level: str = _setting("INFO", kinds.log_level)
    health_host: str = _setting("127.0.0.1", lambda text: kinds.hosts(text)[0].host)
    health_port: int = _setting(8010, kinds.port)
    control_socket: str = _setting("/tmp/brainztableinator.sock", str)
    shutdown_supervisord: bool = _setting(False, kinds.switch)
    musicbrainz_dumps_url: str = _setting(
        "https://data.metabrainz.org/pub/musicbrainz/data/json-dumps", kinds.web_address
    )
    musicbrainz_export_url: str = _setting(
        "https://data.metabrainz.org/pub/musicbrainz/data/fullexport", kinds.web_address
    )
    metabrainz_api_url: str = _setting("https://metabrainz.org/api/musicbrainz", kinds.web_address)
    metabrainz_token: str = _setting("", str.strip, secret=True)
    download_timeout: float = _setting(30.0, kinds.positive_seconds)
    mirror_max_age_days: int = _setting(USUAL_MAX_AGE_DAYS, kinds.whole_number(1, 36_500))
    sync_interval: float = _setting(900.0, kinds.positive_seconds)

    # These are not variables of their own.
    database_url: str | None = field(default=None, repr=False)  # from --database, in place of POSTGRES_*
    files: tuple[tuple[str, str], ...] = ()  # the settings that came from a NAME_FILE, each with its path
    local_folder: str | None = None
    warnings: tuple[str, ...] = ()

    @property
    def writers_per_type(self) -> int:
        return min(self.postgres_writers, self.postgres_pool_max_size // len(self.data_types))

    @property
    def broker_uses_tls(self) -> bool:
        return self.rabbitmq_tls or bool(self.rabbitmq_ca_file)

    @property
    def brokers(self) -> list[tuple[str, int]]:
        usual_port = self.rabbitmq_port or (5671 if self.broker_uses_tls else 5672)
        return [(server.host, server.port or usual_port) for server in self.rabbitmq_host]

    @property
    def health_url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.health_host, self.health_host)
        return f"http://{Server(host, self.health_port)}"

    def secret(self, name: str) -> str:
        """A username, password or token. Its file is read each time, since it may have been changed."""
        if path := dict(self.files).get(name):
            with suppress(ValueError):  # as while it is being replaced
                return _read_secret(path)
        return str(getattr(self, name))

    def variable(self, name: str) -> str:
        """The variable that a setting came from."""
        return name.upper() + ("_FILE" if name in dict(self.files) else "")

    def advice_for_silence(self, variables: str) -> str:
        """What to do when a server does not answer."""
        if self.local_folder:
            logs = f"see the logs in {self.local_folder}"
            return f"start `brainztableinator local` if it is not running, or {logs}"
        return f"check that it is up, and {variables}"

    def shown(self) -> dict[str, Any]:
        """The effective settings, secrets hidden."""
        values = {each.name: getattr(self, each.name) if each.repr else "(hidden)" for each in declared()}
        values["data_types"] = ",".join(self.data_types)
        _, values["rabbitmq_port"] = self.brokers[0]
        for name in ("postgres_host", "rabbitmq_host"):
            values[name] = ",".join(map(str, getattr(self, name)))
        for name in ("musicbrainz_dumps_url", "musicbrainz_export_url", "metabrainz_api_url"):
            values[name] = without_secrets(values[name])
        return {name.upper(): value for name, value in values.items()}


def declared() -> list[Field[Any]]:
    return [each for each in fields(Settings) if each.metadata]


def without_secrets(url: str) -> str:
    """An address without its login and its query."""
    scheme, _, rest = url.partition("?")[0].partition("://")
    authority, slash, path = rest.partition("/")
    return f"{scheme}://{authority.rpartition('@')[2]}{slash}{path}"


def load_settings(environment: Mapping[str, str] = os.environ, *, with_database: bool = True) -> Settings:
    """Raises UsageError, naming every variable that is missing or malformed."""
    values: dict[str, Any] = {}
    problems, files = [], []
    error_class = UsageError
    for setting in declared():
        name = setting.name.upper()
        text = environment.get(name, "")
        text = text.strip() if setting.repr else text.strip("\r\n")
        if name.endswith(_FROM_FILES) and (path := environment.get(f"{name}_FILE", "").strip()):
            files.append((setting.name, str(Path(path).absolute())))
            try:
                text = _read_secret(path)
            except ValueError as error:
                problems.append(f"{name}_FILE {error}")
                continue
        try:
            if text:
                text.encode()  # refuses bytes that are not UTF-8
                values[setting.name] = setting.metadata["parse"](text)
            elif with_database and setting.metadata["required_as"]:
                problems.append(f"{name} is not set; it should be {setting.metadata['required_as']}")
                error_class = DatabaseNotNamed
        except ValueError as error:
            # The value is not quoted: it may be a URL with a password in it.
            problems.append(f"{name} should be {'UTF-8' if isinstance(error, UnicodeError) else error}")

    warnings = (*_near_misses(environment), *_padded_passwords(values))
    local_folder = environment.get(LOCAL_FOLDER_VARIABLE)
    settings = Settings(**values, files=tuple(files), local_folder=local_folder, warnings=warnings)
    if not settings.writers_per_type:
        problems.append(f"POSTGRES_POOL_MAX_SIZE should be at least {len(settings.data_types)}, one a type")
    if problems:
        raise error_class("\n  ".join(["Fix these environment variables:", *problems, *warnings]))
    return settings


def _read_secret(path: str) -> str:
    try:
        content = Path(path).read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise ValueError(f"should be the path of a readable file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError("names a file that is not UTF-8 text: save it as UTF-8") from None
    if not content or not content.isprintable():
        raise ValueError("names a file that should hold one line of UTF-8 text")
    return content


def _near_misses(environment: Mapping[str, str]) -> list[str]:
    ours = [each.name.upper() for each in declared()]
    ours += [f"{name}_FILE" for name in ours if name.endswith(_FROM_FILES)]
    found = []
    for name in sorted(environment.keys() - {*ours, *_NOT_MISTAKES}):
        spelled = name.strip().upper().replace("SSL", "TLS")
        close = difflib.get_close_matches(spelled, ours, n=1, cutoff=0.84)
        if close and close[0] not in environment:
            found.append(f"{name} is not a setting, and has no effect: did you mean {close[0]}?")
    return found


def _padded_passwords(values: Mapping[str, Any]) -> list[str]:
    return [
        f"{name.upper()} starts or ends with a space, which is taken as part of the password"
        for name, value in values.items()
        if name.endswith("_password") and value != value.strip()
    ]
