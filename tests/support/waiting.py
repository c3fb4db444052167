import time


def eventually(condition, seconds=30, interval=0.03):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(interval)
    return value


def throughout(condition, seconds):
    """For what must not happen, which only time can show."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.1)
