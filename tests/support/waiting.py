import time


def eventually(condition, seconds=30, interval=0.03):
    """The condition's first true value."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, f"not within {seconds} s"
        time.sleep(max(interval, min(waited / 30, 0.1)))  # asking takes the CPU that the others need
    return value


def throughout(condition, seconds):
    """For what must not happen, which only time can show."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.1)
