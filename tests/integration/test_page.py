import signal

from tests.support.browser import opened
from tests.support.messages import encode, file_complete, record, records
from tests.support.waiting import eventually

HOSTILE = "<img src=x onerror=document.title='owned'></script>"


def test_the_status_page_in_a_browser(site):
    service = site.start()
    with opened(origin := f"http://127.0.0.1:{service.port}/") as page:
        eventually(lambda: page.text("#status") == "healthy")
        assert "unknown" in page.text("#types")

        site.publish("labels", [*records(1500), encode(record(0, **{HOSTILE: "\0"})), file_complete(1508)])
        eventually(lambda: page.text("#imports .bad") == "7")
        service.signal_consumer("artists", signal.SIGKILL)
        eventually(lambda: "killed by signal 9" in page.text("#restarts"))
        eventually(lambda: HOSTILE in page.text("#refusals") and page.text("#peak") != "peak 0")
        assert "1,500" in page.text("#types")
        assert page.evaluate("[document.title, document.images.length]") == ["brainztableinator", 0]
        assert page.evaluate("document.querySelector('progress').value") == 1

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
        site.start()
        eventually(lambda: page.evaluate("document.querySelector('#lost').hidden"))
