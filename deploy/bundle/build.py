"""Builds a folder that installs ringserve, and perhaps holds a model, with no network.

It needs only Python and pip. The wheels suit the Python and the system that run this script.
"""

import argparse
import hashlib
import json
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from deploy.bundle.sbom import add_bundle_files, describe_environment

ROOT = Path(__file__).resolve().parents[2]
FORMAT_VERSION = 1
# Only the files that a server reads are copied: a model's folder may also hold pickles or a .git.
MODEL_FILES = ("*.json", "*.safetensors", "*.jinja", "*/*.jinja", "LICENSE*", "README.md")
_FETCH_MODEL = """
import sys
from ringserve.errors import RingserveError
from ringserve.models.checkpoint import resolve_model
from ringserve.models.config import read_model_config
try:
    folder = resolve_model(sys.argv[1], sys.argv[2] or None)
    read_model_config(folder)
except RingserveError as error:
    sys.exit(str(error))
print(folder)
"""


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def add_wheels(bundle: Path, source: Path, extras: list[str]) -> dict[Path, str]:
    """Collect the wheels and pin them in requirements.txt. Return each one's SHA-256."""
    wanted = f"{source}[{','.join(extras)}]" if extras else source
    pip("wheel", "--wheel-dir", bundle / "wheels", wanted)
    # Many systems have a Python without pip, and no way to get it.
    pip("download", "--no-deps", "--dest", bundle / "installer", "pip")
    wheels = {path: sha256(path) for path in sorted(bundle.glob("wheels/*.whl"))}
    pins = []
    for path, digest in wheels.items():
        name, version, *_ = path.name.split("-")
        pins.append(f"{name}=={version} --hash=sha256:{digest}\n")
    (bundle / "requirements.txt").write_text("".join(pins))
    return wheels


def add_model(bundle: Path, python: Path, model: str, revision: str) -> None:
    found = subprocess.check_output([python, "-c", _FETCH_MODEL, model, revision], text=True)
    folder = Path(found.strip())
    for path in {path for pattern in MODEL_FILES for path in folder.glob(pattern)}:
        copy = bundle / "model" / path.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def write_checksums(bundle: Path, known: dict[Path, str]) -> None:
    files = sorted(path for path in bundle.rglob("*") if path.is_file())
    files = [path for path in files if path.name != "SHA256SUMS"]
    lines = [f"{known.get(path) or sha256(path)}  {path.relative_to(bundle)}\n" for path in files]
    (bundle / "SHA256SUMS").write_text("".join(lines))


def build(bundle: Path, scratch: Path, args: argparse.Namespace) -> None:
    wheels = add_wheels(bundle, (args.wheel or ROOT).resolve(), args.extras)
    shutil.copy(Path(__file__).with_name("install.sh"), bundle)
    shutil.copy(ROOT / "LICENSE", bundle)
    shutil.copytree(
        ROOT / "deploy", bundle / "deploy", ignore=shutil.ignore_patterns("bundle", "__pycache__")
    )
    manifest = {
        "version": FORMAT_VERSION,
        "python": "{}.{}".format(*sys.version_info),
        "machine": platform.machine(),
        "libc": " ".join(platform.libc_ver()),
        "extras": args.extras,
        "model": Path(args.model).name if args.model else None,
    }
    (bundle / "bundle.json").write_text(json.dumps(manifest, indent=2) + "\n")

    # A bundle that does not install fails here, not behind the air gap.
    write_checksums(bundle, wheels)
    subprocess.run(["sh", bundle / "install.sh", scratch / "trial", sys.executable], check=True)
    if args.model:
        add_model(bundle, scratch / "trial/bin/python", args.model, args.revision)
    model_files = {path: sha256(path) for path in sorted(bundle.glob("model/**/*.*"))}
    names = {str(path.relative_to(bundle)): digest for path, digest in model_files.items()}
    sbom = describe_environment(scratch / "trial/bin/python", scratch / "generator")
    add_bundle_files(sbom, wheels, manifest["model"], names)
    (bundle / "sbom.cdx.json").write_text(json.dumps(sbom, indent=2) + "\n")
    write_checksums(bundle, wheels | model_files)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bundle", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--out", type=Path, default=Path("dist/ringserve-bundle"))
    add("--extras", type=lambda text: text.replace(",", " ").split(), default=[])
    add("--model", default="", help="a Hugging Face name or a folder")
    add("--revision", default="", help="of the model")
    add("--wheel", type=Path, help="a ringserve wheel that is already built")
    args = parser.parse_args()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    known = project["optional-dependencies"]
    if unknown := sorted(set(args.extras) - set(known)):  # pip would only warn
        parser.error(f"there is no extra {unknown[0]}; choose from {', '.join(known)}")
    if args.out.exists() and not (args.out / "bundle.json").is_file():
        parser.error(f"{args.out} exists and is not a bundle; name a new folder")
    return args


def main() -> None:
    args = parse_arguments()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.out.parent) as name:
        scratch = Path(name).resolve()
        (scratch / "bundle").mkdir()
        try:
            build(scratch / "bundle", scratch, args)
        except subprocess.CalledProcessError:
            sys.exit("No bundle was written; the cause is above.")
        if args.out.exists():
            args.out.rename(scratch / "old")
        (scratch / "bundle").rename(args.out)
    print(f"Wrote {args.out}. Its SHA256SUMS has the SHA-256 {sha256(args.out / 'SHA256SUMS')}")


if __name__ == "__main__":
    main()
