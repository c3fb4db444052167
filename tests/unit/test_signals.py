import subprocess
import sys

SIGNAL_IN_A_FINALIZER = """
import signal, threading
from procs.runtime.signals import stopped_by_signals

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

with stopped_by_signals(is_failure=False):
    try:
        Garbage()
        threading.Event().wait()
    finally:
        signal.raise_signal(signal.SIGTERM)
        print("cleaned up")
"""


def test_a_signal_that_comes_in_a_finalizer_still_stops_the_command_and_a_second_one_spares_the_clean_up():
    done = subprocess.run([sys.executable, "-c", SIGNAL_IN_A_FINALIZER], capture_output=True, timeout=30)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"cleaned up\n", b"")
