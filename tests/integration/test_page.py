import re
import signal

from tests.support.browser import opened
from tests.support.messages import encode, file_complete, mbid, record, records
from tests.support.waiting import eventually

HOSTILE = "<img src=x onerror=document.title='owned'></script>"


def test_the_status_page_in_a_browser(site):
    service = site.start()
    with opened(origin := f"http://127.0.0.1:{service.port}/") as page:
        eventually(lambda: page.text("#status") == "healthy")
        assert "no import yet" in page.text("#types")

        site.publish("labels", [*records(1500), encode(record(0, **{HOSTILE: "\0"})), file_complete(1508)])
        eventually(lambda: page.text("#imports .bad") == "7")
        service.signal_consumer("artists", signal.SIGKILL)
        eventually(lambda: "killed by signal 9" in page.text("#restarts"))
        eventually(lambda: HOSTILE in page.text("#refusals") and page.text("#peak") != "peak 0")
        assert "1,500" in page.text("#types")
        eventually(lambda: page.text("#status") == "healthy")
        assert page.evaluate("[document.title, document.images.length]") == ["healthy · brainztableinator", 0]
        assert 0.99 < page.evaluate("document.querySelector('progress').value") < 1

        backgrounds = set()
        for width, scheme in ((1280, "light"), (1010, "light"), (360, "dark")):
            page.emulate(width, scheme)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2
        assert not [
            e for e in page.events if e.get("method") in ("Runtime.exceptionThrown", "Log.entryAdded")
        ]
        requests = [
            e["params"]["request"] for e in page.events if e.get("method") == "Network.requestWillBeSent"
        ]
        assert all(each["url"].startswith(origin) and each["method"] == "GET" for each in requests)

        assert page.evaluate("document.querySelector('#lost').hidden")
        service.stop()
        eventually(lambda: page.text("#status") == "no contact")
        assert "Lost contact" in page.text("#lost")
        page.evaluate("scrollTo(0, 1e5)")
        assert page.evaluate(
            "scrollY > 0 && document.querySelector('#lost').getBoundingClientRect().top >= 0"
        )
        site.start()
        eventually(lambda: page.evaluate("document.querySelector('#lost').hidden"))


def test_the_page_tells_the_truth_and_the_next_step(private_site, servers):
    site, service = private_site, private_site.start()
    with opened(f"http://127.0.0.1:{service.port}/") as page:
        eventually(lambda: "Nothing has been imported yet" in page.text("#remarks"))
        site.publish(
            "labels", [*records(2), *(encode(record(n, area=1)) for n in (3, 4, 5)), file_complete(218)]
        )
        eventually(lambda: mbid(3) in page.text("#refusals") or mbid(5) in page.text("#refusals"))
        service.stop()
        service = site.start(CONSUMER_CANCEL_DELAY=0.5, TOPOLOGY_REFRESH_INTERVAL=0.5)
        eventually(lambda: "older than this run" in page.text("#refusals"))
        assert re.search(
            "Dead letters waiting: 3. .*brainztableinator dlq list labels", page.text("#remarks")
        )
        assert "Shortfall: 213 of the 218" in page.text("#remarks")
        assert ("2 %, the rest lost" in page.text("#types"), "100 %" in page.text("#types")) == (True, False)

        page.evaluate("getSelection().selectAllChildren(document.querySelector('#types tbody td'))")
        service.supervisorctl("stop", "artists")
        site.publish("artists", records(125))
        eventually(lambda: "messages wait" in page.text("#types"))
        assert page.evaluate("[document.title, String(getSelection())]") == [
            "healthy, 1 stopped · brainztableinator",
            "artists",
        ]
        assert (page.text("#types tbody .warn"), ".sock start artists" in page.text("#remarks")) == (
            "stopped",
            True,
        )

        # The widest figures that a full dump gives.
        page.evaluate(
            "document.querySelectorAll('#types td:not(.left)').forEach(c => c.innerText = '13,500,000')"
        )
        for width in (1280, 1024, 360):
            page.emulate(width, "light")
            assert page.evaluate(
                "[...document.querySelectorAll('section')].every(s => s.scrollWidth <= s.clientWidth)"
            )

        service.wait_until("labels", state="disconnected")
        servers.postgres.stop()
        try:
            eventually(
                lambda: (
                    page.text("#status").startswith("unhealthy") and "labels" in page.text("#remarks .bad")
                )
            )
            service.stop()
            site.start(healthy=False)
            eventually(lambda: "Unknown, until the database answers" in page.text("#imports"))
        finally:
            servers.postgres.start()
