"""`/metrics`. Each series is listed here once; an unknown figure is left out."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from procs.parent.monitor import Monitor
from procs.parent.status import Status
from procs.parent.watched import RestartKind
from procs.runtime.board import WRITE_SECONDS_BUCKETS, Dependency, Phase, Report, State
from procs.runtime.logs import dropped_log_lines

PREFIX = "brainztableinator_"
_OUTCOMES = ("inserted", "updated", "unchanged", "outdated", "dead_lettered")
_GAUGES = {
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
}

Samples = Callable[[str], Iterable[tuple[tuple[str, ...], float | None]]]


class Metrics(Collector):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._statuses: dict[str, Status] = monitor.statuses()
        self._reports: dict[str, Report] = {
            name: child.slot.read() for name, child in monitor.children.items()
        }

    def collect(self) -> Iterator[Metric]:
        statuses, reports, children = self._statuses, self._reports, self._monitor.children
        yield self._fill(
            CounterMetricFamily(f"{PREFIX}records", "Records handled.", labels=["type", "outcome"]),
            lambda name: [((outcome,), getattr(statuses[name], outcome)) for outcome in _OUTCOMES],
        )
        yield self._fill(
            CounterMetricFamily(f"{PREFIX}skipped_items", "Unusable relations and links.", labels=["type"]),
            lambda name: [((), statuses[name].skipped)],
        )
        yield self._fill(
            CounterMetricFamily(
                f"{PREFIX}phase_seconds", "Writers' time by phase.", labels=["type", "phase"]
            ),
            lambda name: [((phase,), reports[name].tally.phase_seconds.get(phase, 0)) for phase in Phase],
        )
        yield self._fill(
            CounterMetricFamily(f"{PREFIX}restarts", "Restarts of the consumer.", labels=["type", "reason"]),
            lambda name: [((kind,), children[name].restart_counts[kind]) for kind in RestartKind],
        )
        yield self._fill(
            GaugeMetricFamily(
                f"{PREFIX}last_commit_timestamp_seconds", "0 before the first.", labels=["type"]
            ),
            lambda name: [((), reports[name].tally.last_commit_time)],
        )
        yield self._fill(
            GaugeMetricFamily(f"{PREFIX}dependency_up", "Whether it answers.", labels=["type", "dependency"]),
            lambda name: [
                ((each,), self._is_up(name, each)) for each in (Dependency.DATABASE, Dependency.BROKER)
            ],
        )
        yield self._fill(
            CounterMetricFamily(
                f"{PREFIX}dropped_log_lines", "Lines that nobody read in time.", labels=["type"]
            ),
            lambda name: [((), reports[name].tally.dropped_log_lines)],
        )
        parent = CounterMetricFamily(f"{PREFIX}parent_dropped_log_lines", "The same, of the parent process.")
        parent.add_metric([], dropped_log_lines())
        yield parent
        dumps = GaugeMetricFamily(
            f"{PREFIX}dump_info", "The dump that the type is at.", labels=["type", "dump"]
        )
        yield self._fill(dumps, lambda name: [((dump,), 1)] if (dump := statuses[name].dump) else [])
        for series, (field, explanation) in _GAUGES.items():
            yield self._gauge(series, field, explanation)
        yield self._write_durations()

    def _is_up(self, name: str, dependency: Dependency) -> bool | None:
        report, status = self._reports[name], self._statuses[name]
        if dependency is Dependency.BROKER and not self._monitor.children[name].has_queue:
            return None
        if status.state in (State.STOPPED, State.DISCONNECTED) or dependency in self._monitor.probes.failures:
            return self._monitor.probes.is_up(dependency)
        return bool(status.pid) and dependency in report.connected_to

    def _gauge(self, series: str, field: str, explanation: str) -> Metric:
        family = GaugeMetricFamily(PREFIX + series, explanation, labels=["type"])
        return self._fill(family, lambda name: [((), getattr(self._statuses[name], field))])

    def _fill(self, family: CounterMetricFamily | GaugeMetricFamily, samples: Samples) -> Metric:
        for name in self._statuses:
            for labels, value in samples(name):
                if value is not None:
                    family.add_metric([name, *labels], float(value))
        return family

    def _write_durations(self) -> Metric:
        family = HistogramMetricFamily(f"{PREFIX}write_duration_seconds", "Time a batch.", labels=["type"])
        bounds = [*map(str, WRITE_SECONDS_BUCKETS), "+Inf"]
        for name, report in self._reports.items():
            buckets = list(zip(bounds, accumulate(report.tally.writes_by_bucket), strict=True))
            family.add_metric([name], buckets, report.tally.write_seconds)
        return family
