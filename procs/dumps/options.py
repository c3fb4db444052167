"""What `publish`, `load` and `sync` are told about an import."""

import uuid
from dataclasses import dataclass

from db.model.envelopes import Origin, Scope
from db.model.versions import DumpVersion


@dataclass(frozen=True)
class ImportOptions:
    limit: int | None = None  # records of each type
    scope: Scope = Scope.UNSTATED
    allow_older: bool = False
    dry_run: bool = False

    def new_origin(self, version: DumpVersion | None) -> Origin:
        is_update = self.limit is not None and self.scope is Scope.UNSTATED
        return Origin(uuid.uuid4().hex, version, Scope.UPDATE if is_update else self.scope, self.allow_older)


@dataclass(frozen=True)
class LoadOptions(ImportOptions):
    with_catalogue: bool = True
    prune: bool = False
    rewrite: bool = False
    waits_for_others: bool = True  # or else a type that someone else has is left for later
    redirects: bool = False  # whether a sync fetches them
    workers: int | None = None  # as many as the machine and the database have room for
