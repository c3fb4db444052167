import subprocess
import sys

import pytest

from tests.support.site import BIN

COMMANDS = "run,load,sync,local,demo,publish,status,check,migrate,verify,prune,search,match"
COMMANDS += ",dlq,dlq list,dlq show,dlq replay,dlq purge"


@pytest.mark.parametrize("command", COMMANDS.split(","))
def test_each_command_has_help_with_an_example(command):
    text = subprocess.check_output([BIN / "brainztableinator", *command.split(), "--help"], text=True)
    assert "Example:" in text
    assert "<" not in text and ">=" not in text
    assert "--json" in text or command in ("run", "dlq")


def test_help_loads_none_of_the_slow_libraries():
    script = "import sys, procs.cli.app; print({'pika', 'psycopg', 'uvicorn', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
