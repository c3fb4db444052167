"""Each child table, described once: the rows that a release's or a series' line lists."""

from collections.abc import Iterator
from typing import Any

from msgspec import field

from db.model.catalogue import (
    ChildTable,
    Credit,
    Index,
    IndexedText,
    Reference,
    Row,
    Shape,
    credit_values,
    text_array,
)
from db.model.dump_relations import DumpRelation


class _Recording(Shape):
    id: str | None = None
    title: str | None = None
    disambiguation: str | None = None
    length: int | None = None
    video: bool | None = None
    artist_credit: Credit | None = None
    isrcs: list[IndexedText] | None = None
    first_release_date: str | None = None


class _Track(Shape):
    id: str | None = None
    position: int | None = None
    number: str | None = None
    title: str | None = None
    length: int | None = None
    artist_credit: Credit | None = None
    recording: _Recording | None = None


class _Medium(Shape):
    position: int | None = None
    title: str | None = None
    format: str | None = None
    track_count: int | None = None
    pregap: _Track | None = None
    tracks: list[_Track] | None = field(default_factory=list)
    data_tracks: list[_Track] | None = field(default_factory=list)


class _LabelInfo(Shape):
    catalog_number: IndexedText | None = None
    label: Reference | None = None


class _Country(Shape):
    codes: list[str] | None = field(name="iso-3166-1-codes", default=None)


class _ReleaseEvent(Shape):
    date: str | None = None
    area: _Country | None = None


_NO_RECORDING = _Recording()


def _media(release: str, line: Any) -> Iterator[Row]:
    for medium in line.media or ():
        yield release, medium.position, medium.title, medium.format, medium.track_count


def _tracks(release: str, line: Any) -> Iterator[Row]:
    # Most tracks have the credit of the one before, and working it out is a third of a row's cost.
    credit, (credit_text, artists) = None, credit_values(None)
    for medium in line.media or ():
        audio = [medium.pregap, *(medium.tracks or ())] if medium.pregap else medium.tracks
        for tracks, is_data in ((audio, False), (medium.data_tracks, True)):
            for track in tracks or ():
                recording = track.recording or _NO_RECORDING
                # Some web-service responses credit only the recording.
                if (own := track.artist_credit or recording.artist_credit) != credit:
                    credit, (credit_text, artists) = own, credit_values(own)
                # The recording's name and credit are stored only where they differ from the track's.
                recording_credit: tuple[str | None, str | None] = (None, None)
                if recording.artist_credit and recording.artist_credit != credit:
                    recording_credit = credit_values(recording.artist_credit)
                yield (
                    release,
                    track.id,
                    medium.position,
                    track.position,
                    track.number,
                    track.title,
                    track.length,
                    credit_text,
                    artists,
                    is_data,
                    recording.id,
                    None if recording.title == track.title else recording.title,
                    recording.disambiguation,
                    recording.length,
                    recording.video,
                    *recording_credit,
                    text_array(recording.isrcs) if recording.isrcs else None,
                    recording.first_release_date or None,
                )


def _release_labels(release: str, line: Any) -> Iterator[Row]:
    for entry in line.label_info or ():
        yield release, entry.label and entry.label.id, entry.catalog_number


def _release_events(release: str, line: Any) -> Iterator[Row]:
    for event in line.release_events or ():
        country = event.area.codes[0] if event.area and event.area.codes else None
        yield release, event.date or None, country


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
        "position": "integer",
        "name": "text",
        "format": "text",
        "track_count": "integer",
    },
    _READS_MEDIA,
    _media,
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
        "artist_credit": "text",
        "artist_mbids": "uuid[]",
        "is_data": "boolean",
        "recording_mbid": "uuid",
        "recording_name": "text",
        "recording_disambiguation": "text",
        "recording_length_ms": "integer",
        "recording_video": "boolean",
        "recording_artist_credit": "text",
        "recording_artist_mbids": "uuid[]",
        "recording_isrcs": "text[]",
        "recording_first_release_date": "text",
    },
    _READS_MEDIA,
    _tracks,
    # The last two are spelled as the view `recordings` spells its columns.
    indexes=(
        Index("mbid", "(mbid)"),
        Index("recording", "(recording_mbid)"),
        Index("recording_artists", "USING gin (coalesce(recording_artist_mbids, artist_mbids))"),
        Index("recording_isrcs", "USING gin (coalesce(recording_isrcs, '{}'))"),
    ),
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
    {"release_mbid": "uuid", "date": "text", "country": "text"},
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
