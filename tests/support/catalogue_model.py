"""What the tables must hold after some dump lines, worked out plainly. It shares no code with the product."""

import json
import re
from collections import Counter, defaultdict

CORE = {"artist": "artists", "label": "labels", "release-group": "release_groups", "release": "releases"}
TABLES = (
    CORE
    | {kind: f"{kind}s" for kind in ("work", "area", "place", "event", "instrument")}
    | {"series": "series"}
)
KINDS = (*TABLES, "recording")
CHILDREN = ("media", "tracks", "release_labels", "release_events", "series_items")
DISCOGS = {"artist": "artist", "label": "label", "release-group": "master", "release": "release"}


COVER_ART = {
    "front": "has_front_cover",
    "back": "has_back_cover",
    "artwork": "has_artwork",
    "count": "artwork_count",
    "darkened": "is_artwork_darkened",
}
RATED = ("artist", "event", "label", "recording", "release-group", "work")


class CatalogueModel:
    def __init__(self):
        self.lines = {kind: {} for kind in KINDS}
        self._ages = {}  # of each line, by its kind and MBID
        self._clock = 0
        self._past_copies = []  # those of lines that have been replaced, with their ages

    def read(self, kind, lines, *, prunes=False, age=None):
        """Lines of a greater `age` are from a newer dump. With none, they are the newest so far."""
        self._clock += 1
        if kind in ("recording", "release"):
            self._past_copies += self._copies()
        latest = {line["id"]: line for line in lines}
        self._ages |= {(kind, mbid): age or self._clock for mbid in latest}
        self.lines[kind] = latest if prunes else self.lines[kind] | latest

    def read_edition(self, edition, **how):
        age = self._clock + 1
        for kind in KINDS:
            self.read(kind, edition.entities(kind), age=age, **how)

    def differences(self, connection):
        """A few of the rows that are missing or extra; empty if the tables are exact."""
        found = []
        for table, rows in self._rows(self._recordings(connection)).items():
            columns = ", ".join(f'"{name}"' for name in rows[0]) if rows else "1"
            query = f"SELECT to_jsonb(row) FROM (SELECT {columns} FROM musicbrainz.{table}) AS row"
            stored = Counter(_text(row) for (row,) in connection.execute(query))
            expected = Counter(map(_text, rows))
            found += [(table, "missing", row) for row in expected - stored][:2]
            found += [(table, "extra", row) for row in stored - expected][:2]
        return found

    def _rows(self, recordings):
        tables = {
            table: [_entity(kind, line) for line in self.lines[kind].values()]
            for kind, table in TABLES.items()
        }
        tables["recordings"] = [_entity("recording", line) for line in recordings.values()]
        tables |= {table: [] for table in CHILDREN}
        for release in self.lines["release"].values():
            for table, row in _release_children(release):
                tables[table].append({"release_mbid": release["id"], **row})
        for series in self.lines["series"].values():
            tables["series_items"] += _series_items(series)
        links, relationships = {}, {}
        for kind, lines in (self.lines | {"recording": recordings}).items():
            for line in lines.values():
                for relation in line.get("relations") or ():
                    _add_relation(kind, line, relation, links, relationships)
        return tables | {
            "external_links": list(links.values()),
            "relationships": list(relationships.values()),
        }

    def _copies(self):
        found = [(self._ages["recording", mbid], line) for mbid, line in self.lines["recording"].items()]
        for mbid, release in self.lines["release"].items():
            for _, track, _ in _tracks(release):
                if recording := track.get("recording"):
                    found.append((self._ages["release", mbid], recording | _credit_fallback(track)))
        return found

    def _recordings(self, connection):
        """A copy of each from the newest dump. Any of those will do, so it is the one that is stored."""
        copies, past = defaultdict(list), defaultdict(list)
        for age, line in self._copies():
            copies[line["id"]].append((age, line))
        for age, line in self._past_copies:  # one that has lost its holder has still beaten the older ones
            if line["id"] in copies and all(age >= other for other, _ in copies[line["id"]]):
                past[line["id"]].append(line)
        chosen = {}
        for mbid, aged in copies.items():
            newest = max(age for age, _ in aged)
            first, *others = candidates = [line for age, line in aged if age == newest] + past[mbid]
            if any(other != first for other in others):
                candidates = [line for line in candidates if _is_stored(connection, line)] or candidates
            chosen[mbid] = candidates[0]
        return chosen


