"""What the tables must hold, worked out plainly. It shares no code with the product."""

import json
from collections import Counter

_SPAN = ("begin_date", "end_date", "ended")
COLUMNS = {
    "artists": (
        *("sort_name", "type", "gender", *_SPAN, "area", "begin_area", "end_area"),
        *("disambiguation", "discogs_artist_id", "aliases", "tags"),
    ),
    "labels": ("type", "label_code", *_SPAN, "area", "disambiguation", "discogs_label_id"),
    "release-groups": (
        "type",
        "secondary_types",
        "first_release_date",
        "disambiguation",
        "discogs_master_id",
    ),
    "releases": ("barcode", "status", "release_group_mbid", "discogs_release_id"),
}
RELATIONSHIP = (
    "source_mbid::text, target_mbid::text, source_entity_type, target_entity_type, relationship_type,"
    " begin_date, end_date, attributes, ended"
)


def table_of(kind):
    return "musicbrainz." + kind.replace("-", "_")


class Model:
    def __init__(self):
        self.latest = {kind: {} for kind in COLUMNS}

    def receive(self, kind, messages):
        for message in messages:
            if isinstance(message, dict) and message.get("type", "data") == "data":
                self.latest[kind][(message.get("id") or message["mbid"]).lower()] = message

    def rows(self):
        tables = {kind: {} for kind in COLUMNS}
        links, relationships = set(), {}
        for kind, messages in self.latest.items():
            entity = kind[:-1]
            for mbid, message in messages.items():
                tables[kind][mbid] = (message["name"], *(_column(message, c) for c in COLUMNS[kind]), message)
                for link in message.get("external_links") or []:
                    if link.get("service") and link.get("url") and not link.get("ended"):
                        links.add((mbid, entity, link["service"], link["url"]))
                for relation in message.get("relations") or []:
                    if key := _relationship(mbid, entity, relation):
                        relationships[key] = relationships.get(key, False) or bool(relation.get("ended"))
        tables["links"] = Counter(links)
        tables["relationships"] = Counter((*key, ended) for key, ended in relationships.items())
        return tables

    def differences(self, connection):
        """A few of the rows that are missing, extra or different; empty if the tables are exact."""
        stored = stored_rows(connection)
        return [
            (table, key, "expected", expected.get(key), "stored", stored[table].get(key))
            for table, expected in self.rows().items()
            if expected != stored[table]
            for key in expected.keys() | stored[table].keys()
            if expected.get(key) != stored[table].get(key)
        ][:3]


def stored_rows(connection):
    tables = {}
    for kind, columns in COLUMNS.items():
        selected = ", ".join(f"{c}::text" if c.endswith("mbid") else c for c in ("mbid", "name", *columns))
        tables[kind] = {
            row[0]: row[1:] for row in connection.execute(f"SELECT {selected}, data FROM {table_of(kind)}")
        }
    links = connection.execute(
        "SELECT mbid::text, entity_type, service_name, url FROM musicbrainz.external_links"
    )
    tables["links"] = Counter(links)
    relationships = connection.execute(f"SELECT {RELATIONSHIP} FROM musicbrainz.relationships")
    tables["relationships"] = Counter((*row[:7], _text(row[7]), row[8]) for row in relationships)
    return tables


def _column(message, column):
    value = message.get("mb_type" if column == "type" else column)
    if column in _SPAN and value is None:
        value = (message.get("life_span") or {}).get(column.removesuffix("_date"))
    if value is None:
        return {"ended": False, "aliases": [], "tags": [], "secondary_types": []}.get(column)
    return value


def _relationship(mbid, entity, relation):
    if len(relation.get("target_mbid") or "") != 36 or not (
        relation.get("target_type") and relation.get("type")
    ):
        return None
    ends = [(mbid, entity), (relation["target_mbid"].lower(), relation["target_type"].replace("_", "-"))]
    source, target = reversed(ends) if relation.get("direction") == "backward" else ends
    details = (relation.get("begin_date"), relation.get("end_date"), _text(relation.get("attributes") or []))
    return (source[0], target[0], source[1], target[1], relation["type"], *details)


def _text(attributes):
    return json.dumps(attributes, sort_keys=True)
