"""Compiles CUDA C++ kernels with NVRTC, which comes with torch, and launches them by the driver.

torch has helpers of its own for this, but they are private and need the CUDA toolkit's headers.
"""

import ctypes
import struct
import sys
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

SOURCES = Path(__file__).with_name("kernels")
_HEADER = "primitives.cuh"
# From cuda.h.
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6


@dataclass(frozen=True)
class CudaKernel:
    name: str  # of the function and of its file
    options: tuple[str, ...]
    threads: int
    shared_bytes: int


@dataclass
class CudaLaunch:
    """A kernel with its grid and its one argument, a struct of pointers, ints and floats."""

    kernel: CudaKernel
    grid: tuple[int, int]
    arguments: dict[str, Tensor | int | float | None]  # the struct's fields, in order
    run: Callable[["CudaLaunch"], None]
    dependent: bool = False

    def __call__(self) -> None:
        self.run(self)

    def make_dependent(self) -> None:
        self.dependent = True

    @cached_property
    def packed(self) -> bytes:
        fields = self.arguments.values()
        layout = "".join({int: "i", float: "f"}.get(type(field), "P") for field in fields)
        values = (field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields)
        return struct.pack(f"{layout}0P", *values)  # "0P" pads the end as C does


def load_nvrtc(cuda_version: str) -> ctypes.CDLL:
    """From NVIDIA's wheel, which torch's wheels depend on, or else from the system."""
    name = f"libnvrtc.so.{cuda_version.split('.')[0]}"
    for folder in sys.path:
        for library in Path(folder).glob(f"nvidia/*/lib/{name}"):
            for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))  # NVRTC opens it by name, and would not find it
            return ctypes.CDLL(str(library))
    return ctypes.CDLL(name)


def compile_cubin(nvrtc: ctypes.CDLL, kernel: CudaKernel, capability: int) -> bytes:
    """Machine code and not PTX, which a driver older than the compiler would refuse."""

    def check(status: int) -> None:
        if status:
            nvrtc.nvrtcGetErrorString.restype = c_char_p
            raise RuntimeError(nvrtc.nvrtcGetErrorString(status).decode())

    def read(what: str) -> bytes:
        size = c_size_t()
        check(getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        check(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return buffer.raw

    program, file = c_void_p(), f"{kernel.name}.cu"
    source, header = ((SOURCES / name).read_text() for name in (file, _HEADER))
    headers = 1, _strings(header), _strings(_HEADER)
    check(nvrtc.nvrtcCreateProgram(byref(program), source.encode(), file.encode(), *headers))
    try:
        options = _strings(f"--gpu-architecture=sm_{capability}", "--std=c++20", *kernel.options)
        if status := nvrtc.nvrtcCompileProgram(program, len(options), options):
            errors = [line for line in read("ProgramLog").decode().splitlines() if "error" in line]
            raise RuntimeError(f"NVRTC: {errors[0] if errors else status}")
        return read("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _strings(*texts: str) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


class _LaunchAttribute(ctypes.Structure):
    """cuda.h's CUlaunchAttribute, whose value is a union of 64 bytes."""

    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _LaunchConfig(ctypes.Structure):
    """cuda.h's CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(_LaunchAttribute)),
        ("num_attributes", c_uint),
    )


_DEPENDENT = ctypes.pointer(_LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))


class LoadedKernel:
    """A kernel in the calling thread's CUDA context, where it stays until the process ends."""

    def __init__(self, driver: ctypes.CDLL, kernel: CudaKernel, cubin: bytes) -> None:
        self._driver = driver
        self._function, module = c_void_p(), c_void_p()
        self._call("cuModuleLoadData", byref(module), cubin)
        self._call("cuModuleGetFunction", byref(self._function), module, kernel.name.encode())
        self._call(
            "cuFuncSetAttribute",
            self._function,
            _MAX_DYNAMIC_SHARED_SIZE_BYTES,
            kernel.shared_bytes,
        )

    def launch(self, launch: CudaLaunch, stream: int) -> None:
        """A stream that is being captured records the launch in its graph."""
        kernel = launch.kernel
        sizes = (*launch.grid, 1), (kernel.threads, 1, 1), kernel.shared_bytes
        config = _LaunchConfig(*sizes, stream, _DEPENDENT, int(launch.dependent))
        arguments = (c_char_p * 1)(launch.packed)
        self._call("cuLaunchKernelEx", byref(config), self._function, arguments, None)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            text = c_char_p()
            self._driver.cuGetErrorString(status, byref(text))
            raise RuntimeError(f"{name}: {text.value.decode() if text.value else status}")
