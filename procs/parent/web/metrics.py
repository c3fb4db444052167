"""`/metrics`. An unknown figure is left out."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from procs.parent.monitor import Monitor
from procs.parent.observation import Observation, RestartKind
from procs.parent.status import Status, describe
from procs.runtime.board import WRITE_SECONDS_BUCKETS, Dependency, Phase, Report, State
from procs.runtime.logs import dropped_log_lines

PREFIX = "brainztableinator_"
_OUTCOMES = ("inserted", "updated", "unchanged", "outdated", "dead_lettered")
_BUCKET_BOUNDS = [*map(str, WRITE_SECONDS_BUCKETS), "+Inf"]
# Each with its field of `Status`, and its explanation.
_STATUS_GAUGES = {
    "backlog_messages": ("backlog", "Messages in the queue or in hand."),
    "dead_letter_queue_messages": ("dead_letter_backlog", "Messages in the dead-letter queue."),
    "consumer_healthy": ("healthy", "Whether /health counts the consumer as healthy."),
    "consumer_memory_bytes": ("memory_bytes", "Resident memory of the consumer."),
    "heartbeat_age_seconds": ("heartbeat_age", "Time since the consumer's last heartbeat."),
    "import_progress_ratio": ("progress", "Share of the current import that is done."),
    "import_complete": ("complete", "Whether the latest import is complete."),
    "import_shortfall_records": ("shortfall", "Records that the last import announced and never brought."),
    "import_vanished_records": ("vanished", "Stored entities that the last import no longer contained."),
    "dump_age_seconds": ("dump_age_seconds", "Age of the newest dump that the type has had in full."),
    "lag_seconds": ("lag_seconds", "Time since the last of MusicBrainz's changes that the type has."),
}

_COUNTERS = {
    "records": "Records handled.",
    "skipped_items": "Unusable relations and links.",
    "phase_seconds": "Writers' time by phase.",
    "restarts": "Restarts of the consumer.",
    "dropped_log_lines": "Lines that nobody read in time.",
}
_OTHER_GAUGES = {
    "last_commit_timestamp_seconds": "0 before the first.",
    "dependency_up": "Whether it answers.",
    "dump_info": "The dump that the type is at.",
}


class _Sample(NamedTuple):
    series: str
    value: float | None
    labels: dict[str, str] | None = None  # beside its type


class Metrics(Collector):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        families = _empty_families()
        durations = HistogramMetricFamily(f"{PREFIX}write_duration_seconds", "Time a batch.", labels=["type"])
        for seen in self._monitor.observations():
            name, report = seen.name, seen.report
            for sample in self._samples(seen):
                if sample.value is not None:
                    family = families[sample.series]
                    full_name = family.name + ("_total" if family.type == "counter" else "")
                    family.add_sample(full_name, {"type": name, **(sample.labels or {})}, float(sample.value))
            buckets = zip(_BUCKET_BOUNDS, accumulate(report.tally.writes_by_bucket), strict=True)
            durations.add_metric([name], list(buckets), report.tally.write_seconds)
        yield from families.values()
        yield durations
        explanation = "Lines of the parent process that nobody read in time."
        yield CounterMetricFamily(f"{PREFIX}parent_dropped_log_lines", explanation, dropped_log_lines())

    def _samples(self, seen: Observation) -> Iterator[_Sample]:
        report, tally, status = seen.report, seen.report.tally, describe(seen)
        for outcome in _OUTCOMES:
            yield _Sample("records", getattr(status, outcome), {"outcome": outcome})
        yield _Sample("skipped_items", status.skipped)
        for phase in Phase:
            yield _Sample("phase_seconds", tally.phase_seconds.get(phase, 0), {"phase": phase})
        for kind in RestartKind:
            yield _Sample(
                "restarts", seen.consumer.restart_counts[kind] if seen.consumer else 0, {"reason": kind}
            )
        yield _Sample("dropped_log_lines", tally.dropped_log_lines)
        yield _Sample("last_commit_timestamp_seconds", tally.last_commit_time)
        servers = [Dependency.DATABASE, Dependency.BROKER] if seen.consumer else [Dependency.DATABASE]
        for server in servers:
            yield _Sample("dependency_up", self._is_up(server, report, status), {"dependency": server})
        if status.dump:
            yield _Sample("dump_info", 1, {"dump": status.dump})
        for series, (field, _) in _STATUS_GAUGES.items():
            yield _Sample(series, getattr(status, field))

    def _is_up(self, server: Dependency, report: Report, status: Status) -> bool | None:
        probes = self._monitor.probes
        if status.state in (State.STOPPED, State.DISCONNECTED) or server in probes.failures:
            return probes.is_up(server)
        return bool(status.pid) and server in report.connected_to


def _empty_families() -> dict[str, Metric]:
    gauges = _OTHER_GAUGES | {series: explanation for series, (_, explanation) in _STATUS_GAUGES.items()}
    return {
        **{series: CounterMetricFamily(PREFIX + series, text) for series, text in _COUNTERS.items()},
        **{series: GaugeMetricFamily(PREFIX + series, text) for series, text in gauges.items()},
    }
