"""`make bundle`, and its result in a namespace with only loopback and nowhere to write."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import SMOL
from tests.support.programs import conda_program
from tests.support.tools import outside_tool
from tests.support.wheels import ROOT, run

_VALIDATE = """
import sys
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
print(JsonStrictValidator(SchemaVersion.V1_6).validate_str(open(sys.argv[1]).read()))
"""
heavy = [pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def bundle(wheel, tmp_path_factory):
    out = tmp_path_factory.mktemp("bundle") / "ringserve-bundle"
    make = ["make", "bundle", f"VENV={sys.prefix}", "EXTRAS=langgraph", f"MODEL={SMOL}"]
    run(*make, f"ARGS=--wheel {wheel} --out {out}", cwd=ROOT)
    return out


def air_gapped(*command, writable=()):
    """Run with no environment, no network but loopback, and a read-only view of the files."""
    mounts = ["--ro-bind", "/", "/", "--dev", "/dev", "--remount-ro", "/dev", "--proc", "/proc"]
    for folder in writable:
        mounts += ["--bind", folder, folder, "--tmpfs", "/var/tmp"]  # pip unpacks there
    isolation = ["--unshare-net", "--unshare-pid", "--die-with-parent", "--cap-drop", "ALL"]
    bwrap = [conda_program("bwrap", "bubblewrap"), *isolation, *mounts, "--chdir", "/"]
    return run(*bwrap, *command, env={"PATH": "/usr/bin:/bin"}, stderr=None)


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


class TestBuiltBundle:
    pytestmark = heavy

    def test_it_installs_and_serves_behind_an_air_gap(self, bundle, tmp_path):
        air_gapped(bundle / "install.sh", tmp_path, sys.executable, writable=[tmp_path])
        client = Path(__file__).with_name("air_gap_client.py")
        seen = json.loads(air_gapped(tmp_path / "bin/python", client, bundle / "model"))
        assert (seen["interfaces"], seen["writable"]) == (["lo"], [])
        assert "Paris" in seen["answer"] and seen["evicted"] > 0
        assert (seen["page"], seen["status"]) == (200, 0)
        assert "There is no folder" in seen["mistyped"]
        air_gapped(tmp_path / "bin/python", "-c", "import ringserve.client.langgraph")

    def test_the_sbom_is_valid_and_lists_what_the_bundle_holds(self, bundle):
        python = outside_tool("cyclonedx-python-lib[json-validation]") / "python"
        assert run(python, "-c", _VALIDATE, bundle / "sbom.cdx.json") == "None\n"
        sbom = json.loads((bundle / "sbom.cdx.json").read_text())
        *libraries, model = [sbom["metadata"]["component"], *sbom["components"]]
        for listed, folder in ((libraries, "wheels"), (model["components"], "model")):
            hashes = {each["hashes"][0]["content"] for each in listed}
            assert hashes == set(map(digest, (bundle / folder).iterdir()))
        names = {each["name"] for each in libraries}
        assert {"ringserve", "langgraph"} <= names and not names & {"torch", "transformers"}
        needed = {ref for each in sbom["dependencies"] for ref in each.get("dependsOn", ())}
        assert needed == {each["bom-ref"] for each in libraries[1:]}
        assert all(each["purl"].startswith("pkg:pypi/") for each in libraries)

    @pytest.mark.parametrize("victim", ["wheels/numpy-*.whl", "model/model.safetensors"])
    def test_a_damaged_bundle_is_not_installed(self, bundle, tmp_path, victim):
        copy = shutil.copytree(bundle, tmp_path / "copy")
        [path] = copy.glob(victim)
        with path.open("ab") as file:
            file.write(b"\0")
        install = [copy / "install.sh", tmp_path / "prefix", sys.executable]
        result = subprocess.run(install, capture_output=True, text=True)
        assert result.returncode and f"{path.name}: FAILED" in result.stdout
        assert not (tmp_path / "prefix").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--extras", "tourch"], "no extra tourch"), (["--out", "src"], "is not a bundle")],
)
def test_a_mistake_is_refused_before_any_work(flags, message):
    command = [sys.executable, "-m", "deploy.bundle.build", *flags]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 2 and message in result.stderr
