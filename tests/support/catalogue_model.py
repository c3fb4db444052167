"""What the tables must hold after some dump lines, worked out plainly. It shares no code with the product."""

import json
import re
from collections import Counter

CORE = {"artist": "artists", "label": "labels", "release-group": "release_groups", "release": "releases"}
TABLES = (
    CORE
    | {kind: f"{kind}s" for kind in ("work", "area", "place", "event", "instrument")}
    | {"series": "series"}
)
KINDS = (*TABLES, "recording")
CHILDREN = ("media", "tracks", "release_labels", "release_events", "series_items")
DISCOGS = {"artist": "artist", "label": "label", "release-group": "master", "release": "release"}


class CatalogueModel:
    def __init__(self):
        self.lines = {kind: {} for kind in KINDS}

    def read(self, kind, lines, *, prunes=False):
        latest = {line["id"]: line for line in lines}
        self.lines[kind] = latest if prunes else self.lines[kind] | latest

    def read_edition(self, edition, **how):
        for kind in KINDS:
            self.read(kind, edition.entities(kind), **how)

    def differences(self, connection):
        """A few of the rows that are missing or extra; empty if the tables are exact."""
        found = []
        for table, rows in self._rows().items():
            columns = ", ".join(f'"{name}"' for name in rows[0]) if rows else "1"
            query = f"SELECT to_jsonb(row) FROM (SELECT {columns} FROM musicbrainz.{table}) AS row"
            stored, expected = (
                Counter(_text(row) for (row,) in connection.execute(query)),
                Counter(map(_text, rows)),
            )
            found += [(table, "missing", row) for row in expected - stored][:2]
            found += [(table, "extra", row) for row in stored - expected][:2]
        copies = self._recordings()
        stored = [row for (row,) in connection.execute("SELECT to_jsonb(r) FROM musicbrainz.recordings AS r")]
        if sorted(row["mbid"] for row in stored) != sorted(copies):
            found.append(("recordings", "other MBIDs", len(stored), len(copies)))
        return (
            found
            + [(row, copies.get(row["mbid"])) for row in stored if row not in copies.get(row["mbid"], ())][:2]
        )

    def _rows(self):
        tables = {
            table: [_entity(kind, line) for line in self.lines[kind].values()]
            for kind, table in TABLES.items()
        }
        tables |= {table: [] for table in CHILDREN}
        for release in self.lines["release"].values():
            for table, row in _release_children(release):
                tables[table].append({"release_mbid": release["id"], **row})
        for series in self.lines["series"].values():
            tables["series_items"] += _series_items(series)
        links, relationships = {}, {}
        for kind, lines in self.lines.items():
            for line in lines.values():
                for relation in line.get("relations") or ():
                    _add_relation(kind, line, relation, links, relationships)
        return tables | {
            "external_links": list(links.values()),
            "relationships": list(relationships.values()),
        }

    def _recordings(self):
        """Each recording's copies, any of which will do."""
        everywhere = list(self.lines["recording"].values())
        for release in self.lines["release"].values():
            everywhere += [
                t["recording"] | _credit_fallback(t) for _, t, _ in _tracks(release) if t.get("recording")
            ]
        copies = {}
        for each in everywhere:
            row = {
                **_named(each),
                "length_ms": each.get("length"),
                "video": each.get("video"),
                **_credit(each),
            }
            row |= {
                "isrcs": each.get("isrcs") or [],
                "first_release_date": each.get("first-release-date") or None,
            }
            copies.setdefault(each["id"], []).append(row)
        return copies


def _text(row):
    return json.dumps(row, sort_keys=True)


def _named(line):
    return {
        "mbid": line["id"],
        "name": line.get("title", line.get("name")),
        "disambiguation": line.get("disambiguation"),
    }


def _credit(line):
    parts = line.get("artist-credit") or []
    text = "".join(part["name"] + part.get("joinphrase", "") for part in parts)
    return {
        "artist_credit": text if parts else None,
        "artist_mbids": [part["artist"]["id"] for part in parts],
    }


def _credit_fallback(track):
    return {"artist-credit": track["recording"].get("artist-credit") or track.get("artist-credit")}


