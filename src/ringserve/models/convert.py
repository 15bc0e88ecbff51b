"""Writes a checkpoint again in FP8 or int4, in the format of compressed-tensors."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import save_file

from ringserve.backends.protocol import HostArray
from ringserve.errors import StartupError
from ringserve.models.compressors import COMPRESSORS, Compressor
from ringserve.models.config import read_model_config
from ringserve.models.settings import Settings
from ringserve.models.tensor_files import INDEX_FILE, StoredTensor, list_tensors, weight_files
from ringserve.progress import progress_bar

_COMPANIONS = ("*.json", "*.jinja", "*.model", "*.txt", "LICENSE*", "additional_chat_templates/*")


def write_quantized(
    source: Path, target: Path, scheme: str = "fp8", *, progress: bool = True
) -> int:
    """Make the folder `target`, whole or not at all. Returns the bytes of its tensors."""
    model = read_model_config(source)
    if model.quantization:
        raise StartupError(f"{source} is quantised already; serve it as it is.")
    config = Settings.read(source / "config.json")
    shards = {path.name: list_tensors(path) for path in weight_files(source)}
    stored = [tensor for tensors in shards.values() for tensor in tensors]
    total, compressor = sum(tensor.size for tensor in stored), COMPRESSORS[scheme](source, model)
    places: dict[str, str] = {}
    written = 0
    with _new_folder(target) as folder, progress_bar("Quantising", total, progress) as advance:
        for name, tensors in shards.items():
            sizes = _write_shard(folder / name, tensors, compressor, advance)
            places |= dict.fromkeys(sizes, name)
            written += sum(sizes.values())
        _copy_companions(source, folder)
        if not (folder / "model.safetensors").exists():
            index = {"metadata": {"total_size": written}, "weight_map": places}
            _write_json(folder / INDEX_FILE, index)
        # Last, so that what a SIGKILL leaves behind does not pass for a model.
        quantization = {"quantization_config": compressor.describe(config)}
        _write_json(folder / "config.json", config.values | quantization)
    return written


def _write_shard(
    path: Path, tensors: list[StoredTensor], compressor: Compressor, advance: Callable[[int], None]
) -> dict[str, int]:
    """Return the bytes of each tensor written."""
    arrays: dict[str, HostArray] = {}
    for tensor in tensors:
        arrays |= compressor.compress(tensor)
        advance(tensor.size)
    save_file(arrays, path, metadata={"format": "pt"})
    return {name: array.nbytes for name, array in arrays.items()}


def _copy_companions(source: Path, folder: Path) -> None:
    """The tokenizer, templates, generation settings and licence."""
    for path in {path for pattern in _COMPANIONS for path in source.glob(pattern)}:
        if path.is_file() and path.name != "config.json" and not path.name.endswith(".index.json"):
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


@contextmanager
def _new_folder(target: Path) -> Iterator[Path]:
    """Yield a hidden folder beside `target`, which takes that name if the block succeeds."""
    try:
        final = Path(os.path.realpath(target))
        if final.exists() and (not final.is_dir() or any(final.iterdir())):
            raise StartupError(f"{target} exists already; name a new or an empty folder.")
        if final.is_mount():
            raise StartupError(f"{target} is a mount point; name a new folder inside it.")
        draft = final.with_name(f".{final.name}.partial")
        draft.mkdir(parents=True, exist_ok=True)
        with _locked(draft, target):
            try:
                for path in draft.iterdir():  # of a run that was killed
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
                yield draft
                _settle(draft)
                draft.rename(final)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StartupError(
            f"Cannot write {target}: {cause}. Free some space, or name another folder."
        ) from None


@contextmanager
def _locked(folder: Path, target: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"Another process is writing {target}; wait for it.") from None
        yield
    finally:
        os.close(descriptor)


def _settle(folder: Path) -> None:
    """Put the files on the disk before their folder is named, readable as the umask allows."""
    mode = folder.stat().st_mode & 0o666  # safetensors makes its files for the owner alone
    for path in folder.rglob("*"):
        if path.is_file():
            path.chmod(mode)
            with path.open("rb") as file:
                os.fsync(file.fileno())
