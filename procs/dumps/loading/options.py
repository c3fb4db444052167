"""What a load is told."""

from dataclasses import dataclass

from procs.dumps.options import ImportOptions


@dataclass(frozen=True)
class LoadOptions(ImportOptions):
    with_catalogue: bool = True
    prune: bool = False
    rewrite: bool = False
