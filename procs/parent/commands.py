"""The commands that the page and `status` advise, spelled so that they work when they are pasted."""

import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

lazy from psycopg.conninfo import conninfo_to_dict, make_conninfo

from procs.runtime.settings import Settings

_PROGRAM = "brainztableinator"
_COMMAND = re.compile(rf"`(?:{_PROGRAM} )?(supervisorctl|check|dlq|load|migrate|prune|sync|verify)\b([^`]*)`")


@dataclass(frozen=True)
class Commands:
    program: str = _PROGRAM
    database: str = ""  # the option, if the settings do not name it
    supervisorctl: str = "supervisorctl"

    @classmethod
    def of(cls, settings: Settings) -> Commands:
        program = _installed(_PROGRAM)
        if settings.local_folder:
            program = f". {shlex.quote(f'{settings.local_folder}/settings.sh')} && {program}"
        socket = shlex.quote(f"unix://{Path(settings.control_socket).absolute()}")
        return cls(program, _database_option(settings), f"{_installed('supervisorctl')} -s {socket}")

    def spell_out(self, text: str) -> str:
        def whole(command: re.Match[str]) -> str:
            name, arguments = command.groups()
            if name == "supervisorctl":
                return f"`{self.supervisorctl}{arguments}`"
            return f"`{self.program} {name}{arguments}{self.database}`"

        return _COMMAND.sub(whole, text)


def _installed(name: str) -> str:
    own, on_path = Path(sys.executable).with_name(name), shutil.which(name)
    is_on_path = on_path and Path(on_path).resolve() == own.resolve()
    return name if is_on_path or not own.exists() else shlex.quote(str(own))


def _database_option(settings: Settings) -> str:
    if settings.database_url is None:
        return ""
    given = conninfo_to_dict(settings.database_url)
    harmless = {name: given[name] for name in ("service", "host", "port", "user", "dbname") if name in given}
    return f" --database {shlex.quote(make_conninfo('', **harmless))}"
