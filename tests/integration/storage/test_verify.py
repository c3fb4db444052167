import json

import pytest

from tests.support.messages import link, mbid, record, relation
from tests.support.workload import generate

COLUMNS = "source_mbid, target_mbid, source_entity_type, target_entity_type, relationship_type, attributes"
DAMAGE = f"""
    UPDATE musicbrainz.artists SET name = 'wrong', tags = NULL WHERE mbid < '2{mbid(0)[1:]}';
    DELETE FROM musicbrainz.external_links WHERE id % 7 = 0;
    UPDATE musicbrainz.external_links SET url = url || '?' WHERE id % 11 = 0;
    DELETE FROM musicbrainz.relationships WHERE id % 5 = 0;
    UPDATE musicbrainz.relationships SET ended = NOT ended WHERE id % 3 = 0;
    UPDATE musicbrainz.relationships SET attributes = NULL, begin_date = id WHERE id % 13 = 0;
    INSERT INTO musicbrainz.external_links (mbid, entity_type, service_name, url)
    VALUES ('{mbid(1)}', 'artist', 'orphan', 'x');
    INSERT INTO musicbrainz.relationships ({COLUMNS})
    VALUES ('{mbid(1)}', '{mbid(2)}', 'artist', 'work', 'x', '[]')
"""


def verify(site, *options, status=0):
    return json.loads(site.command("verify", "--json", *options, status=status).stdout)


def test_damage_is_found_left_alone_and_then_repaired(storage):
    site = storage.site
    for kind, messages in generate(3000, seed=2).items():
        storage.write(kind, messages)
    assert "agree" in site.command("verify").stdout
    site.sql(DAMAGE)

    found = verify(site, status=1)
    assert all(found["types"]["artists"][kind] for kind in ("columns", "links", "relationships"))
    assert found["orphans"] == {"external_links": 1, "relationships": 1}
    assert "verify --repair" in site.command("verify", status=1).stdout

    assert verify(site, "--repair")["ok"]
    assert not site.differences()
    assert verify(site)["ok"]


@pytest.mark.parametrize("data", [None, '"text"', '{"name": 5}'])
def test_nothing_is_deleted_for_a_record_whose_data_is_unreadable(storage, data):
    site, message = storage.site, record(1, relations=[relation(2)], external_links=[link("x")])
    storage.write("artists", [message, record(2)])
    site.sql("UPDATE musicbrainz.artists SET data = %s WHERE mbid = %s", [data, mbid(1)])
    assert verify(site, "--repair", status=1)["types"]["artists"]["examples"] == {"unreadable": [mbid(1)]}
    assert (site.count("relationships"), site.count("external_links")) == (1, 1)
    assert storage.write("artists", [message]).updated == 1
    assert not site.differences()
