"""Each child table, described once: the rows that a release's or a series' line lists."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec import field

from db.model.catalogue import (
    ALIASES,
    CREDIT,
    NOTES,
    RATING,
    TAGS,
    ChildTable,
    Credit,
    Index,
    IndexedText,
    Reference,
    Row,
    Shape,
    copied,
    credit_values,
    date,
    shape_of,
    text_array,
    texts,
)
from db.model.dump_relations import DumpRelation

# A recording is the same inside a track as on a line of its own.
RECORDING_COLUMNS = (
    copied("length_ms", "integer", "length"),
    copied("video", "boolean"),
    CREDIT,
    texts("isrcs"),
    date("first_release_date"),
    *(ALIASES, TAGS, NOTES, RATING),
)
if TYPE_CHECKING:
    _Recording = Any
else:
    _OF_ANY_ENTITY = {"id": str, "title": str, "disambiguation": str, "relations": list[DumpRelation]}
    _Recording = shape_of([_OF_ANY_ENTITY, *(each.reads for each in RECORDING_COLUMNS)])


class _Track(Shape):
    id: str | None = None
    position: int | None = None
    number: str | None = None
    title: str | None = None
    length: int | None = None
    artist_credit: Credit | None = None
    recording: _Recording | None = None


class _Disc(Shape):
    id: IndexedText


class _Medium(Shape):
    id: str | None = None
    position: int | None = None
    title: str | None = None
    format: str | None = None
    track_count: int | None = None
    discs: list[_Disc] | None = None
    pregap: _Track | None = None
    tracks: list[_Track] | None = None
    data_tracks: list[_Track] | None = None

    def audio_tracks(self) -> list[_Track]:
        return [self.pregap, *(self.tracks or ())] if self.pregap else self.tracks or []


class _LabelInfo(Shape):
    catalog_number: IndexedText | None = None
    label: Reference | None = None


class _Country(Shape):
    id: str | None = None
    codes: list[str] | None = field(name="iso-3166-1-codes", default=None)


class _ReleaseEvent(Shape):
    date: str | None = None
    area: _Country | None = None


def _media(release: str, line: Any) -> Iterator[Row]:
    for medium in line.media or ():
        discs = text_array([disc.id for disc in medium.discs or ()])
        yield release, medium.id, medium.position, medium.title, medium.format, medium.track_count, discs


def _tracks(release: str, line: Any) -> Iterator[Row]:
    for medium in line.media or ():
        for tracks, is_data in ((medium.audio_tracks(), False), (medium.data_tracks, True)):
            for track in tracks or ():
                recording = track.recording
                # Some web-service responses credit only the recording.
                credit = track.artist_credit or (recording and recording.artist_credit)
                yield (
                    release,
                    track.id,
                    medium.position,
                    track.position,
                    track.number,
                    track.title,
                    track.length,
                    is_data,
                    recording and recording.id,
                    *credit_values(credit),
                )


def recordings_in(line: Any) -> Iterator[Any]:
    """Some web-service responses give a recording no credit or title but its track's."""
    for medium in line.media or ():
        for track in (*medium.audio_tracks(), *(medium.data_tracks or ())):
            recording = track.recording
            if recording and recording.id:
                if not recording.artist_credit:
                    recording.artist_credit = track.artist_credit
                if recording.title is None:
                    recording.title = track.title or ""
                yield recording


def _release_labels(release: str, line: Any) -> Iterator[Row]:
    for entry in line.label_info or ():
        yield release, entry.label and entry.label.id, entry.catalog_number


def _release_events(release: str, line: Any) -> Iterator[Row]:
    for event in line.release_events or ():
        country = event.area.codes[0] if event.area and event.area.codes else None
        yield release, event.date or None, country, event.area and event.area.id


class _Numbering(Shape):
    number: str | None = None


class _SeriesRelation(DumpRelation):
    ordering_key: int | None = None
    attribute_values: _Numbering | None = None


def _series_items(series: str, line: Any) -> Iterator[Row]:
    for relation in line.relations or ():
        is_parent = relation.target_type == "series" and relation.direction == "forward"
        if relation.type == "part of" and not is_parent and (mbid := relation.target_mbid()):
            number = relation.attribute_values and relation.attribute_values.number
            yield series, mbid, relation.target_entity(), relation.ordering_key, number


_READS_MEDIA = {"media": list[_Medium]}
MEDIA = ChildTable(
    "media",
    {
        "release_mbid": "uuid",
        "mbid": "uuid",
        "position": "integer",
        "name": "text",
        "format": "text",
        "track_count": "integer",
        "disc_ids": "text[]",
    },
    _READS_MEDIA,
    _media,
    indexes=(Index("disc_ids", "USING gin (disc_ids)"),),
)
TRACKS = ChildTable(
    "tracks",
    {
        "release_mbid": "uuid",
        "mbid": "uuid",
        "medium_position": "integer",
        "position": "integer",
        "number": "text",
        "name": "text",
        "length_ms": "integer",
        "is_data": "boolean",
        "recording_mbid": "uuid",
        **CREDIT.sql_types,
    },
    _READS_MEDIA,
    _tracks,
    indexes=(Index("mbid", "(mbid)"),),
)
RELEASE_LABELS = ChildTable(
    "release_labels",
    {"release_mbid": "uuid", "label_mbid": "uuid", "catalog_number": "text"},
    {"label_info": list[_LabelInfo]},
    _release_labels,
    indexes=(Index("label", "(label_mbid)"), Index("catalog_number", "(catalog_number)")),
)
RELEASE_EVENTS = ChildTable(
    "release_events",
    {"release_mbid": "uuid", "date": "text", "country": "text", "area_mbid": "uuid"},
    {"release_events": list[_ReleaseEvent]},
    _release_events,
)
SERIES_ITEMS = ChildTable(
    "series_items",
    {"series_mbid": "uuid", "mbid": "uuid", "entity_type": "text", "position": "integer", "number": "text"},
    {"relations": list[_SeriesRelation]},
    _series_items,
    indexes=(Index("mbid", "(mbid)"),),
)
