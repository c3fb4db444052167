import re

import pytest

from procs.runtime.database import connection_parameters
from procs.runtime.errors import UsageError
from procs.runtime.settings import declared, load_settings
from tests.support.site import ROOT

REQUIRED = {
    "POSTGRES_HOST": "db",
    "POSTGRES_USERNAME": "u",
    "POSTGRES_PASSWORD": "p",
    "POSTGRES_DATABASE": "d",
}


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("db", "db", "6000"),
        (" db:7 \r", "db", "7"),
        ("[::1]:7", "::1", "7"),
        ("::1", "::1", "6000"),
        ("a:1, b", "a,b", "1,6000"),
    ],
)
def test_an_embedded_port_wins(text, host, port):
    parameters = connection_parameters(
        load_settings(REQUIRED | {"POSTGRES_HOST": text, "POSTGRES_PORT": "6000"})
    )
    assert (parameters["host"], parameters["port"]) == (host, port)


def test_settings_as_people_type_them():
    typed = {
        "LOG_LEVEL": " debug",
        "DATA_TYPES": "Releases, release_groups,",
        "BATCH_TIMEOUT": ".5 ",
        "HEALTH_PORT": "",
    }
    settings = load_settings(
        REQUIRED | typed | {"POSTGRES_BATCH_MODE": "true", "POSTGRES_POOL_MIN_SIZE": "x"}
    )
    assert (settings.log_level, settings.batch_timeout, settings.health_port) == ("DEBUG", 0.5, 8010)
    assert settings.data_types == ("release-groups", "releases")


@pytest.mark.parametrize("content", [b"secret", b"\xef\xbb\xbfsecret\r\n", b"\n secret \n\n"])
def test_a_password_file_wins_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "password").write_bytes(content)
    settings = load_settings(REQUIRED | {"POSTGRES_PASSWORD_FILE": str(path)})
    assert settings.postgres_password == "secret"
    assert "secret" not in f"{settings} {settings.shown()}"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(
            ("POSTGRES_HOST", "postgres://user:secret@db/x"),
            ("POSTGRES_HOST", "db:70000"),
            ("BATCH_TIMEOUT", "0"),
        ),
        *(("STARTUP_DELAY", "nan"), ("STARTUP_DELAY", "-1"), ("POSTGRES_POOL_MAX_SIZE", "3")),
        *(("POSTGRES_BATCH_SIZE", "1.5"), ("RABBITMQ_TLS", "maybe"), ("RABBITMQ_CA_FILE", "/nowhere")),
    ],
)
def test_a_malformed_value_is_named_and_not_quoted(name, text):
    with pytest.raises(UsageError, match=f"{name} should be") as raised:
        load_settings(REQUIRED | {name: text})
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("POSTGRES_SSL", "POSTGRES_TLS"),
        ("PRUNE_AFTER_IMPORTS", "PRUNE_AFTER_IMPORT"),
        ("RABBITMQ_USER", "RABBITMQ_USERNAME"),
        ("log_level", "LOG_LEVEL"),
    ],
)
def test_a_variable_that_is_nearly_ours_is_named(typed, meant):
    [warning] = load_settings(REQUIRED | {typed: "true"}).warnings
    assert typed in warning and f"did you mean {meant}?" in warning


def test_variables_of_the_original_and_of_the_system_are_no_mistakes():
    usual = ("POSTGRES_BATCH_MODE", "POSTGRES_POOL_MIN_SIZE", "RABBITMQ_SERVICE_PORT", "HOSTNAME", "PGPORT")
    assert load_settings(REQUIRED | dict.fromkeys(usual, "1")).warnings == ()


def test_the_reference_page_has_every_setting_with_its_default():
    page = (ROOT / "docs/configuration.md").read_text()
    documented = dict(re.findall(r"^\| `([A-Z_]+)` \| `?(.*?)`? \|", page, re.MULTILINE))
    assert set(documented) == {field.name.upper() for field in declared()}
    shown = {name: text for name, text in documented.items() if text not in ("required", "none")}
    assert load_settings(REQUIRED | shown).shown() == load_settings(REQUIRED).shown()
