"""The Dockerfile and compose.yaml, as far as they can be run without a container engine."""

import asyncio
import json
import os
import shutil
import subprocess

import psutil
import pytest

from procs.local.install import install_packages
from procs.local.sample import write_sample
from tests.support.needs import need, program
from tests.support.site import ROOT

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1800)]

CERTIFICATES = "etc/ssl/certs/ca-certificates.crt"


@pytest.fixture
def buildah(tmp_path):
    need(os.geteuid() == 0, "root")
    command = [
        program("buildah"),
        "--storage-driver=vfs",
        f"--root={tmp_path}/images",
        f"--runroot={tmp_path}/run",
    ]

    def run(*arguments):
        return subprocess.check_output([*command, *arguments], text=True).strip()

    run.command = command
    yield run
    shutil.rmtree(tmp_path / "images")


def make_base_image(buildah, prefix):
    """Debian 13 with conda-forge's Python, so that no registry is needed."""
    container = buildah("from", "scratch")
    root = buildah("mount", container)
    packages = "--include=ca-certificates"
    subprocess.run([program("debootstrap"), "--variant=minbase", packages, "trixie", root], check=True)
    shutil.copy(f"/{CERTIFICATES}", f"{root}/{CERTIFICATES}")
    asyncio.run(install_packages(["python 3.15.*"], prefix, prefix.with_name("downloads")))
    shutil.copytree(prefix, f"{root}/opt/python", symlinks=True)
    buildah("config", "--env", "PATH=/opt/python/bin:/usr/sbin:/usr/bin", container)
    buildah("commit", "--quiet", "--rm", "--format=docker", container, "base")


def test_the_image_imports_records_as_any_user_on_a_read_only_root(site, buildah, tmp_path):
    make_base_image(buildah, tmp_path / "python")
    buildah(
        "build",
        "--isolation=chroot",
        "--format=docker",
        "--build-arg=BASE=localhost/base",
        "--tag=ours",
        ROOT,
    )
    image = json.loads(buildah("inspect", "--type=image", "ours"))["Docker"]["config"]
    container = buildah("from", "--pull=never", "ours")
    root = buildah("mount", container)
    subprocess.run(["chmod", "-R", "a-w", root], check=True)

    (scratch := tmp_path / "tmp").mkdir()
    scratch.chmod(0o1777)
    (secrets := tmp_path / "secrets").mkdir()
    write_sample(secrets)
    settings = {
        name: value for name, value in site.environment.items() if name not in ("PATH", "CONTROL_SOCKET")
    }
    for name in [name for name in settings if name.endswith(("USERNAME", "PASSWORD"))]:
        (secrets / name).write_text(settings.pop(name) + "\n")
        settings[f"{name}_FILE"] = f"/run/secrets/{name}"
    inside = [
        *("run", "--isolation=chroot", "--user=4321:4321", f"--volume={scratch}:/tmp"),
        *(
            f"--volume={secrets}:/run/secrets:ro",
            *(f"--env={name}={value}" for name, value in settings.items()),
        ),
        *(container, "--"),
    ]

    service = site.start(command=[*buildah.command, *inside, *image["Entrypoint"], *image["Cmd"]])
    parent = psutil.Process(service.health()["parent"]["pid"])
    try:
        assert parent.uids().real == 4321
        assert buildah(*inside, "find", "/", "-xdev", "-type", "d", "-writable", "-maxdepth", "1") == "/tmp"
        buildah(*inside, "brainztableinator", "publish", "/run/secrets")
        service.wait_until("releases", inserted=10, complete=True)
        assert buildah(*inside, "supervisorctl", "restart", "artists") == "artists: stopped\nartists: started"
        service.wait_for("healthy")
        assert (
            json.loads(buildah(*inside, "sh", "-c", image["Healthcheck"]["Test"][1]))["status"] == "healthy"
        )
        assert buildah(*inside, "python3", "--version") >= "Python 3.15"
        assert site.count("relationships") == 20
    finally:
        parent.terminate()
    assert service.process.wait(8) == 0


def test_the_compose_file_is_valid_and_keeps_its_ports_on_loopback(conda_program, tmp_path):
    for name in ("compose.yaml", "Makefile", "Dockerfile"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run(["make", "secrets"], cwd=tmp_path, check=True)
    compose = conda_program("docker-compose >=2.24", "docker-compose")
    model = json.loads(subprocess.check_output([compose, "config", "--format=json"], cwd=tmp_path))
    assert {port["host_ip"] for service in model["services"].values() for port in service["ports"]} == {
        "127.0.0.1"
    }
    assert all((tmp_path / secret["file"]).read_text().strip() for secret in model["secrets"].values())
