"""Every launch of one of Llama-70B's eight ranks compiles for real GPUs."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.backends.cuda.subjects import interpreter_only, packages_with

pytestmark = interpreter_only
slow = partial(pytest.param, marks=pytest.mark.slow)

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
# "qwen3" is bfloat16 at the same shapes, with the norms of queries and keys.
ALWAYS = {"gather_rows", "add_norm_rows", "gate_rows", "rope_and_store", "paged_attention"}
ALWAYS |= {"merge_splits", "probe_attention", "adjust_logits", "filter_logits", "sample_rows"}
ALWAYS |= {"copy_slots", "zero_blocks", "transfer_words"}
FLASH = {"rotate_queries", "gather_keys", "merge_segment"}
EXPERTS = {"select_experts", "sort_by_expert", "grouped_matmul", "sum_experts"}
MULTIPLYING = {"paged_attention", "probe_attention", "scaled_matmul", "grouped_matmul"}
MULTIPLYING |= {"head_matmul"}
FOUR_BITS = ("int4", "gptq", "mxfp4", "nvfp4")
NOT_DEPENDENT = FLASH | {"probe_attention", "copy_slots", "zero_blocks", "transfer_words"}


def compile_for(capability, formats, cache, triton=None):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    if triton:
        environment["PYTHONPATH"] = f"{triton}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
    done = subprocess.run(
        [sys.executable, "-m", "tests.backends.cuda.compiling", str(capability), *formats],
        **{"env": environment, "cwd": Path(__file__).parents[3]},
        **{"capture_output": True, "text": True},
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def matmuls(binaries, kernel, **constants):
    chosen = [b for b in binaries if b["kernel"] == kernel]
    chosen = [b for b in chosen if constants.items() <= b["constants"].items()]
    return " ".join(matmul for binary in chosen for matmul in binary["matmuls"])


def check_binary(binary, name, capability):
    kernel, constants = binary["kernel"], binary["constants"]
    assert binary["at_start"], "a request would wait for the compiler"
    assert binary["shared_memory"] <= SHARED_MEMORY[capability]
    if name != "float32":
        assert bool(binary["matmuls"]) == (kernel in MULTIPLYING)
    if name in ("qwen3", "fp8", "fp8-block", "fp8-experts", *FOUR_BITS) and capability == 90:
        assert binary["spilled_bytes"] <= 64
    dependent = capability == 90 and kernel not in NOT_DEPENDENT
    assert binary["dependent"] == dependent == (binary["first_access"] == "griddepcontrol.wait")
    # Wide heads leave little shared memory to copy ahead into.
    roomy = name not in ("float32", "wide-heads") and (name, capability) != ("gemma", 89)
    one_tile = kernel == "scaled_matmul" and constants["INPUTS"] <= constants["DEPTH"]  # no loop
    if kernel in MULTIPLYING and constants.get("COLUMNS"):  # 4-bit weights
        assert binary["buffers"] and min(binary["buffers"]) >= 2
        assert ("wgmma" in binary["matmuls"][0]) == (capability == 90)
    elif roomy and not one_tile and kernel in MULTIPLYING - {"probe_attention"}:
        # While one tile of keys and one of values are multiplied, later ones must be in flight.
        decodes = kernel == "paged_attention" and constants["ROWS"] == 16
        copies_latents = (name, kernel) == ("sarvam-105b", "paged_attention")  # in FP8
        assert len(binary["buffers"]) == 2 + copies_latents
        assert min(binary["buffers"]) >= 2 + decodes
        assert binary["loop_waits"] and min(binary["loop_waits"]) >= (4 if decodes else 1)


def check(everything, capability, formats):
    for name in formats:
        binaries = [binary for binary in everything if binary["format"] == name]
        kernels = {binary["kernel"] for binary in binaries}
        assert kernels >= ALWAYS
        assert (kernels >= EXPERTS) == (name in ("experts", "fp8-experts", "gpt-oss", "mxfp4"))
        assert (kernels >= FLASH) == (name not in ("float32", "gemma", "wide-heads"))
        assert ("norm_queries" in kernels) == (name == "qwen3")
        for binary in binaries:
            print(binary)  # shown if it fails
            check_binary(binary, name, capability)
        if name == "fp8":
            converting = {binary["kernel"] for binary in binaries if binary["converts_to_fp8"]}
            quantizing = {"add_norm_rows", "gate_rows", "convert_rows"}
            assert converting == (quantizing | {"rope_and_store"} if capability >= 89 else set())
        if capability == 90 and name in ("qwen3", "fp8"):
            assert "wgmma" in matmuls(binaries, "paged_attention", ROWS=128)
        if capability == 90 and name in ("fp8-block", "fp8-experts"):
            kernel = "scaled_matmul" if name == "fp8-block" else "grouped_matmul"
            for tokens in (16, 64):
                found = matmuls(binaries, kernel, TILE_TOKENS=tokens, GROUP=128)
                assert f"wgmma.mma_async.sync.aligned.m64n{tokens}k32.f32.e4m3.e4m3" in found


@pytest.fixture(scope="module")
def triton_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.mark.parametrize(
    "capability, formats",
    [
        (80, ["qwen3"]),
        (90, ["fp8", "fp8-experts"]),
        slow(80, ["fp8", "experts", "fp8-experts", "wide-heads"]),
        slow(89, ["gemma"]),
        slow(90, ["qwen3", "fp8-block", "gpt-oss", "wide-heads"]),
        slow(90, FOUR_BITS),
        slow(80, ["int4", "mxfp4"]),
        slow(90, ["fp8-weights", "int8", "float32", "one-rank"]),
    ],
)
def test_compiling(capability, formats, triton_cache):
    check(compile_for(capability, formats, triton_cache), capability, formats)


@pytest.mark.slow
def test_latent_attention_compiles_and_sarvam_105b_in_fp8_fits_eight_gpus(triton_cache):
    """Sarvam's rank is loaded whole, and DeepSeek-V3's has one layer."""
    everything = compile_for(90, ["sarvam-105b", "deepseek"], triton_cache)
    for name in ("sarvam-105b", "deepseek"):
        binaries = [binary for binary in everything if binary["format"] == name]
        kernels = {binary["kernel"] for binary in binaries}
        assert kernels >= ALWAYS | {"head_matmul"} and not kernels & FLASH
        for binary in binaries:
            print(binary)  # shown if it fails
            check_binary(binary, name, 90)
        if name == "sarvam-105b":
            assert kernels >= EXPERTS and 13e9 < binaries[0]["weight_bytes"] < 14.5e9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "lfm2"])
def test_the_recurrent_kernels_compile(triton_cache, name):
    binaries = compile_for(90, [name], triton_cache)
    kernels = {binary["kernel"] for binary in binaries}
    assert kernels >= ALWAYS | {"causal_conv"}
    assert ("gated_delta_rule" in kernels) == (name == "qwen3.5")
    for binary in binaries:
        print(binary)  # shown if it fails
        check_binary(binary, name, 90)
        assert binary["kernel"] != "gated_delta_rule" or not binary["spilled_bytes"]


@pytest.mark.slow
def test_compiling_with_the_oldest_triton_that_we_support(tmp_path):
    oldest = packages_with("triton==3.6.0")
    for capability, formats in ((90, ["qwen3", "fp8", "fp8-experts"]), (80, ["gpt-oss"])):
        binaries = compile_for(capability, formats, tmp_path / "cache", oldest)
        assert {binary["triton"] for binary in binaries} == {"3.6.0"}
        check(binaries, capability, formats)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, kernel",
    [
        ("int4", "scaled_matmul"),
        ("mxfp4", "grouped_matmul"),
        ("deepseek", "head_matmul"),
        ("qwen3.5", "gated_delta_rule"),
    ],
)
def test_the_oldest_triton_compiles_the_other_layers_and_formats(tmp_path, name, kernel):
    binaries = compile_for(90, [name], tmp_path, packages_with("triton==3.6.0"))
    assert kernel in {binary["kernel"] for binary in binaries if binary["triton"] == "3.6.0"}
    for binary in binaries:
        print(binary)  # shown if it fails
        check_binary(binary, name, 90)
