import json
import subprocess
import sys

from db.model.imports import Import, ImportState
from procs.runtime.board import Dependency, Report, Slot, State, Tally

NOISY = """
import os
from procs.runtime.logs import configure_logging, log
os.fork(), os.fork()
configure_logging("INFO")
for _ in range(200):
    log.info("🔊 Noise", text="é\\n" * 40_000)
"""


def test_a_half_written_report_leaves_the_one_before_it():
    slot = Slot()
    for reason in ("before", "torn"):
        slot.write(Report(standby_reason=reason))
    memory = memoryview(slot._memory).cast("B")
    memory[bytes(memory).index(b"torn")] = 0
    assert slot.read().standby_reason == "before"


def test_the_largest_report_fits():
    report, slot = Report(waiting_for=dict.fromkeys(Dependency, "🎵" * 1000), exit_reason="🎵" * 1000), Slot()
    for number in range(100):
        report.tally.add_refusal(f"{number}" + "🎵" * 10_000, None, 0)
    slot.write(report)
    assert slot.read() == report


def test_a_report_of_any_size_keeps_its_state_and_its_counts():
    tally = Tally(acknowledged=7, imports=[Import(1, ImportState.WHOLE, version="x" * 70_000)])
    (slot := Slot()).write(Report(tally, State.WORKING, waiting_for={Dependency.BROKER: "y" * 70_000}))
    assert (slot.read().state, slot.read().tally.acknowledged) == (State.WORKING, 7)


def test_the_commonest_reason_stays_on_the_list():
    tally = Tally()
    for reason in ["common"] * 50 + [f"rare {number}" for number in range(13)]:
        tally.add_refusal(reason, None, 0)
    counts = {each.reason: each.count for each in tally.refusals}
    assert (counts["common"], counts["rare 12"], "rare 0" in counts) == (50, 1, False)


def test_long_lines_from_several_processes_stay_whole_in_a_pipe():
    lines = subprocess.run([sys.executable, "-c", NOISY], capture_output=True, check=True).stdout.splitlines()
    assert [json.loads(line)["event"] for line in lines] == ["🔊 Noise"] * 800