def _entity(kind, line):
    row, span = _named(line), line.get("life-span") or {}
    ranked = sorted(line.get("genres") or [], key=lambda genre: (-genre["count"], genre["name"]))
    lists = {"artist": "isnis ipis aliases", "label": "isnis ipis aliases", "work": "iswcs languages aliases"}
    plain = {
        "artist": "type country gender",
        "label": "type country",
        "release": "country packaging asin barcode status",
        "place": "type address",
        "event": "type time cancelled setlist",
        "instrument": "type description",
        "release-group": "",
    }
    row |= {key: line.get(key) or [] for key in lists.get(kind, "" if kind in CORE else "aliases").split()}
    row |= {key: line.get(key) for key in plain.get(kind, "type").split()}
    if kind in CORE:
        row |= {
            "genres": [genre["name"] for genre in ranked],
            f"discogs_{DISCOGS[kind]}_id": _discogs_id(kind, line),
        }
    if kind in ("artist", "label", "area", "place", "event"):
        row |= {
            "begin_date": span.get("begin"),
            "end_date": span.get("end"),
            "ended": bool(span.get("ended")),
        }
    if kind == "release-group":
        row |= _credit(line) | {
            "type": line.get("primary-type"),
            "first_release_date": line.get("first-release-date"),
        }
    if kind == "release":
        row |= _credit(line) | {
            key: (line.get("text-representation") or {}).get(key) for key in ("language", "script")
        }
        row |= {
            "date": line.get("date") or None,
            "has_front_cover": (line.get("cover-art-archive") or {}).get("front"),
        }
        row["release_group_mbid"] = (line.get("release-group") or {}).get("id")
    if kind == "area":
        row["iso_codes"] = [code for part in "123" for code in line.get(f"iso-3166-{part}-codes", [])]
    if kind == "place":
        point = line.get("coordinates") or {}
        row |= {key: point.get(key) and float(point[key]) for key in ("latitude", "longitude")}
        row["area_mbid"] = (line.get("area") or {}).get("id")
    return row


def _discogs_id(kind, line):
    relations = [each for each in line.get("relations") or () if each["type"] == "discogs"]
    for relation in sorted(relations, key=lambda each: bool(each.get("ended"))):
        if found := re.search(rf"discogs\.com/{DISCOGS[kind]}/(\d+)", relation["url"]["resource"]):
            return int(found[1])
    return None


def _tracks(release):
    for medium in release.get("media") or ():
        for track in filter(None, [medium.get("pregap"), *(medium.get("tracks") or ())]):
            yield medium, track, False
        for track in medium.get("data-tracks") or ():
            yield medium, track, True


def _release_children(release):
    for medium in release.get("media") or ():
        row = {
            "position": medium.get("position"),
            "name": medium.get("title"),
            "format": medium.get("format"),
        }
        yield "media", row | {"track_count": medium.get("track-count")}
    for medium, track, is_data in _tracks(release):
        recording = track.get("recording") or {}
        row = {
            "mbid": track.get("id"),
            "medium_position": medium.get("position"),
            "position": track.get("position"),
        }
        row |= {"number": track.get("number"), "name": track.get("title"), "length_ms": track.get("length")}
        row |= _credit(track if track.get("artist-credit") else recording)
        yield "tracks", row | {"recording_mbid": recording.get("id"), "is_data": is_data}
    for entry in release.get("label-info") or ():
        label = (entry.get("label") or {}).get("id")
        yield "release_labels", {"label_mbid": label, "catalog_number": entry.get("catalog-number")}
    for event in release.get("release-events") or ():
        [country, *_] = (event.get("area") or {}).get("iso-3166-1-codes") or [None]
        yield "release_events", {"date": event.get("date") or None, "country": country}


def _series_items(series):
    for each in series.get("relations") or ():
        kind = each["target-type"]
        if each["type"] == "part of" and (kind, each["direction"]) != ("series", "forward"):
            row = {
                "series_mbid": series["id"],
                "entity_type": kind.replace("_", "-"),
                "mbid": each[kind]["id"],
            }
            yield row | {
                "position": each.get("ordering-key"),
                "number": each.get("attribute-values", {}).get("number"),
            }


def _add_relation(kind, line, relation, links, relationships):
    target_type = relation.get("target-type", "url")
    if target_type == "url":
        if not relation.get("ended") and not (relation["type"] == "discogs" and kind in CORE):
            row = {"mbid": line["id"], "entity_type": kind, "service_name": relation["type"]}
            row["url"] = relation["url"]["resource"]
            links[_text(row)] = row
        return
    ends = [(line["id"], kind), (relation[target_type]["id"], target_type.replace("_", "-"))]
    source, target = reversed(ends) if relation.get("direction") == "backward" else ends
    row = dict(
        zip(
            ("source_mbid", "source_entity_type", "target_mbid", "target_entity_type"),
            source + target,
            strict=True,
        )
    )
    row |= {"relationship_type": relation["type"], "attributes": relation.get("attributes") or []}
    row |= {"begin_date": relation.get("begin"), "end_date": relation.get("end")}
    known = relationships.setdefault(_text(row), row | {"ended": False})
    known["ended"] |= bool(relation.get("ended"))
