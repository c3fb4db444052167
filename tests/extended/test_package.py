import subprocess
import sys

import pytest

from procs.local.sample import write_sample
from tests.support.site import ROOT

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_package_does_the_main_job_outside_the_checkout(site, tmp_path, origin):
    subprocess.run([sys.executable, "-m", "venv", venv := tmp_path / "venv"], check=True)
    pip, requirement = [venv / "bin/pip", "--quiet"], f"git+file://localhost{ROOT}"
    if origin == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        requirement = next(tmp_path.glob("*.whl")).as_uri()
    pinned = ["--constraint", ROOT / "requirements-dev.lock"]
    subprocess.run([*pip, "install", *pinned, f"brainztableinator[local] @ {requirement}"], check=True)
    command, configuration = venv / "bin/brainztableinator", venv / "share/brainztableinator/supervisor.conf"

    service = site.start(
        command=[venv / "bin/supervisord", "-n", "-s", "-c", configuration], PATH="/usr/bin:/bin"
    )
    try:
        write_sample(site.folder)
        site.command("publish", ".", program=command)
        service.wait_until("releases", inserted=10, complete=True)
        assert "<title>brainztableinator" in service.request("/")[1]
        control = ["-c", configuration, "-s", f"unix://{service.socket}", "restart", "artists"]
        assert "started" in site.command(*control, program=venv / "bin/supervisorctl").stdout
        site.command("verify", program=command)
    finally:
        assert service.stop() == 0
    assert "Blackbird" in subprocess.check_output([command, "demo"], cwd=tmp_path, text=True)
