"""The CUDA C++ kernel through the real NVRTC, and its launch through a stand-in for the driver."""

import ctypes
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton

from ringserve.backends.cuda.kernels.decode_attention import specialize
from ringserve.backends.cuda.nvrtc import (
    CudaKernel,
    CudaLaunch,
    LoadedKernel,
    compile_cubin,
    load_nvrtc,
)
from tests.backends.cuda.emulator import HOST
from tests.backends.cuda.subjects import interpreter_only, packages_with

pytestmark = interpreter_only


def test_the_driver_gets_what_its_header_declares(tmp_path):
    include = Path(triton.__file__).parent / "backends/nvidia/include"
    flags = ["-shared", "-fPIC", f"-I{include}", "-o", tmp_path / "driver.so"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, HOST / "driver.cpp"], check=True)
    driver = ctypes.CDLL(tmp_path / "driver.so")
    kernel, tensor = CudaKernel("kernel", (), threads=128, shared_bytes=99_000), torch.zeros(1)
    loaded = LoadedKernel(driver, kernel, b"\x7fELF\0")
    arguments = {"present": tensor, "absent": None, "count": -7, "scale": 0.25}
    launch = CudaLaunch(kernel, (5, 8), arguments, lambda it: loaded.launch(it, 0xAB00000000CD))
    for dependent in (0, 1):
        launch()
        assert (ctypes.c_char * 256).in_dll(driver, "description").value.decode() == (
            "0xf00000000f grid 5 8 1 block 128 1 1 shared 99000 of 99000 stream 0xab00000000cd "
            f"dependent {dependent}: {tensor.data_ptr():#x} 1 -7 0.25"
        )
        launch.make_dependent()
    with pytest.raises(RuntimeError, match="cuModuleGetFunction: named symbol not found"):
        LoadedKernel(driver, replace(kernel, name=""), b"")


@pytest.fixture
def nvrtc(monkeypatch):
    """The release that torch 2.11 for CUDA 13 brings."""
    monkeypatch.syspath_prepend(packages_with("nvidia-cuda-nvrtc==13.0.88"))
    return load_nvrtc("13.0")


def cuobjdump(cubin, option):
    tools = triton.knobs.nvidia
    environment = {"PATH": str(Path(tools.nvdisasm.path).parent)}
    return subprocess.check_output(
        [tools.cuobjdump.path, option, cubin], env=environment, text=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("cache", ["bfloat16", "float16", "fp8"])
def test_the_machine_code(nvrtc, tmp_path, cache, head_size, capability):
    dtype = torch.float16 if cache == "float16" else torch.bfloat16
    kernel = specialize(head_size, cache, dtype, dtype, 3, hardware_fp8=capability >= 89)
    cubin = tmp_path / "kernel.cubin"
    cubin.write_bytes(compile_cubin(nvrtc, kernel, capability))
    usage, code = cuobjdump(cubin, "--dump-resource-usage"), cuobjdump(cubin, "--dump-sass")
    print(usage.splitlines()[-1])
    assert "STACK:0 " in usage and not re.search(r"\b(LDL|STL)\b", code), "registers are spilled"
    assert f"sm_{capability}" in code
    assert set(re.findall(r"LDGSTS\S*", code)) <= {
        "LDGSTS.E.BYPASS.128",
        "LDGSTS.E.BYPASS.128.ZFILL",
    }
    assert set(re.findall(r"DEPBAR.LE SB0, (\w+)", code)) == {"0x1"}  # one group stays in flight
    assert "LDGSTS" in code and "LDSM.16.M88.4" in code and "LDSM.16.MT88.4" in code
    matmul = "HMMA.16816.F32.BF16" if cache == "bfloat16" else "HMMA.16816.F32"
    assert re.findall(r"HMMA\S*", code) == [matmul] * (head_size // 4)
    assert ("E4M3" in code) == (cache == "fp8" and capability == 90)
    assert not re.search(r"LDG\S*CONSTANT", code), "such a load may move above the wait"
    assert not re.search(r" (LD|ST)\.", code), "an access does not know its address space"
    assert ("ACQBULK" in code and "PREEXIT" in code) == (capability == 90)  # dependent launch


@pytest.mark.slow
def test_a_compilers_error_is_quoted(nvrtc):
    kernel = specialize(64, "fp8", torch.float16, torch.float16, 3, hardware_fp8=False)
    options = tuple(option.replace("BYTES=", "BYTES=1") for option in kernel.options)
    with pytest.raises(RuntimeError, match=r"NVRTC: decode_attention.cu.*static assertion"):
        compile_cubin(nvrtc, replace(kernel, options=options), 90)
