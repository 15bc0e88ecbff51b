"""Times attention on the device, to choose between kernels at start-up and in the benchmark."""

import time
from array import array
from dataclasses import dataclass, replace

import numpy as np

from ringserve.backends.cuda.backend import CudaBackend
from ringserve.backends.cuda.choices import KernelChoices
from ringserve.backends.cuda.gpu import Device
from ringserve.backends.cuda.self_check import model_layout
from ringserve.backends.protocol import AttentionLayer, BackendOptions, Batch, GroupBatch, Operators
from ringserve.step import UNBOUNDED

_SINKS = 4


@dataclass(frozen=True, kw_only=True)
class AttentionLoad:
    """A step in which each sequence brings `tokens` new ones to four sinks and a full window."""

    sequences: int = 1
    tokens: int = 1
    window: int = 4096
    layers: int = 4  # with keys of their own, so that the L2 cache does not hold them all
    passes: int = 32  # over those layers, so that the host's work for a step counts little


def attention_seconds(
    options: BackendOptions, device: Device, choices: KernelChoices, load: AttentionLoad
) -> float:
    """The time of one layer of the model's first group, its launches included."""
    layout = model_layout(options)
    spec = replace(layout.groups[0], num_layers=load.layers, window=None)
    heads = options.num_heads or spec.num_kv_heads
    blocks = -(-(load.window + load.tokens) // layout.block_size)
    total = load.sequences * load.tokens
    backend = CudaBackend(replace(options, max_tokens=total), device, choices)
    backend.allocate_cache(replace(layout, groups=(spec,)), load.sequences * blocks)
    norm = backend.load_vector(np.ones(heads * spec.query_size, np.float32))
    layer = AttentionLayer(group=0, index=0, num_heads=heads, scale=spec.head_size**-0.5)

    def forward(ops: Operators) -> None:
        x = ops.exchange(lambda _, rows: rows.fill_(1), None, len(norm))
        queries, _ = ops.add_norm(x, None, norm, 1e-5)  # which gives them the model's dtype
        for index in list(range(load.layers)) * load.passes:
            ops.attention(queries, replace(layer, index=index))

    backend.compile(forward)
    group = _group(load, blocks, (options.rotary_sizes or [spec.head_size])[0])
    return step_seconds(backend, Batch(array("i", [0] * total), [group], [])) / (
        load.layers * load.passes
    )


def step_seconds(backend: CudaBackend, batch: Batch, steps: int = 4) -> float:
    """The best of three rounds, in which each step is launched while the one before it runs."""
    backend.run(batch)  # compiles and captures
    rounds = []
    for _ in range(3):
        began, running = time.perf_counter(), backend.launch(batch)
        for _ in range(steps - 1):
            earlier, running = running, backend.launch(batch)
            earlier()
        running()
        rounds.append(time.perf_counter() - began)
    return min(rounds) / steps


def _group(load: AttentionLoad, blocks: int, rotary: int) -> GroupBatch:
    count, window, total = load.tokens, load.window, load.sequences * load.tokens
    position = _SINKS + 2 * window
    chunks, segments = array("q"), array("q")
    for number in range(load.sequences):
        chunks.extend([number * count, count, position, 2 * number, 2, 0])
        table = [number * blocks, blocks]
        segments.extend([0, _SINKS, 0, 0, UNBOUNDED, _SINKS + window - 1, 0, *table, total])
        ring = [position - window + 1, position + count, 0, 0, window, position, 1]
        segments.extend([*ring, *table, number * count])
    return GroupBatch(
        slots=array("q", [0] * total),
        chunks=chunks,
        segments=segments,
        blocks=array("i", range(load.sequences * blocks)),
        rope=np.ones((total + 1, rotary), np.float32),
    )
