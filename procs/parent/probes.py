"""What the parent has found by trying the servers itself."""

from dataclasses import dataclass, field

from procs.runtime.board import Dependency


@dataclass
class Probes:
    failures: dict[Dependency, str] = field(default_factory=dict)  # of the last try, with the reason
    _tried: set[Dependency] = field(default_factory=set)

    def note(self, dependency: Dependency, failure: Exception | None) -> None:
        self._tried.add(dependency)
        if failure:
            self.failures[dependency] = str(failure)
        else:
            self.failures.pop(dependency, None)

    def is_up(self, dependency: Dependency) -> bool | None:
        return dependency not in self.failures if dependency in self._tried else None
