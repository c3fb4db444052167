"""`local`, running with servers of its own."""

import os
import subprocess
from contextlib import contextmanager

from procs.local.daemon import free_port
from tests.support.service import Client
from tests.support.site import BIN, NEVER_TOO_OLD


class Local:
    def __init__(self, folder):
        self.folder = folder
        port = free_port()
        self.page = Client(port)
        self.environment = os.environ | {
            "HEALTH_PORT": str(port),
            "CONTROL_SOCKET": f"/tmp/local-{port}.sock",
            "MIRROR_MAX_AGE_DAYS": NEVER_TOO_OLD,
            "POSTGRES_HOST": "elsewhere",
            "MUSICBRAINZ_DUMPS_URL": "http://127.0.0.1:1",
            "MUSICBRAINZ_EXPORT_URL": "http://127.0.0.1:1",
        }
        self._psql = None

    @contextmanager
    def running(self, *arguments, program=(BIN / "brainztableinator",), **settings):
        command = [*program, "local", "--data-dir", self.folder, *arguments]
        pipes = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "stdin": subprocess.DEVNULL,
            "text": True,
        }
        with subprocess.Popen(command, env=self.environment | settings, **pipes) as process:
            try:
                yield process
            finally:
                process.terminate()

    def wait_for_line(self, process, start):
        for line in process.stderr:
            if line.startswith("Connect"):
                self._psql = line.removeprefix("Connect").strip()
            if line.startswith(start):
                return line
        raise AssertionError(f"it ended without a line that starts with {start}")

    def sql(self, query):
        """With the psql command that was printed."""
        return subprocess.check_output(f"{self._psql} -At", shell=True, input=query, text=True).splitlines()

    def command(self, *arguments, program=(BIN / "brainztableinator",), **settings):
        """As after sourcing settings.sh."""
        sourcing = ["sh", "-c", '. "$0" && exec "$@"', self.folder / "settings.sh"]
        options = {"env": self.environment | settings, "capture_output": True, "text": True}
        return subprocess.run([*sourcing, *program, *arguments], **options)