def _is_stored(connection, recording):
    stored = connection.execute(
        """
        SELECT to_jsonb(r), ARRAY(SELECT url FROM musicbrainz.external_links WHERE mbid = r.mbid), ARRAY(
            SELECT target_mbid::text FROM musicbrainz.relationships
            WHERE source_mbid = r.mbid AND source_listing > 1
            UNION
            SELECT source_mbid::text FROM musicbrainz.relationships
            WHERE target_mbid = r.mbid AND target_listing > 1
        ) FROM musicbrainz.recordings AS r WHERE mbid = %s
        """,
        [recording["id"]],
    ).fetchone()
    links, relationships = {}, {}
    for relation in recording.get("relations") or ():
        _add_relation("recording", recording, relation, links, relationships)
    ends = {row[end] for row in relationships.values() for end in ("source_mbid", "target_mbid")}
    return (
        stored
        and stored[0] | _entity("recording", recording) == stored[0]
        and set(stored[1]) == {link["url"] for link in links.values()}
        and set(stored[2]) == ends - {recording["id"]}
    )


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
    apart = [
        {"mbid": p["artist"]["id"], "name": p["name"], "joinphrase": p.get("joinphrase", "")} for p in parts
    ]
    return {
        "artist_credit_parts": None if len(apart) == 1 and not apart[0]["joinphrase"] else apart,
        "artist_credit": text if parts else None,
        "artist_mbids": [part["artist"]["id"] for part in parts],
    }


def _credit_fallback(track):
    return {"artist-credit": track["recording"].get("artist-credit") or track.get("artist-credit")}


def _entity(kind, line):
    row, span = _named(line), line.get("life-span") or {}
    ranked = sorted(line.get("genres") or [], key=lambda genre: (-genre["count"], genre["name"]))
    lists = {
        "artist": "isnis ipis",
        "label": "isnis ipis",
        "work": "iswcs languages attributes",
        "recording": "isrcs",
    }
    plain = {
        "artist": "type country gender",
        "label": "type country",
        "release": "country packaging asin barcode status",
        "place": "type address",
        "event": "type time cancelled setlist",
        "instrument": "type description",
        "work": "type language",
        "recording": "video",
        "release-group": "",
    }
    row |= {key: line.get(key) or [] for key in ("aliases", "tags", *lists.get(kind, "").split())}
    row |= {key: line.get(key) for key in ("annotation", *plain.get(kind, "type").split())}
    row["genres"] = [genre["name"] for genre in ranked]
    if kind in RATED:
        rating = line.get("rating") or {}
        value = rating.get("value")
        row |= {
            "rating": int(value) if value and value == int(value) else value,
            "rating_votes": rating.get("votes-count"),
        }
    if kind in CORE:
        row[f"discogs_{DISCOGS[kind]}_id"] = _discogs_id(kind, line)
    for key in {"artist": "area begin_area end_area", "label": "area", "place": "area"}.get(kind, "").split():
        row[f"{key}_mbid"] = (line.get(key.replace("_", "-")) or line.get(key) or {}).get("id")
    if kind == "recording":
        row |= _credit(line) | {
            "length_ms": line.get("length"),
            "first_release_date": line.get("first-release-date") or None,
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
            "year": _year(line.get("first-release-date")),
        }
    if kind == "release":
        row |= _credit(line) | {
            key: (line.get("text-representation") or {}).get(key) for key in ("language", "script")
        }
        row |= {
            "date": line.get("date") or None,
            "year": _year(line.get("date")),
        }
        row |= {column: (line.get("cover-art-archive") or {}).get(key) for key, column in COVER_ART.items()}
        row["release_group_mbid"] = (line.get("release-group") or {}).get("id")
    if kind == "area":
        row["iso_codes"] = [code for part in "123" for code in line.get(f"iso-3166-{part}-codes", [])]
    if kind == "place":
        point = line.get("coordinates") or {}
        row |= {key: point.get(key) and float(point[key]) for key in ("latitude", "longitude")}
    return row


def _year(date):
    return int(date[:4]) if date and date[:4].isdigit() else None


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
        yield (
            "media",
            row
            | {
                "track_count": medium.get("track-count"),
                "mbid": medium.get("id"),
                "disc_ids": [disc["id"] for disc in medium.get("discs") or ()],
            },
        )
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
        yield (
            "release_events",
            {
                "date": event.get("date") or None,
                "country": country,
                "area_mbid": (event.get("area") or {}).get("id"),
            },
        )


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
