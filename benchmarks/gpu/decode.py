"""Decoding with full rings on a GPU, with random weights: the second half of `make test-gpu`.

    PYTHONPATH=src python3 -m benchmarks.gpu [--shapes 8B] [--formats fp8] [--profile]

A step is timed as the engine runs it: scheduled, lowered and launched while the one before runs.
"""

import argparse
import gc
import json
import tempfile
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import gpu_peers
from ringserve.backends.cuda.backend import CudaBackend
from ringserve.backends.cuda.gpu import Device, Gpu
from ringserve.backends.cuda.startup import checked_backend
from ringserve.backends.protocol import BackendOptions
from ringserve.execution.inputs import prepare_inputs
from ringserve.execution.rope_table import RopeTable
from ringserve.models.config import ModelConfig, read_model_config
from ringserve.models.loader import load_decoder
from ringserve.models.sharding import cache_layout
from ringserve.models.weights import DummyWeights
from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.ring import Ring, RingShape
from ringserve.step import LogitsRequest, SamplingMetadata, Step, StepResult

LLAMA = {
    **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128256},
    **{"num_key_value_heads": 8, "num_attention_heads": 32, "max_position_embeddings": 8192},
    "tie_word_embeddings": False,
}
SHAPES = {
    "1B": LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8B": LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
SHAPES["1B"]["tie_word_embeddings"] = True
FULL_RING = RingShape(window=4096, sinks=4)
TARGET_MS, TARGET_IN_USE = 4.2, 0.96


@dataclass(frozen=True)
class Load:
    ring: RingShape = FULL_RING
    most_sequences: int = 512
    most_tokens: int = 2048
    utilization: float = 0.97
    steps: int = 48
    profile: bool = False


@dataclass(frozen=True)
class Figure:
    graphs: bool
    batch: int
    seconds: float  # of one step, which is one token of every sequence
    bytes_read: int  # by one step, at the least
    in_use: float  # the share of the GPU's memory


def model_of(settings: dict) -> ModelConfig:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        return read_model_config(Path(folder))


class Rings:
    """As many rings as the pool holds, all full."""

    def __init__(self, backend: CudaBackend, model: ModelConfig, load: Load) -> None:
        self._backend, self._layout = backend, backend.cache.layout
        self._tables = [RopeTable(group.rope) for group in model.groups]
        pool = BlockPool(backend.cache.num_blocks, None)
        count = min(load.most_sequences, pool.num_blocks // load.ring.num_blocks(self._layout))
        self.rings = [Ring(pool, self._layout, load.ring) for _ in range(count)]
        for ring in self.rings:
            ring.reserve()
        self._position = load.ring.sinks + load.ring.window

        # One ring is computed, and the others are copies: zeros would spare the GPU some power.
        first = self.rings[0]
        for start in range(0, self._position, load.ring.slack):
            ids = range(start, min(start + load.ring.slack, self._position))
            chunks = first.chunks(array("i", (i % model.vocab_size for i in ids)), start)
            self._launch(Step(chunks=chunks))()
            first.commit(chunks, iter(()))
            for edit in pool.take_edits():
                backend.copy_slots(edit.sources, edit.targets)
        for ring in self.rings[1:]:
            backend.copy_slots(self._slots(first), self._slots(ring))

    def decode(self, batch: int, steps: int) -> float:
        """Seconds per step."""
        began, running = time.perf_counter(), None
        for _ in range(steps):
            step = Step(
                logits_requests=[LogitsRequest(row, SamplingMetadata()) for row in range(batch)]
            )
            for row, ring in enumerate(self.rings[:batch]):
                step.chunks += ring.chunks(array("i", [~row if running else 0]), self._position)
            self._position += 1
            earlier, running = running, self._launch(step)
            if earlier:
                earlier()
        assert all(token.token_id >= 0 for token in running().tokens), "logits are not finite"
        return (time.perf_counter() - began) / steps

    def _launch(self, step: Step) -> Callable[[], StepResult]:
        return self._backend.launch(prepare_inputs(step, self._tables, self._layout.block_size))

    def _slots(self, ring: Ring) -> list[int]:
        size, (group,) = self._layout.block_size, ring.groups
        return [block * size + i for block in group.ring + group.kept for i in range(size)]


def measure(device: Device, settings: dict, fp8: bool, load: Load) -> list[Figure]:
    model, figures, decoder = model_of(settings), [], None
    layout = cache_layout(model, 16, "bfloat16")
    options = BackendOptions(
        **{"dtype": "bfloat16", "quantization": None, "threads": None, "layout": layout},
        **dict.fromkeys(("max_logits_requests", "max_sequences"), load.most_sequences),
        max_tokens=load.most_tokens,
        gpu_memory_utilization=load.utilization,
    )
    cached = (load.ring.sinks + load.ring.window) * layout.block_bytes // layout.block_size
    for graphs in (True, False):
        backend = checked_backend(replace(options, enforce_eager=not graphs), device)
        if not isinstance(backend, CudaBackend) or ("graphs" in backend.description) != graphs:
            raise SystemExit("The self-check has failed, so there is nothing to measure.")
        if decoder is None:  # both backends run the same weights
            decoder = load_decoder(model, DummyWeights(to_fp8=fp8), backend, progress=False)
            unread = 0 if model.tied_embeddings else decoder.embedding.nbytes
            weights = backend.weight_bytes - unread
        pool_bytes = backend.measure_pool(layout, decoder.forward)
        backend.allocate_cache(layout, pool_bytes // layout.block_bytes)
        backend.compile(decoder.forward)
        rings = Rings(backend, model, load)
        for batch in sorted({1, len(rings.rings)}):
            rings.decode(batch, 1)
            seconds, memory = rings.decode(batch, load.steps), device.memory()
            in_use = 1 - memory.free / memory.total
            figures.append(Figure(graphs, batch, seconds, weights + batch * cached, in_use))
        if load.profile and graphs:
            with torch.profiler.profile() as profile:
                rings.decode(1, load.steps)
            print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=15))
        del backend, rings
        release(device)
    return figures


def release(device: Device) -> None:
    gc.collect()
    device.memory()


def bandwidth(device: Device, size: int = 1 << 30) -> float:
    """Bytes read and written in a second by a plain copy."""
    source, target = (device.zeros((size,), torch.uint8) for _ in range(2))
    times = []
    for _ in range(3):
        began = time.perf_counter()
        device.enqueue([partial(target.copy_, source)] * 10)
        device.record_event()()
        times.append(time.perf_counter() - began)
    return 20 * size / min(times)


def report(device: Device, shapes: dict, formats: list[str], load: Load, floor: float) -> None:
    print(f"{device.gpu.name}: a copy moves {floor / 1e9:,.0f} GB/s")
    print(f"{'':24}{'batch':>6}{'ms/token':>10}{'tokens/s':>10}{'bandwidth':>11}{'GPU in use':>13}")
    for shape, settings in shapes.items():
        for weights in formats:
            figures = measure(device, settings, weights == "fp8", load)
            release(device)
            for each in figures:
                name = f"{shape} {weights} {'graphs' if each.graphs else 'eager'}"
                share = each.bytes_read / each.seconds / floor
                print(f"{_row(name, each.batch, each.seconds)}{share:11.0%}{each.in_use:13.1%}")
            if (shape, weights) == ("8B", "fp8"):
                ms, in_use = figures[0].seconds * 1e3, figures[1].in_use
                print(f"  H100 target of {TARGET_MS} ms: {_verdict(ms <= TARGET_MS)}")
                print(f"  target of {TARGET_IN_USE:.0%} in use: {_verdict(in_use > TARGET_IN_USE)}")
            context = load.ring.sinks + load.ring.window
            for peer, seconds in gpu_peers.measure(device, settings, weights, context, load.steps):
                name = f"{shape} {weights} {peer}"
                print(f"{name:24}{seconds}" if isinstance(seconds, str) else _row(name, 1, seconds))
            release(device)


def _row(name: str, batch: int, seconds: float) -> str:
    return f"{name:24}{batch:6}{seconds * 1e3:10.2f}{batch / seconds:10,.0f}"


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--formats", nargs="+", choices=("bf16", "fp8"), default=["bf16", "fp8"])
    parser.add_argument("--profile", action="store_true", help="list the kernels' times at batch 1")
    args = parser.parse_args()
    device = Gpu(0)
    shapes = {name: SHAPES[name] for name in args.shapes}
    report(device, shapes, args.formats, Load(profile=args.profile), bandwidth(device))


if __name__ == "__main__":
    main()
