"""Finds the fastest tiles, stages and matmul library for the 8B shape, for the tuning table.

The backend names its candidates where it chooses between them (`Tuning.choose`). One parameter is
varied at a time, and the table is written after each case, so a sweep that is cut short is of use.
"""

import json
import math
import os
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu.attention import layer_seconds
from benchmarks.gpu.common import Sizes, release
from ringserve.backends.cuda.backend import CudaBackend
from ringserve.backends.cuda.choices import TUNING_FILE, KernelChoices, Parameters, Tuning
from ringserve.backends.cuda.gpu import Device, Gpu
from ringserve.backends.cuda.self_check import run_check
from ringserve.backends.cuda.startup import FAST_PATHS, wanted_fast_paths
from ringserve.backends.cuda.timing import step_seconds
from ringserve.backends.protocol import Operators
from ringserve.execution.inputs import prepare_inputs
from ringserve.execution.rope_table import RopeTable
from ringserve.models.quantization import DYNAMIC_FP8
from ringserve.models.rope import Rope
from ringserve.models.weights import DummyWeights
from ringserve.step import Chunk, Segment, Step

MIN_GAIN = 1.02  # a candidate that gains less may only have been lucky


@dataclass(frozen=True)
class Workload:
    cases: tuple[str, ...]  # how the names of those that it tunes begin
    switches: dict[str, bool]
    seconds: Callable[[KernelChoices], float]
    is_right: Callable[[KernelChoices], bool]


def tune(workload: Workload, winners: dict[str, Parameters]) -> Iterator[str]:
    """Add the cases that `winners` lacks, and describe each."""

    def choices(**changed: Parameters) -> KernelChoices:
        return KernelChoices(tuning=Tuning(winners | changed), **workload.switches)

    first = choices()
    best = workload.seconds(first)
    for case, candidates in first.tuning.candidates.items():
        if case in winners or not case.startswith(workload.cases):
            continue
        winners[case], before = {name: values[0] for name, values in candidates.items()}, best
        for name, values in candidates.items():
            for value in dict.fromkeys(values).keys() - {values[0]}:
                changed = winners[case] | {name: value}
                try:
                    seconds = workload.seconds(tried := choices(**{case: changed}))
                    if seconds * MIN_GAIN < best and workload.is_right(tried):
                        winners[case], best = changed, seconds
                except Exception as error:  # such as a tile that is too large for shared memory
                    print(f"  {case}: {changed} raised {type(error).__name__}")
        yield f"{case}: {winners[case]}, {before * 1e6:.1f} -> {best * 1e6:.1f} us"


def attention_workloads(device: Device, sizes: Sizes, cache: str) -> Iterator[Workload]:
    options = sizes.options(cache)
    timed = partial(layer_seconds, device, sizes, options)

    def decode(choices: KernelChoices) -> float:
        return math.sqrt(timed(choices, sequences=1) * timed(choices, sequences=sizes.batch))

    def passes(name: str, choices: KernelChoices) -> bool:
        return run_check(FAST_PATHS[name].check, options, device, choices) is None

    decodes, prefills = partial(passes, "cuda_decode"), partial(passes, "flash_prefill")
    if decodes(KernelChoices(cuda_decode=True)):
        yield Workload(("CUDA decode", "decode splits"), {"cuda_decode": True}, decode, decodes)
    yield Workload(("Triton decode", "decode splits"), {}, decode, decodes)
    yield Workload(("Triton prefill",), {}, partial(timed, tokens=sizes.max_tokens // 4), prefills)


def matmul_workloads(device: Device, sizes: Sizes, outputs: int, inputs: int) -> Iterator[Workload]:
    options = sizes.options()
    loader = CudaBackend(options, device, KernelChoices())
    matrix = DummyWeights(lambda module: DYNAMIC_FP8).matrix("matrix", outputs, inputs)
    weights = [loader.load_linear([matrix]) for _ in range(sizes.layers)]
    x = torch.randn(sizes.max_tokens, inputs).to(device.torch_device)
    y = device.zeros((sizes.max_tokens, outputs), torch.float32)

    def forward(ops: Operators) -> None:
        rows = ops.exchange(lambda _, rows: rows.copy_(x[: len(rows)]), None, inputs)
        for weight in weights * sizes.passes:
            result = ops.linear(rows, weight)
        ops.exchange(lambda rows, _: y[: len(rows)].copy_(rows), result)

    def seconds(tokens: int, choices: KernelChoices) -> float:
        backend = CudaBackend(options, device, choices)
        backend.allocate_cache(options.layout, 1)
        backend.compile(forward)
        step = Step(chunks=[Chunk([0], 0, [[Segment(array("i", [0]), 0, 1, 0)]])] * tokens)
        batch = prepare_inputs(step, [RopeTable(Rope((1.0,), 1))], options.layout.block_size)
        total = step_seconds(backend, batch)
        del backend
        release(device)
        return total / (sizes.layers * sizes.passes)

    def is_right(tokens: int, _: KernelChoices) -> bool:
        """Compare what the latest timing left in y with the defaults' result."""
        found = y[:tokens].clone()
        seconds(tokens, KernelChoices())
        return bool((found - y[:tokens]).norm() <= 0.01 * found.norm())

    for tokens in dict.fromkeys(min(count, sizes.max_tokens) for count in (1, 32, 64, 256)):
        both = partial(seconds, tokens), partial(is_right, tokens)
        yield Workload(("matmul",), {}, *both)
        if device.gpu.capability >= 90:
            yield Workload(("library",), {"scaled_mm": True}, *both)


def workloads(device: Device, sizes: Sizes) -> Iterator[Workload]:
    model, spec = sizes.shapes["8B"], sizes.options().layout.groups[0]
    hidden, inner = model["hidden_size"], model["intermediate_size"]
    qkv = hidden + 2 * spec.num_kv_heads * spec.head_size
    for shape in ((2 * inner, hidden), (hidden, inner), (qkv, hidden), (hidden, hidden)):
        yield from matmul_workloads(device, sizes, *shape)
    for cache in (sizes.dtype, "fp8"):
        yield from attention_workloads(device, sizes, cache)


def main(device: Device, sizes: Sizes, files: list[Path]) -> None:
    """Cases that the table has for this GPU are kept, so a second run goes on where one stopped."""
    table = json.loads(files[0].read_text())
    winners = table.setdefault(device.gpu.name, {})
    dependent = "dependent_launch" in wanted_fast_paths(sizes.options(), device)
    for workload in workloads(device, sizes):
        switches = workload.switches | {"dependent_launch": dependent}
        for line in tune(replace(workload, switches=switches), winners):
            print(line)
            for file in files:
                file.write_text(json.dumps(table, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    results = Path(os.environ.get("RINGSERVE_GPU_RESULTS", TUNING_FILE.parent))
    main(Gpu(0), Sizes(), [TUNING_FILE, results / TUNING_FILE.name])
