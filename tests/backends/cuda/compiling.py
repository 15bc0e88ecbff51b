"""Compiles every launch of one rank of Llama-70B for a GPU that is not there.

    python -m tests.backends.cuda.compiling CAPABILITY FORMAT...

It prints a line of JSON for each binary. It needs a process of its own, since Triton either
interprets or compiles. The launches are the backend's own, recorded over tensors without memory.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from benchmarks.gpu.models import model_of
from ringserve.backends.cuda.backend import CudaBackend
from ringserve.backends.cuda.choices import KernelChoices
from ringserve.backends.cuda.flash import Band, FlashPrefill
from ringserve.backends.cuda.gpu import DeviceProperties, Gpu
from ringserve.backends.cuda.interpreter import Interpreter
from ringserve.backends.cuda.kernels.launch import Launch
from ringserve.backends.protocol import BackendOptions, QuantizedMatrix
from ringserve.models.loader import load_decoder
from ringserve.models.sharding import cache_layout, plan_shards

SHAPES = files("ringserve.planner") / "shapes"
LLAMA_70B = {
    **{"model_type": "llama", "vocab_size": 128256, "hidden_size": 8192},
    **{"intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8},
    **{"num_hidden_layers": 1, "max_position_embeddings": 8192, "tie_word_embeddings": False},
}
GPUS = {
    80: DeviceProperties(name="A100", capability=80, multiprocessors=108, shared_memory=163 << 10),
    89: DeviceProperties(name="L40S", capability=89, multiprocessors=142, shared_memory=99 << 10),
    90: DeviceProperties(name="H100", capability=90, multiprocessors=132, shared_memory=227 << 10),
}
GEMMA = {"model_type": "gemma2", "head_dim": 256, "query_pre_attn_scalar": 256}
GEMMA |= {"sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
EXPERTS = {"model_type": "glm4_moe", "n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 4}
EXPERTS |= {"topk_group": 2, "moe_intermediate_size": 2048, "first_k_dense_replace": 0}
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 8, "head_dim": 64, "sliding_window": 128}
HYBRID = {"num_hidden_layers": 2}
SARVAM_105B = json.loads((SHAPES / "sarvam-105b" / "config.json").read_text())
FORMATS = {
    "bf16": {},
    "fp8": {"weights": {"activations": "dynamic"}, "cache": "fp8"},
    "fp8-block": {"weights": {"activations": "dynamic", "group": 128}},
    "fp8-weights": {"weights": {}},
    "int8": {"quantization": "int8", "cache": "int8"},
    "float32": {"dtype": "float32"},
    "qwen3": {"model": {"model_type": "qwen3", "head_dim": 128}},
    "gemma": {"model": GEMMA | {"hidden_activation": "gelu_pytorch_tanh"}},
    "experts": {"model": EXPERTS},
    "fp8-experts": {"model": EXPERTS, "weights": {"activations": "dynamic", "group": 128}},
    "gpt-oss": {"model": GPT_OSS},
    "mxfp4": {"model": GPT_OSS, "weights": {"format": "fp4", "group": 32}},
    "nvfp4": {"weights": {"format": "fp4", "group": 16}},
    "int4": {"weights": {"format": "int4", "group": 32}},
    "gptq": {"dtype": "float16", "weights": {"format": "int4", "group": 128}},
    "wide-heads": {"model": {"head_dim": 512}},
    "sarvam-105b": {"model": SARVAM_105B, "weights": {"activations": "dynamic"}, "cache": "fp8"},
    "deepseek": {
        "model": {"model_type": "deepseek_v3"},
        "weights": {"activations": "dynamic", "group": 128},
    },
    "qwen3.5": {"model": HYBRID | {"model_type": "qwen3_5_text", "full_attention_interval": 2}},
    "lfm2": {"model": HYBRID | {"model_type": "lfm2", "full_attn_idxs": [1]}},
    "one-rank": {"ranks": 1, "weights": {"activations": "static"}},
}


class Compiler(Interpreter):
    """A device that compiles what it is given, and runs nothing."""

    torch_device = torch.device("meta")

    def __init__(self, gpu):
        super().__init__(gpu, total_memory=80 << 30)
        self.binaries = {}
        target = GPUTarget("cuda", gpu.capability, 32)
        driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0)
        driver.get_current_stream = lambda _: 0
        triton.runtime.driver.set_active(driver)
        launched, run = [], Launch.__call__
        CompiledKernel._init_handles = lambda _: None
        CompiledKernel.run = lambda *arguments: launched.append(arguments)

        def twice(call):
            run(call)
            run(call)  # this one goes straight to the binary
            (binary, *first), (same, *second) = launched
            assert same is binary and first[:4] == second[:4], "another grid or stream"
            assert all(a is b for a, b in zip(first[7:], second[7:], strict=True))
            launched.clear()
            self.binaries.setdefault(binary.hash, (binary, call))

        Launch.__call__ = twice

    flash_attention = Gpu.flash_attention  # on tensors without memory, torch checks the call

    def enqueue(self, calls):
        for call in calls:
            function = getattr(call, "func", None)
            if function is torch._scaled_mm:
                function(*call.args, out_dtype=call.keywords["out_dtype"])  # it checks the shapes
            elif isinstance(call, Launch | FlashPrefill) or _is_update(function):
                call()


def _is_update(function):
    return isinstance(getattr(function, "__self__", None), dict)


class NoWeights:
    def __init__(self, fields):
        self._fields = fields

    def read(self, name, *shape, rows=slice(None), columns=slice(None)):
        return np.broadcast_to(np.float16(0), shape)[(rows, columns)[: len(shape)]]

    def matrix(self, module, *shape, **cuts):
        matrix = self.read(module, *shape, **cuts)
        if self._fields is None or "lm_head" in module:
            return matrix
        (outputs, inputs), fields = matrix.shape, {"group": matrix.shape[1]} | self._fields
        scales = np.ones((outputs, inputs // fields["group"]), np.float32)
        codes = np.broadcast_to(np.uint8(0), matrix.shape)
        if fields.get("format") == "int4":
            fields["zero_points"] = scales.astype(np.uint8)
            if fields["group"] == 128:  # as GPTQ with act-order
                fields["input_order"] = np.arange(inputs, dtype=np.int32)
        return QuantizedMatrix(codes=codes, scales=scales, **fields)

    def cache_scales(self, attention):
        return 1.0, 1.0


def start(
    device, *, model=(), dtype="bfloat16", cache=None, quantization=None, weights=None, ranks=8
):
    """Do all that start-up does, and return the backend."""
    config = model_of(LLAMA_70B | dict(model))
    shard = plan_shards(config, ranks)[0]
    layout = shard.layout(config, cache_layout(config, 16, cache or dtype))
    options = BackendOptions(
        dtype=dtype, quantization=quantization, threads=1, max_tokens=2048, max_logits_requests=256
    )
    hopper = device.gpu.capability >= 90
    choices = KernelChoices(
        scaled_mm=hopper and dtype == "bfloat16", dependent_launch=hopper, flash_prefill=True
    )
    backend = CudaBackend(replace(options, enforce_eager=True), device, choices)
    decoder = load_decoder(config, NoWeights(weights), backend, shard, progress=False)
    if ranks > 1:
        decoder = replace(decoder, peers=replace(decoder.peers, gather_logits=lambda *_: None))
    backend.allocate_cache(layout, backend.measure_pool(layout, decoder.forward) // (80 << 13))
    backend.compile(decoder.forward)
    return backend


def compile_every_shape(device, backend):
    rotary = tuple(spec.head_size for spec in backend.cache.layout.groups)
    for tokens in (1, 3, 17, 33, 70, 200, 300, 1000):
        for logits_requests in {0, min(tokens, 20), min(tokens, 256)}:
            shape = backend.steps.shapes.fit([tokens], logits_requests, rotary, probes=tokens < 99)
            calls = backend.steps.record(shape).calls
            for call in calls:
                if isinstance(call, FlashPrefill):
                    call.bands[call.group] = [Band(17, 3, 16, tokens - 16, 1, 2 * tokens)]
            device.enqueue(calls)
    backend.copy_slots(range(16), range(16, 32))
    backend.zero_blocks(range(32))


def pipeline(ir):
    """The buffers of each prefetched tile, and the copies that the loop leaves in flight."""
    tiles = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x(\d+)x(\d+)x", ir)
    inner_loop = ir[ir.rfind("scf.for") :].partition("async_copy")[0]
    waits = re.findall(r"async_wait.*num = (\d+)", inner_loop)
    return {
        "buffers": [int(count) for count, *sides in tiles if min(map(int, sides)) >= 16],
        "loop_waits": [int(count) for count in waits],
    }


def describe(binary, call):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = binary.asm["ptx"]
    return {
        "kernel": binary.name,
        "triton": triton.__version__,
        "constants": {k: v for k, v in call.arguments.items() if k.isupper() and type(v) is int},
        "matmuls": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)[\w.]*", ptx))),
        **pipeline(binary.asm["ttgir"]),
        "first_access": re.search(r"griddepcontrol.wait|(ld|st|atom|shared\S*)\.global", ptx)[0],
        "dependent": "PDL" in call.arguments and binary.metadata.launch_pdl,
        "converts_to_fp8": "cvt.rn.satfinite.e4m3x2.f32" in ptx,
        "shared_memory": binary.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
    }


def main(capability, *formats):
    device = Compiler(GPUS[int(capability)])
    for name in formats:
        device.binaries = {}
        backend = start(device, **FORMATS[name])
        at_start = set(device.binaries)
        compile_every_shape(device, backend)
        for key, (binary, call) in device.binaries.items():
            facts = {"format": name, "at_start": key in at_start} | describe(binary, call)
            print(json.dumps(facts | {"weight_bytes": backend.weight_bytes}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
