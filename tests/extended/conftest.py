import asyncio

import pytest

from procs.local.install import install_packages


@pytest.fixture
def conda_program(tmp_path):
    def install(spec, name):
        asyncio.run(install_packages([spec], tmp_path / name, tmp_path / "downloads"))
        return tmp_path / name / "bin" / name

    return install
