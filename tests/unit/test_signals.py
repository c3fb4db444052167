import subprocess
import sys

import pytest

SIGNAL_IN_A_FINALIZER = """
import signal, threading, time
from procs.runtime.signals import stopped_by_signals

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

threading.Thread(target=time.sleep, args=(0.3,)).start()  # which the exit waits for
with stopped_by_signals(is_failure=False):
    try:
        Garbage()
        {afterwards}
    finally:
        signal.raise_signal(signal.SIGTERM)
        print("cleaned up")
"""


@pytest.mark.parametrize("afterwards", ["threading.Event().wait()", "pass"])
def test_a_signal_in_a_finalizer_still_ends_the_command_and_a_second_spares_the_clean_up(afterwards):
    script = SIGNAL_IN_A_FINALIZER.format(afterwards=afterwards)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=30)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"cleaned up\n", b"")
