"""deploy/Dockerfile, built and run by buildah. Its two bases are made here, with debootstrap."""

import json
import os
import re
import shutil
import subprocess

import pytest

from ringserve.client import connect
from tests.support.programs import CACHE
from tests.support.server import launch
from tests.support.wheels import ROOT, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(
        os.geteuid() != 0 or not all(map(shutil.which, ("buildah", "debootstrap"))),
        reason="needs root, buildah and debootstrap",
    ),
]

BUILDAH = "buildah", "--root", CACHE / "images", "--runroot", CACHE / "images-run"
BUILD = *BUILDAH, "build", "--isolation", "chroot", "--pull-never", "--layers"
AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
BASES = f"""
FROM scratch AS base
COPY root /
ENV PATH=/usr/sbin:/usr/bin:/sbin:/bin

FROM base AS builder
RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-dev python3-pip
COPY ca-certificates.crt {AUTHORITIES}
ENV PIP_CERT={AUTHORITIES}
"""


def make_bases(folder):
    """Like the default bases, only one has a compiler. It trusts whom this machine trusts."""
    if subprocess.run([*BUILDAH, "images", "builder"], capture_output=True).returncode:
        run(
            "debootstrap",
            "--variant=minbase",
            "--include=python3-venv",
            "bookworm",
            folder / "root",
        )
        shutil.copy(AUTHORITIES, folder)
        (folder / "Dockerfile").write_text(BASES)
        for name in ("base", "builder"):
            run(*BUILD, "--target", name, "--tag", name, folder)


@pytest.fixture(scope="module")
def container(repository, tmp_path_factory):
    make_bases(tmp_path_factory.mktemp("bases"))
    bases = "--build-arg", "BUILD_IMAGE=builder", "--build-arg", "BASE_IMAGE=base"
    run(*BUILD, *bases, "--file", "deploy/Dockerfile", "--tag", "ringserve", ".", cwd=repository)
    name = run(*BUILDAH, "from", "--pull-never", "ringserve").strip()
    yield name
    run(*BUILDAH, "rm", name)


def inside(container, *options):
    return *BUILDAH, "run", "--isolation", "chroot", *options, container, "--"


def test_its_entry_point_serves_a_mounted_model_without_root(container, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    run("chmod", "-R", "a+rX", model)
    config = json.loads(run(*BUILDAH, "inspect", container))["OCIv1"]["config"]
    command = *inside(container, "--volume", f"{model}:/model:ro"), *config["Entrypoint"]
    flags = "--host", "127.0.0.1", "--port", 0, "--kv-cache-memory-bytes", "16M", "--threads", 1
    with (
        launch([*command, *config["Cmd"], *flags]) as server,
        connect(server.url, format="raw", window=160, recall=1000) as stream,
    ):
        stream.append("vault 7294\n" + "so it goes on\n" * 50)
        assert stream.ask("vault?", max_tokens=2).recalled[-1].text == "vault 7294"
        assert server.processes()[-1].uids().real == 65532


def test_it_has_the_pinned_packages_and_no_compiler(container):
    def normal(pin):
        return re.sub(r"[-_.]+", "-", pin).lower()

    sbom = json.loads(run(*inside(container), "cat", "/opt/ringserve/sbom.cdx.json"))
    installed = {normal(f"{each['name']}=={each['version']}") for each in sbom["components"]}
    assert installed and installed <= set(normal((ROOT / "constraints.txt").read_text()).split())
    assert run(*inside(container), "sh", "-c", "command -v g++ || echo none") == "none\n"
