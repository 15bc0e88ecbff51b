"""Every launch of one of Llama-70B's eight ranks compiles for real GPUs."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.backends.cuda.subjects import interpreter_only

pytestmark = interpreter_only
slow = partial(pytest.param, marks=pytest.mark.slow)

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
# "qwen3" is bfloat16 at the same shapes, with the norms of queries and keys.
ALWAYS = {"gather_rows", "add_norm_rows", "gate_rows", "rope_and_store", "paged_attention"}
ALWAYS |= {"merge_splits", "probe_attention", "scaled_matmul", "sample_rows"}
ALWAYS |= {"copy_slots", "zero_blocks"}
MULTIPLYING = {"paged_attention", "probe_attention", "scaled_matmul"}


@pytest.fixture(scope="module")
def triton_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


def compile_for(capability, formats, cache):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    done = subprocess.run(
        [sys.executable, "-m", "tests.backends.cuda.compiling", str(capability), *formats],
        **{"env": environment, "cwd": Path(__file__).parents[3]},
        **{"capture_output": True, "text": True},
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def products(binaries, kernel, **constants):
    chosen = [b for b in binaries if b["kernel"] == kernel]
    chosen = [b for b in chosen if constants.items() <= b["constants"].items()]
    return " ".join(product for binary in chosen for product in binary["products"])


@pytest.mark.parametrize(
    "capability, formats",
    [
        (80, ["qwen3"]),
        (90, ["qwen3", "fp8", "fp8-block"]),
        slow(80, ["fp8"]),
        slow(89, ["gemma"]),
        slow(90, ["fp8-weights", "int8", "float32", "one-rank"]),
    ],
)
def test_compiling(capability, formats, triton_cache):
    everything = compile_for(capability, formats, triton_cache)
    for name in formats:
        binaries = [binary for binary in everything if binary["format"] == name]
        kernels = {binary["kernel"] for binary in binaries}
        assert kernels >= ALWAYS - ({"scaled_matmul"} if name == "float32" else set())  # cuBLAS
        assert ("norm_queries" in kernels) == (name == "qwen3")
        assert "convert_rows" in kernels or name not in ("fp8", "fp8-block", "int8")
        for binary in binaries:
            assert binary["at_start"], f"a request would wait for the compiler: {binary}"
            assert binary["shared_memory"] <= SHARED_MEMORY[capability], binary
            if name != "float32":
                assert bool(binary["products"]) == (binary["kernel"] in MULTIPLYING), binary
            if name in ("qwen3", "fp8", "fp8-block") and capability == 90:
                assert binary["spilled_bytes"] <= 64, binary
            # Heads of 256 leave sm_89 no shared memory to copy ahead into.
            roomy = name != "float32" and (name, capability) != ("gemma", 89)
            if roomy and binary["kernel"] in ("paged_attention", "scaled_matmul"):
                assert binary["copies_ahead"], binary
        if capability == 90 and name in ("qwen3", "fp8"):
            assert "wgmma" in products(binaries, "paged_attention", ROWS=128)
        if capability == 90 and name == "fp8-block":
            for tokens in (16, 64, 128):
                found = products(binaries, "scaled_matmul", TILE_TOKENS=tokens, GROUP=128)
                assert f"wgmma.mma_async.sync.aligned.m64n{tokens}k32.f32.e4m3.e4m3" in found
