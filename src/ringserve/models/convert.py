"""Writes a checkpoint again in FP8, in the format of compressed-tensors."""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from ringserve.backends.protocol import HostArray
from ringserve.errors import StartupError
from ringserve.models import fp8
from ringserve.models.config import ModelConfig, read_model_config
from ringserve.models.settings import Settings
from ringserve.models.tensor_files import INDEX_FILE, StoredTensor, list_tensors, weight_files
from ringserve.models.tensor_names import canonical_name, is_expert_stack, is_stacked_by_inputs
from ringserve.models.weights import HEAD, damaged, dtype_of
from ringserve.progress import progress_bar

_PROJECTION = re.compile(r"model\.layers\..*_proj\.weight")  # by canonical name
_IN_LAYERS = re.compile(r"model\.(layers\.|per_layer_).*\.weight")
_COMPANIONS = ("*.json", "*.jinja", "*.model", "*.txt", "LICENSE*", "additional_chat_templates/*")


def write_fp8(source: Path, target: Path, *, progress: bool = True) -> int:
    """Make the folder `target`, whole or not at all. Returns the bytes of its tensors."""
    model = read_model_config(source)
    if model.fp8:
        raise StartupError(f"{source} is quantised already; serve it as it is.")
    config = Settings.read(source / "config.json")
    shards = {path.name: list_tensors(path) for path in weight_files(source)}
    stored = [tensor for tensors in shards.values() for tensor in tensors]
    total, chosen = sum(tensor.size for tensor in stored), _choose(stored, model)
    plain_matrices = [  # such as routers
        tensor.name.removesuffix(".weight")
        for tensor in stored
        if len(tensor.shape) == 2
        and tensor.name not in chosen
        and _IN_LAYERS.fullmatch(canonical_name(tensor.name, model.family))
    ]
    places: dict[str, str] = {}
    written = 0
    with _new_folder(target) as folder, progress_bar("Quantising", total, progress) as advance:
        for name, tensors in shards.items():
            sizes = _write_shard(folder / name, tensors, chosen, advance)
            places |= dict.fromkeys(sizes, name)
            written += sum(sizes.values())
        _copy_companions(source, folder)
        if not (folder / "model.safetensors").exists():
            index = {"metadata": {"total_size": written}, "weight_map": places}
            _write_json(folder / INDEX_FILE, index)
        # Last, so that what a SIGKILL leaves behind does not pass for a model.
        quantization = _quantization_config(config, plain_matrices)
        _write_json(folder / "config.json", config.values | quantization)
    return written


def _write_shard(
    path: Path,
    tensors: list[StoredTensor],
    chosen: dict[str, bool],
    advance: Callable[[int], None],
) -> dict[str, int]:
    """Return the bytes of each tensor written."""
    arrays: dict[str, HostArray] = {}
    for tensor in tensors:
        if tensor.name in chosen:
            arrays[tensor.name], arrays[f"{tensor.name}_scale"] = _encode(
                tensor, chosen[tensor.name]
            )
        else:
            arrays[tensor.name] = np.array(tensor.map())  # a mapping would keep its file open
        advance(tensor.size)
    save_file(arrays, path, metadata={"format": "pt"})
    return {name: array.nbytes for name, array in arrays.items()}


def _choose(tensors: list[StoredTensor], model: ModelConfig) -> dict[str, bool]:
    """The tensors to quantise, and for each whether it is stored as [inputs, outputs]."""
    named = {canonical_name(tensor.name, model.family): tensor for tensor in tensors if tensor.size}
    chosen = {}
    for name, tensor in named.items():
        if _PROJECTION.fullmatch(name) and len(tensor.shape) == 2:
            chosen[tensor.name] = False
        elif is_expert_stack(name) and len(tensor.shape) == 3:
            chosen[tensor.name] = is_stacked_by_inputs(named, name, model.hidden_size)
    return chosen


def _encode(tensor: StoredTensor, transposed: bool) -> tuple[HostArray, HostArray]:
    """The codes and the scales of a matrix or of a stack of them, with the tensor's own axes."""
    dtype, stacked = dtype_of(tensor), len(tensor.shape) == 3
    codes, scales = [], []
    for each in tensor.unstack(transposed) if stacked else [tensor]:
        matrix = fp8.quantize(each.map())
        if not fp8.is_finite(matrix):
            raise damaged(tensor, "numbers that are not finite")
        codes.append(matrix.codes.T if transposed else matrix.codes)
        scales.append(matrix.scales.T if transposed else matrix.scales)
    all_codes, all_scales = (np.array(parts) if stacked else parts[0] for parts in (codes, scales))
    return all_codes.view(ml_dtypes.float8_e4m3fn), all_scales.astype(dtype)


def _quantization_config(config: Settings, plain_matrices: list[str]) -> dict[str, Any]:
    number = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": number | {"strategy": "channel", "dynamic": False},
        "input_activations": number | {"strategy": "token", "dynamic": True},
    }
    vision = ["re:.*vision_tower.*", "re:.*multi_modal_projector.*", "re:.*visual.*"]
    return {
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": [HEAD, *plain_matrices, *(vision if "vision_config" in config else ())],
        }
    }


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
