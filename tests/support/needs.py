"""What a test needs from outside the project. Without it the test skips, except in CI."""

import os
import shutil
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[3] / "shared/musicbrainz"


def need(present, what):
    if not present:
        (pytest.fail if os.getenv("CI") else pytest.skip)(f"needs {what}")
    return present


def program(name):
    return need(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"), name)


def real_records():
    need(SAMPLES.is_dir(), "the real records in ../shared")
    return SAMPLES
