import subprocess
import sys
import tomllib

import pytest

from procs.local.sample import write_sample
from tests.support.site import ROOT

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]


def test_the_service_works_on_the_lowest_versions_that_we_declare(site, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", venv := tmp_path / "venv"], check=True)
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lowest = [each.partition(",")[0].replace(">=", "==") for each in declared]
    subprocess.run([venv / "bin/pip", "--quiet", "install", *lowest, ROOT], check=True)
    command = venv / "bin/brainztableinator"
    service = site.start(command=[command, "run"])
    write_sample(site.folder)
    site.command("publish", ".", "--wait", program=command)
    site.command("load", ".", program=command)
    assert "inserted" in service.request("/metrics")[1]
    assert "releases" in site.command("status", program=command).stdout
    assert "download" not in site.command("sync", program=command, status=1, DOWNLOAD_TIMEOUT=0.1).stdout
    assert (service.supervisorctl("restart", "artists").returncode, site.count("tracks")) == (0, 40)


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.parametrize("version", ["default", "3.13"])
def test_an_installed_package_does_the_main_job_outside_the_checkout(
    site, tmp_path, conda_program, version, origin
):
    python = sys.executable if version == "default" else conda_program(f"python {version}.*", "python3")
    subprocess.run([python, "-m", "venv", venv := tmp_path / "venv"], check=True)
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
