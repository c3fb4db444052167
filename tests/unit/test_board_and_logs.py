import json
import subprocess
import sys

from procs.board import Report, Slot

NOISY = """
import os
from procs.logs import configure_logging, log
configure_logging("INFO")
os.fork(), os.fork()
for _ in range(200):
    log.info("🔊 Noise", text="é\\n" * 40_000)
"""


def test_a_half_written_report_leaves_the_one_before_it():
    slot = Slot()
    for state in ("before", "torn"):
        slot.write(Report(state=state))
    memory = memoryview(slot._memory).cast("B")
    memory[bytes(memory).index(b"torn")] = 0
    assert slot.read().state == "before"


def test_the_largest_report_fits():
    report, slot = Report(waiting_for=dict.fromkeys("abc", "🎵" * 1000), last_words="🎵" * 1000), Slot()
    for number in range(100):
        report.tally.add_refusal(f"{number}" + "🎵" * 10_000, None, 0)
    slot.write(report)
    assert slot.read() == report


def test_long_lines_from_several_processes_stay_whole_in_a_pipe():
    lines = subprocess.run([sys.executable, "-c", NOISY], capture_output=True, check=True).stdout.splitlines()
    assert [json.loads(line)["event"] for line in lines] == ["🔊 Noise"] * 800
