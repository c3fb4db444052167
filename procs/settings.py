"""Every setting, declared once. A field's name in capitals is its environment variable."""

import os
import ssl
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from db.data_types import DATA_TYPES
from procs import setting_kinds as kinds
from procs.errors import UsageError

T = TypeVar("T")


def _setting(default: T, parse: Callable[[str], T], required_as: str = "", *, secret: bool = False) -> T:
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
    rabbitmq_host: kinds.Hosts = _setting((("rabbitmq", None),), kinds.hosts)
    rabbitmq_port: int = _setting(0, kinds.port)
    rabbitmq_username: str = _setting("discogsography", str)
    rabbitmq_password: str = _setting("discogsography", str, secret=True)
    rabbitmq_vhost: str = _setting("/", kinds.amqp_name)
    rabbitmq_tls: bool = _setting(False, kinds.switch)
    rabbitmq_ca_file: str = _setting("", kinds.ca_file)
    musicbrainz_exchange_prefix: str = _setting("discogsography-musicbrainz", kinds.amqp_name)
    data_types: tuple[str, ...] = _setting(tuple(DATA_TYPES), kinds.data_types)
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
    health_host: str = _setting("127.0.0.1", lambda text: kinds.hosts(text)[0][0])
    health_port: int = _setting(8010, kinds.port)
    control_socket: str = _setting("/tmp/brainztableinator.sock", str)
    shutdown_supervisord: bool = _setting(False, kinds.switch)

    @property
    def writers_per_type(self) -> int:
        return min(self.postgres_writers, self.postgres_pool_max_size // len(self.data_types))

    @property
    def broker_uses_tls(self) -> bool:
        return self.rabbitmq_tls or bool(self.rabbitmq_ca_file)

    @property
    def brokers(self) -> list[tuple[str, int]]:
        usual_port = self.rabbitmq_port or (5671 if self.broker_uses_tls else 5672)
        return [(host, port or usual_port) for host, port in self.rabbitmq_host]

    @property
    def database_parameters(self) -> dict[str, Any]:
        parameters = {
            "host": ",".join(host for host, _ in self.postgres_host),
            "port": ",".join(str(port or self.postgres_port) for _, port in self.postgres_host),
            "user": self.postgres_username,
            "password": self.postgres_password,
            "dbname": self.postgres_database,
        }
        if self.postgres_tls or self.postgres_ca_file:
            # The libpq in psycopg's wheel does not know where this system keeps its certificates.
            trusted = self.postgres_ca_file or os.environ.get("PGSSLROOTCERT")
            trusted = trusted or ssl.get_default_verify_paths().cafile or "system"
            parameters |= {"sslmode": "verify-full", "sslrootcert": trusted}
        return parameters

    @property
    def health_url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.health_host, self.health_host)
        return f"http://{address(host, self.health_port)}"

    @property
    def warnings(self) -> list[str]:
        passwords = {"POSTGRES_PASSWORD": self.postgres_password, "RABBITMQ_PASSWORD": self.rabbitmq_password}
        return [
            f"{name} starts or ends with a space, which is taken as part of the password"
            for name, password in passwords.items()
            if password != password.strip()
        ]

    def shown(self) -> dict[str, Any]:
        """The effective settings, secrets hidden."""
        values = {each.name: getattr(self, each.name) if each.repr else "(hidden)" for each in fields(self)}
        values["data_types"] = ",".join(self.data_types)
        values["rabbitmq_port"] = self.brokers[0][1]
        for name in ("postgres_host", "rabbitmq_host"):
            values[name] = ",".join(address(host, port) for host, port in getattr(self, name))
        return {name.upper(): value for name, value in values.items()}


def address(host: str, port: int | None) -> str:
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


def load_settings(environment: Mapping[str, str] = os.environ, *, with_database: bool = True) -> Settings:
    """Raises UsageError, naming every variable that is missing or malformed."""
    values, problems = {}, []
    for setting in fields(Settings):
        name = setting.name.upper()
        try:
            text = _text_of(setting, environment)
        except ValueError as error:
            problems.append(f"{name}_FILE {error}")
            continue
        try:
            if text:
                text.encode()  # refuses bytes that are not UTF-8
                values[setting.name] = setting.metadata["parse"](text)
            elif with_database and setting.metadata["required_as"]:
                problems.append(f"{name} is not set; it should be {setting.metadata['required_as']}")
        except ValueError as error:
            # The value is not quoted: it may be a URL with a password in it.
            problems.append(f"{name} should be {'UTF-8' if isinstance(error, UnicodeError) else error}")
    settings = Settings(**values)
    if not settings.writers_per_type:
        problems.append(f"POSTGRES_POOL_MAX_SIZE should be at least {len(settings.data_types)}, one a type")
    if problems:
        raise UsageError("\n  ".join(["Fix these environment variables:", *problems]))
    return settings


def _text_of(setting: Field[Any], environment: Mapping[str, str]) -> str:
    name = setting.name.upper()
    if name.endswith(("_USERNAME", "_PASSWORD")) and (path := environment.get(f"{name}_FILE", "").strip()):
        try:
            content = Path(path).read_text(encoding="utf-8-sig").strip()
        except OSError as error:
            raise ValueError(f"should be the path of a readable file: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ValueError("names a file that is not UTF-8 text: save it as UTF-8") from None
        if not content or not content.isprintable():
            raise ValueError("names a file that should hold one line of UTF-8 text")
        return content
    text = environment.get(name, "")
    return text.strip() if setting.repr else text.strip("\r\n")
