"""A bundle's CycloneDX bill of materials, which CycloneDX's own generator writes."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

GENERATOR = "cyclonedx-bom==9.0.0"


def describe_environment(python: Path, scratch: Path) -> dict[str, Any]:
    """List the packages installed beside `python`, with their licences and dependencies."""
    # The generator gets an environment of its own, so that it does not list itself.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", scratch], check=True)
    tool = scratch / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", tool, "--quiet"]
    subprocess.run([*pip, "install", "--no-compile", GENERATOR], check=True)
    command = [tool, "-m", "cyclonedx_py", "environment", "--spec-version", "1.6", python]
    return json.loads(subprocess.check_output(command))


def add_bundle_files(
    sbom: dict[str, Any], wheels: dict[Path, str], model: str | None, model_files: dict[str, str]
) -> None:
    """Add what an installed environment does not show: the files' SHA-256 hashes, and the model."""
    digests = {_package(path.name.split("-")[0]): digest for path, digest in wheels.items()}
    components = {_package(each["name"]): each for each in sbom["components"]}
    for name, component in components.items():
        component["hashes"] = _hashes(digests[name])
    sbom["metadata"]["component"] = components.pop("ringserve") | {"type": "application"}
    sbom["components"] = list(components.values())
    if model:
        files = [
            {"type": "file", "name": name, "hashes": _hashes(digest)}
            for name, digest in model_files.items()
        ]
        sbom["components"].append(
            {"type": "machine-learning-model", "name": model, "components": files}
        )


def _hashes(sha256: str) -> list[dict[str, str]]:
    return [{"alg": "SHA-256", "content": sha256}]


def _package(name: str) -> str:
    """A package's name as the file name of its wheel spells it."""
    return re.sub(r"[-_.]+", "_", name).lower()
