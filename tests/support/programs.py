"""Programs that tests need: the machine's own, or else a package's, unpacked once in a cache."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ringserve-tests"


def conda_program(name, package):
    def install(folder):
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", folder]
        subprocess.run([*create, "--channel", "conda-forge", package], check=True)

    return _program(name, Path("conda", package), "bin", "micromamba", install)


def debian_program(name, package, programs="usr/bin"):
    """For one that needs only base libraries. Only unpacked: installing would start its service."""

    def install(folder):
        (folder / "lists/partial").mkdir(parents=True, exist_ok=True)
        apt = ["apt-get", "-qq", f"-oDir::State::Lists={folder}/lists", f"-oDir::Cache={folder}"]
        for command in (["update"], ["download", package]):
            subprocess.run([*apt, *command], cwd=folder, check=True)
        subprocess.run(["dpkg", "--extract", max(folder.glob("*.deb")), folder], check=True)

    return _program(name, Path("debian", package), programs, "apt-get", install)


def _program(name, package, programs, installer, install):
    if found := shutil.which(name):
        return Path(found)
    folder = CACHE / package
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / programs / name).exists():
            if not shutil.which(installer):
                pytest.skip(f"needs {name}, or {installer} to install it")
            install(folder)
    return folder / programs / name
