import json
import os
import pty
import re
import shlex
import subprocess

import pytest

from tests.support.messages import encode, file_complete, mbid, record, records
from tests.support.site import BIN
from tests.support.waiting import eventually

NO_X = "ALTER TABLE musicbrainz.labels ADD CONSTRAINT no_x CHECK (name NOT LIKE 'x%')"
ALLOW_X = "ALTER TABLE musicbrainz.labels DROP CONSTRAINT no_x"


def dlq(site, *arguments):
    return json.loads(site.command("dlq", *arguments, "--json").stdout)


def replayed(count, superseded=0, refused_again=0):
    return {"replayed": count, "superseded": superseded, "refused_again": refused_again}


@pytest.fixture
def refuse(site):
    service = site.start(DATA_TYPES="labels")
    site.sql(NO_X)

    def refuse(*messages):
        before = service.of("labels")["dead_lettered"]
        site.publish("labels", list(map(encode, messages)))
        service.wait_until("labels", dead_lettered=before + len(messages), seconds=90)

    return refuse


def test_list_and_show_explain_and_change_nothing(site, refuse):
    refuse(record(1, name="x\x1b[2J"), record(2, name="x"), record(3, area=1), b"\x1b[2J\xff")
    site.services[0].stop()
    site.publish("labels", [encode(record(4))])
    with site.channel() as channel:
        channel.basic_reject(channel.basic_get(site.queue("labels"))[0].delivery_tag, requeue=False)
    before = eventually(lambda: len(letters := site.dead_letters("labels")) == 5 and letters)

    groups = {group["reason"]: group["count"] for group in dlq(site, "list")["types"]["labels"]}
    assert groups == {
        'PostgreSQL refused it: new row for relation "labels" violates check constraint "no_x"': 2,
        "area: expected str | null, got int": 1,
        "not valid UTF-8": 1,
        "rejected by a consumer, with no reason given": 1,
    }
    [shown] = dlq(site, "show", "labels", "--mbid", mbid(3).upper())
    assert (shown["field"], json.loads(shown["body"])) == ("area", record(3, area=1))
    for command in ("list", "show"):
        text = site.command("dlq", command).stdout
        assert "no_x" in text
        assert "\x1b" not in text
    assert dlq(site, "replay", "--dry-run")["types"]["labels"] == replayed(5)
    assert site.dead_letters("labels") == before


def test_replay_sends_the_newest_to_our_queue_only_and_drops_what_is_superseded(site, refuse):
    refuse(record(1, name="x old"), record(2, name="x overtaken"), record(3, area=1))
    refuse(newest := record(1, name="x new"))
    site.publish("labels", [record(2, name="newer"), encode(record(4, area=1)), record(4, name="same batch")])
    site.assert_exact(dead_letters=5)
    site.sql(ALLOW_X)
    with site.channel() as channel:
        neighbour = channel.queue_declare("", exclusive=True).method.queue
        channel.queue_bind(neighbour, site.exchange("labels"))
        assert dlq(site, "replay", "--reason", "NO_X")["types"]["labels"] == replayed(1, superseded=2)
        assert channel.basic_get(neighbour)[0] is None
    assert dlq(site, "replay", "--mbid", mbid(4))["types"]["labels"] == replayed(0, superseded=1)
    site.model.receive("labels", [newest])
    site.assert_exact(dead_letters=1)


def test_replay_ends_although_its_messages_fail_again_and_opens_no_import(site, refuse):
    refuse(*records(3000, area=1))
    site.publish("labels", [file_complete(3000)])
    assert dlq(site, "replay", "labels")["types"]["labels"] == replayed(3000, refused_again=3000)
    assert len(site.services[0].wait_until("labels", dead_lettered=6000, complete=True)["imports"]) == 1
    site.assert_exact(dead_letters=3000)


def test_a_replay_that_is_killed_halfway_loses_nothing(site):
    site.start(DATA_TYPES="labels")
    site.publish("labels", records(20_000), exchange=site.queue("labels") + ".dlx")
    with subprocess.Popen([BIN / "brainztableinator", "dlq", "replay"], env=site.environment) as replay:
        eventually(lambda: site.count("labels"), interval=0.005)
        replay.kill()
    eventually(lambda: site.look_at(site.queue("labels") + ".dlq").consumer_count == 0)
    assert dlq(site, "replay")["types"]["labels"]["replayed"] > 0
    site.assert_exact()


def test_a_letter_does_not_undo_a_later_arrival_of_the_stored_version(site, refuse):
    site.publish("labels", [record(1, name="A")])
    site.assert_exact()
    refuse(record(1, name="x B"))
    site.publish("labels", [record(1, name="A")])
    site.services[0].wait_until("labels", unchanged=1)
    site.sql(ALLOW_X)
    assert dlq(site, "replay")["types"]["labels"] == replayed(0, superseded=1)
    site.assert_exact()


def test_replay_says_how_many_come_straight_back(site, refuse):
    refuse(record(1, name="x"), *records(8, first=2, area=1))
    site.sql(ALLOW_X)
    assert re.search(r"labels +9 +8 +0", site.command("dlq", "replay", "labels").stdout)


def test_letters_can_be_written_to_a_file_corrected_and_published(site, refuse):
    refuse(json.dumps(record(1, area=1), indent=1).encode(), record(2, area=1))
    advice = site.command("dlq", "show", "labels", "--output", "bad ones.jsonl").stdout.splitlines()[-1]
    lines = (path := site.folder / "bad ones.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == records(2, area=1)
    path.write_bytes(b"\n".join(map(encode, corrected := records(2, area="Wales"))))
    site.command(*shlex.split(advice)[1:], "--wait")
    site.model.receive("labels", corrected)
    assert dlq(site, "replay")["types"]["labels"] == replayed(0, superseded=2)
    site.assert_exact()


def test_purge_asks_first(site, refuse):
    refuse(record(1, name="x"), b"junk")
    assert "--yes" in site.command("dlq", "purge", status=2).stderr
    for answer, status, left in ((b"n\n", 1, 2), (b" Y\n", 0, 1)):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        command = [BIN / "brainztableinator", "dlq", "purge", "--reason", "JSON"]
        assert subprocess.run(command, env=site.environment, stdin=terminal).returncode == status
        os.close(keyboard), os.close(terminal)
        assert len(site.dead_letters("labels")) == left
    assert dlq(site, "purge", "labels", "--yes") == {"purged": {"labels": 1}}
    assert site.dead_letters("labels") == []
