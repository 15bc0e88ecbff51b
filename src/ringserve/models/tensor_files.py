"""A checkpoint's safetensors files, whose tensors are mapped one at a time."""

import json
import math
import mmap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from safetensors import SafetensorError, safe_open

from ringserve.errors import StartupError
from ringserve.models.settings import Settings

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_TYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "I64": "int64",
    "I32": "int32",
    "U8": "uint8",
    "BOOL": "bool",
}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    type: str  # in safetensors' spelling
    shape: tuple[int, ...]
    offset: int  # in the file
    size: int  # in bytes
    transposed: bool = False  # the file holds it with its axes reversed

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"

    def map(self) -> npt.NDArray[Any]:
        """A read-only view: pages are read when touched, and are resident only while it lives.

        The safetensors package would copy the whole tensor, and gives numpy no FP8.
        """
        import ml_dtypes  # noqa: F401 (it teaches numpy the names; random weights run without it)

        if self.type not in _TYPES:
            raise self.unsupported()
        if not self.size:
            return np.empty(self.shape, _TYPES[self.type])
        skipped = self.offset % mmap.ALLOCATIONGRANULARITY
        try:
            with self.path.open("rb") as file:
                pages = mmap.mmap(
                    file.fileno(),
                    skipped + self.size,
                    access=mmap.ACCESS_READ,
                    offset=self.offset - skipped,
                )
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read {self.path}: {error}.") from None
        values = np.frombuffer(pages, _TYPES[self.type], math.prod(self.shape), skipped)
        values = values.reshape(self.shape, order="F" if self.transposed else "C")
        return np.require(values, requirements="A")

    def floats(self) -> npt.NDArray[np.float32]:
        values = self.map().astype(np.float32)
        if not np.isfinite(values).all():
            raise self.damaged("numbers that are not finite")
        return values

    def scalar(self) -> float:
        """For a tensor that is one scale."""
        values = self.floats()
        if values.size != 1 or not values.item() > 0:
            raise self.damaged("something other than one number above 0")
        return float(values.item())

    def of_shape(self, *shape: int) -> "StoredTensor":
        if self.shape != shape:
            raise StartupError(
                f"{self} has shape {list(self.shape)}, but config.json implies {list(shape)}; "
                "use the config.json that came with these weights."
            )
        return self

    def transpose(self) -> "StoredTensor":
        return replace(self, shape=self.shape[::-1], transposed=not self.transposed)

    def unstack(self, transposed: bool) -> list["StoredTensor"]:
        """The tensors along the first axis, each read as its transpose if `transposed`."""
        count, *shape = self.shape
        each = replace(
            self,
            shape=tuple(reversed(shape) if transposed else shape),
            size=self.size // max(count, 1),
            transposed=transposed,
        )
        return [replace(each, offset=self.offset + index * each.size) for index in range(count)]

    def unsupported(self) -> StartupError:
        return StartupError(
            f"{self} is stored as {self.type.replace('F8', 'FP8')}, which is not supported there; "
            "use a bfloat16, float16 or float32 checkpoint, or an FP8 (E4M3) or 4-bit one whose "
            "config.json has its quantization_config."
        )

    def damaged(self, content: str) -> StartupError:
        return StartupError(f"{self} holds {content}; download or quantise the model again.")


@dataclass(frozen=True)
class TensorIndex:
    """A checkpoint's tensors, by the names that the loader asks for."""

    folder: Path
    by_name: dict[str, StoredTensor]

    def first(self, *names: str) -> StoredTensor | None:
        return next((self.by_name[name] for name in names if name in self.by_name), None)

    def find(self, *names: str) -> StoredTensor:
        if tensor := self.first(*names):
            return tensor
        raise StartupError(
            f"The weights in {self.folder} lack {names[0]}; "
            "use the config.json that came with them, or download them again."
        )


def weight_files(folder: Path) -> list[Path]:
    """The files that the checkpoint should have, whether or not it has them."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [folder / SINGLE_FILE]
    index = Settings.read(folder / INDEX_FILE)
    names = index.section("weight_map").values.values()
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise index.invalid("weight_map", "a map from tensors to files in the same folder")
    return [folder / name for name in sorted(set(names))]


def list_tensors(path: Path) -> list[StoredTensor]:
    if not path.exists():
        raise StartupError(
            f"{path} is missing; download the model again. Weights must be safetensors: "
            "pickled (.bin, .pt) and GGUF files are not read."
        )
    try:
        # safe_open checks the header against the file, so its offsets can be trusted.
        with path.open("rb") as file, safe_open(path, framework="np") as checked:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            names, data = checked.offset_keys(), file.tell()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error}.") from None
    except SafetensorError:
        raise StartupError(
            f"{path} is truncated, damaged or only a Git LFS pointer; download it again."
        ) from None
    tensors = []
    for name in names:
        entry = header[name]
        start, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        tensors.append(StoredTensor(path, name, entry["dtype"], shape, data + start, end - start))
    return tensors
