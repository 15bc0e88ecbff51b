"""Runs the CUDA C++ kernels on the host, compiled over the stand-ins in host/."""

import functools
import os
import struct
import subprocess
import tempfile
from pathlib import Path

import torch

from ringserve.backends.cuda.interpreter import Interpreter
from ringserve.backends.cuda.nvrtc import SOURCES

HOST = Path(__file__).with_name("host")
_BUILD = tempfile.TemporaryDirectory(prefix="ringserve-emulator-")
_CXX = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-fno-strict-aliasing", f"-I{HOST}"]


class Emulator(Interpreter):
    """Triton's interpreter, with a process for each launch of a CUDA C++ kernel."""

    sanitizer = None  # "thread" or "address"
    sources = SOURCES

    def launch_cuda(self, launch):
        kernel = launch.kernel
        fields = launch.arguments.values()
        buffers = [_bytes_of(field) for field in fields if not isinstance(field, int | float)]
        sizes = *launch.grid, kernel.threads, kernel.shared_bytes, len(buffers), len(launch.packed)
        parts = [struct.pack("6i", *sizes), launch.packed]
        for buffer in buffers:
            parts += [struct.pack("i", len(buffer)), buffer.numpy().tobytes()]
        program = _build(kernel, self.sanitizer, self.sources)
        options = {"TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0"}
        done = subprocess.run(program, input=b"".join(parts), capture_output=True, env=options)
        assert done.returncode == 0, done.stderr.decode()
        results = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8)
        for buffer, result in zip(buffers, results.split(list(map(len, buffers))), strict=True):
            buffer.copy_(result)


def _bytes_of(tensor):
    """From a tensor's first element to its last."""
    if tensor is None:
        return torch.empty(0, dtype=torch.uint8)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1,), (1,)).view(torch.uint8)


@functools.cache
def _lanes():
    target = Path(_BUILD.name, "lanes.o")
    subprocess.run([*_CXX, "-c", HOST / "lanes.cpp", "-o", target], check=True)
    return target


@functools.cache
def _build(kernel, sanitizer, sources):
    target = Path(tempfile.mkdtemp(dir=_BUILD.name), kernel.name)
    flags = [f'-DKERNEL_FILE="{sources / kernel.name}.cu"', f"-DKERNEL_NAME={kernel.name}"]
    flags += [f"-fsanitize={sanitizer}", "-g1"] if sanitizer else []
    command = [*_CXX, *flags, *kernel.options, HOST / "main.cpp", _lanes(), "-o", target]
    subprocess.run(command, check=True)
    return target
