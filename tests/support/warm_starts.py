"""Starts the command from an interpreter that has its modules loaded, which is much quicker.

What starts is a real child process, which runs the same `main` and has its own environment, streams and
workers. Only the importing is shared. Run as a script, this file is that interpreter.
"""

import atexit
import ctypes
import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import util
from pathlib import Path

COMMAND = Path(sys.executable).with_name("brainztableinator")
_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ")  # by the interpreter itself
_IMPORTED_LATE = ("imagecodecs._lzma", "rich.progress", "rich.table", "uvicorn.loops.asyncio")
_PR_SET_CHILD_SUBREAPER = 36


class WarmStarter:
    def __init__(self):
        self._lock = threading.Lock()
        self._launch()

    def _launch(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._interpreter = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs, env={})

    def popen(self, command, *, env, **options):
        """As `subprocess.Popen`, which it leaves any other program to."""
        if command[0] != COMMAND or any(name.startswith(_READ_AT_START) for name in env):
            return subprocess.Popen(command, env=env, **options)
        return _WarmProcess(self, command, env=env, **options)

    def close(self):
        self._socket.close()
        self._interpreter.wait()

    def start(self, command, environment, folder, streams):
        """Its parent ends at once, and we adopt it."""
        request = json.dumps([list(map(str, command)), environment, str(folder)]).encode()
        prctl = ctypes.CDLL(None).prctl
        with self._lock:
            prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(self._socket, [request], streams)
                return int(self._socket.recv(20))
            except BaseException:  # such as a test's timeout, whose late answer the next test would get
                self._interpreter.kill()
                self.close()
                self._launch()
                raise
            finally:
                prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


class _WarmProcess(subprocess.Popen):
    def __init__(self, starter, command, **options):
        self._starter = starter
        super().__init__(command, **options)

    def _execute_child(self, command, _program, _hook, _close, _pass, folder, environment, *rest):
        """In place of Popen's private method. Each stream has two ends among its arguments."""
        pipes = rest[3:9]
        stdin, _, _, stdout, _, stderr = pipes
        streams = [number if each == -1 else each for number, each in enumerate((stdin, stdout, stderr))]
        self.pid = self._starter.start(command, environment, folder or Path.cwd(), streams)
        self._child_created = True
        self._close_pipe_fds(*pipes)


def _next_request():
    """Returns only in the process that is to run it."""
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, streams, _, _ = socket.recv_fds(requests, 2**17, 3)
            if not request:
                sys.exit()
            reader, writer = os.pipe()
            if not (parent := os.fork()):
                if not (pid := os.fork()):
                    return json.loads(request), streams
                os.write(writer, b"%d" % pid)
                os._exit(0)
            os.close(writer)
            os.waitpid(parent, 0)
            requests.send(os.read(reader, 20))
            for descriptor in (*streams, reader):
                os.close(descriptor)


def _close_all_but(kept):
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        if int(name) not in (0, 1, 2, *kept):
            os.closerange(int(name), int(name) + 1)


def _fork_helpers_too():
    """The fork server and its resource tracker. One that replaces a dead one starts as usual."""
    spawn = util.spawnv_passfds

    def fork(program, arguments, descriptors):
        if threading.active_count() > 1:
            return spawn(program, arguments, descriptors)
        if pid := os.fork():
            return pid
        try:
            _close_all_but(descriptors)
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
                if callable(signal.getsignal(number)):
                    signal.signal(number, signal.SIG_DFL)
            exec(arguments[arguments.index("-c") + 1], {})
        finally:
            os._exit(0)

    util.spawnv_passfds = fork


def _serve():
    import procs

    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as procs/dumps/unpacking.py has it
    for module in pkgutil.walk_packages(procs.__path__, "procs."):
        if not module.name.endswith(("__main__", "preload")):  # importing those does something
            importlib.import_module(module.name)
    for name in _IMPORTED_LATE:
        importlib.import_module(name)
    gc.freeze()

    (command, environment, folder), streams = _next_request()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    _close_all_but([])
    sys.stdin, sys.stdout, sys.stderr = (
        open(0, closefd=False),  # noqa: SIM115
        open(1, "w", closefd=False),  # noqa: SIM115
        open(2, "w", 1, errors="backslashreplace", closefd=False),  # noqa: SIM115
    )
    os.chdir(folder)
    os.environ.update(environment)
    sys.argv = command
    _fork_helpers_too()
    try:
        runpy.run_path(command[0], run_name="__main__")
    except SystemExit as end:
        # All that an interpreter does at its end, but for freeing its modules.
        threading._shutdown()
        atexit._run_exitfuncs()
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(end.code or 0)


if __name__ == "__main__":
    _serve()
