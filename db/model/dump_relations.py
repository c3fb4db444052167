"""A relation as a dump's line lists it."""

from typing import Any

from msgspec import field

from db.model.catalogue import Reference, Shape


class _Url(Shape):
    resource: str | None = None


class DumpRelation(Shape):
    type: str | None = None
    target_type: str | None = None
    direction: str | None = None
    begin: str | None = None
    end: str | None = None
    ended: bool | None = None
    attributes: list[Any] | None = None
    # The target sits under the key that `target_type` names.
    url: _Url | None = None
    area: Reference | None = None
    artist: Reference | None = None
    event: Reference | None = None
    genre: Reference | None = None
    instrument: Reference | None = None
    label: Reference | None = None
    place: Reference | None = None
    recording: Reference | None = None
    release: Reference | None = None
    release_group: Reference | None = field(name="release_group", default=None)
    series: Reference | None = None
    work: Reference | None = None

    def target_mbid(self) -> str | None:
        target = getattr(self, self.target_type or "", None)
        return target.id if isinstance(target, Reference) else None

    def target_entity(self) -> str | None:
        return self.target_type and self.target_type.replace("_", "-")
