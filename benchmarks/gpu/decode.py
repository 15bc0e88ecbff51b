"""Decoding on full rings with random weights: the stages headline, fast-paths and shapes.

A step is timed as the engine runs it: prepared and launched while the one before it runs.
"""

import logging
import os
import random
import sys
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from benchmarks.gpu.common import SINKS, Sizes, copy_bandwidth, release, verdict
from benchmarks.gpu.models import model_folder
from benchmarks.gpu.profile import print_profile
from ringserve.backends.cuda.gpu import Device, Gpu
from ringserve.backends.cuda.startup import FAST_PATHS
from ringserve.backends.device import DISABLE_VARIABLE
from ringserve.config import EngineConfig
from ringserve.execution.runner import Runner
from ringserve.models.parameters import Parameters
from ringserve.step import Chunk, CopySlots, LogitsRequest, SamplingMetadata, Segment, Step

TARGET_MS, TARGET_IN_USE = 4.2, 0.96


class Rings:
    """Sequences that each have a block of sinks and a full ring, of `window` tokens if they fit."""

    def __init__(self, runner: Runner, num_blocks: int, count: int, window: int, most: int) -> None:
        self._runner, self._size = runner, runner.layout.block_size
        each = min(num_blocks // count, -(-window // self._size) + 1)
        self.window = min(window, (each - 1) * self._size)
        self._tables = [array("i", range(n * each, (n + 1) * each)) for n in range(count)]
        self._position = SINKS + 2 * self.window

        # One sequence is computed and the others are copies. Zeros would draw less power.
        slots = each * self._size
        for start in range(0, slots, most):
            ids = [
                i % runner.model_config.vocab_size for i in range(start, min(start + most, slots))
            ]
            segment = Segment(self._tables[0], 0, start + len(ids), start)
            runner.execute(Step(chunks=[Chunk(ids, start, [[segment]])]))
        for first in range(slots, count * slots, slots):
            runner.execute(Step([CopySlots([*range(slots)], [*range(first, first + slots)])]))

    def decode(self, steps: int, top_p: float | None = None) -> float:
        """Seconds for a step, which is one token of every sequence."""
        rows, began = range(len(self._tables)), time.perf_counter()
        for number in range(steps):
            chunks = [self._chunk(row, ~row if number else 0) for row in rows]
            requests = [LogitsRequest(row, _sampling(top_p)) for row in rows]
            self._runner.submit(Step([], chunks, requests))
            self._position += 1
            if number:
                self._runner.collect()
        tokens = self._runner.collect().tokens
        assert all(token.token_id >= 0 for token in tokens), "the logits are not finite"
        return (time.perf_counter() - began) / steps

    def _chunk(self, row: int, token_id: int) -> Chunk:
        table, position, window = self._tables[row], self._position, self.window
        sinks = Segment(table[:1], 0, SINKS, SINKS + window - 1, query_moves=False)
        ring = Segment(table[1:], position - window + 1, position + 1, position, far=window)
        return Chunk([token_id], position, [[sinks, ring]])


def _sampling(top_p: float | None) -> SamplingMetadata:
    if top_p is None:
        return SamplingMetadata()
    return SamplingMetadata(temperature=0.7, top_p=top_p, uniform=random.random())


class Report:
    """Prints a row as soon as it has been measured."""

    _runner: Runner
    rings: Rings

    def __init__(self, device: Device, sizes: Sizes) -> None:
        self._device, self._sizes = device, sizes
        self._bandwidth = copy_bandwidth(device, sizes)
        self._name, self._num_blocks = "", 0
        print(f"{'':44} batch window ms/token  tokens/s bandwidth GPU in use")

    @contextmanager
    def model(self, shape: str, label: str = "", **flags: object) -> Iterator[None]:
        sizes, began = self._sizes, time.monotonic()
        with model_folder(sizes.shapes[shape]) as folder:
            config = EngineConfig(
                **{"model": str(folder), "load_format": "dummy", "use_tqdm_on_load": False},
                **{"backend": "cuda", "dtype": sizes.dtype, "max_num_seqs": sizes.max_sequences},
                max_num_batched_tokens=sizes.max_tokens,
                gpu_memory_utilization=sizes.utilization,
                **flags,
            )
            self._runner = Runner(config)
        self._num_blocks = self._runner.pool_bytes() // self._runner.layout.block_bytes
        self._runner.allocate(self._num_blocks)
        self._name = f"{shape} {self._runner.weight_format} {label}".strip()
        print(f"# {self._runner.description}, started in {time.monotonic() - began:.0f} s")
        yield
        del self._runner, self.rings
        release(self._device)

    def row(self, batch: int, top_p: float | None = None) -> tuple[float, float]:
        """Returns the milliseconds for a token, and the share of the GPU's memory in use."""
        runner, sizes = self._runner, self._sizes
        self.rings = rings = Rings(runner, self._num_blocks, batch, sizes.window, sizes.max_tokens)
        rings.decode(2, top_p)
        seconds, memory = rings.decode(sizes.steps, top_p), self._device.memory()
        in_use = 1 - memory.free / memory.total
        weights = runner.weight_bytes - 2 * Parameters.of(runner.model_config).tables
        cached = (SINKS + rings.window) * runner.layout.block_bytes // runner.layout.block_size
        share = (weights + batch * cached) / seconds / self._bandwidth
        name = self._name + (f", top-p {top_p}" if top_p else "")
        print(
            f"{name:44}{batch:6}{rings.window:7}{seconds * 1e3:9.2f}{batch / seconds:10,.0f}"
            f"{share:10.0%}{in_use:11.1%}"
        )
        return seconds * 1e3, in_use


def headline(device: Device, sizes: Sizes) -> None:
    report = Report(device, sizes)
    with report.model("8B", quantization="fp8"):
        milliseconds, _ = report.row(1)
        print(f"  the H100 target of {TARGET_MS} ms: {verdict(milliseconds <= TARGET_MS)}")
        report.row(1, top_p=0.9)
        report.row(sizes.batch)
        _, in_use = report.row(sizes.max_sequences, top_p=0.9)
        print(f"  the target of {TARGET_IN_USE:.0%} in use: {verdict(in_use > TARGET_IN_USE)}")
        report.row(1)  # again, for the rings that the profile runs on
        print_profile(report.rings.decode, sizes.steps)


def fast_paths(device: Device, sizes: Sizes) -> None:
    """What each gains, by running without it. The stage `attention` times flash prefill."""
    report = Report(device, sizes)
    for name in ("", *(name for name in FAST_PATHS if name != "flash_prefill")):
        with (
            patch.dict(os.environ, {DISABLE_VARIABLE: f"flash_prefill {name}"}),
            report.model("8B", name and f"without {name}", quantization="fp8"),
        ):
            report.row(1)
            report.row(sizes.batch)


def shapes(device: Device, sizes: Sizes) -> None:
    report = Report(device, sizes)
    for shape, label, flags in (
        ("8B", "with an FP8 cache", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        ("8B", "eager", {"quantization": "fp8", "enforce_eager": True}),
        ("8B", "", {}),
        ("1B", "", {"quantization": "fp8"}),
        ("1B", "", {}),
    ):
        with report.model(shape, label, **flags):
            report.row(1)
            report.row(sizes.max_sequences)


if __name__ == "__main__":
    logging.basicConfig()
    {"headline": headline, "fast-paths": fast_paths, "shapes": shapes}[sys.argv[1]](Gpu(0), Sizes())
