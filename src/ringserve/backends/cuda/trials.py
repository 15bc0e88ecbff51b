"""The self-check's small computations. Each runs on any backend, and returns what to compare."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringserve.backends.protocol import (
    AttentionLayer,
    Backend,
    Batch,
    Fp8Matrix,
    GroupBatch,
    HostArray,
    Operators,
)
from ringserve.backends.torch.formats import encode_fp8
from ringserve.config import CacheLayout
from ringserve.step import UNBOUNDED, LogitsRequest, SamplingMetadata, StepResult

MOST_TOKENS = 256
MAX_LOGITS_REQUESTS = 4
_WIDTH = 256
_SLOTS = 256  # of the one ring, which is the whole pool
_ORIGIN = (1 << 40) - 100  # past 32 bits, and 100 tokens before the ring wraps
_LAYER = AttentionLayer(group=0, index=0, num_heads=6, scale=0.1, key_scale=0.5, value_scale=0.25)

Operation = Callable[[Operators, Any], Any]


class Bench:
    """Feeds rows into one operation of a backend and reads its result, both through links."""

    def __init__(self, backend: Backend, layout: CacheLayout, rotary: int) -> None:
        self.backend = backend
        self.layout = layout
        self.result = StepResult()
        self._rotary = rotary
        self._random = np.random.default_rng(0)
        self._blocks = array("i", reversed(range(_SLOTS // layout.block_size)))
        backend.allocate_cache(layout, len(self._blocks))

    def normal(self, *shape: int) -> HostArray:
        """Multiples of 1/16, which every dtype holds exactly."""
        return (np.round(self._random.normal(size=shape) * 16) / 16).astype(np.float32)

    def prepare(self, width: int, operation: Operation) -> None:
        self._source = source = torch.zeros(MOST_TOKENS, width, device=self.backend.device)
        self._sink = sink = torch.zeros(MOST_TOKENS, width, device=self.backend.device)

        def forward(ops: Operators) -> None:
            x = ops.exchange(lambda _, rows: _copy(source[: len(rows)], rows), None, width)
            if (y := operation(ops, x)) is not None:
                ops.exchange(lambda rows, _: _copy(rows.flatten(1), sink), y)

        self.backend.compile(forward)

    def step(
        self,
        tokens: int,
        past: int = 0,
        logits_requests: Sequence[LogitsRequest] = (),
        probe: bool = False,
    ) -> Tensor:
        self._source[:tokens] = torch.from_numpy(self.normal(tokens, self._source.shape[1]))
        token_ids = array("i", self._random.integers(0, 64, tokens).tolist())
        batch = Batch(token_ids, [self._group(tokens, past, probe)], list(logits_requests))
        self.result = self.backend.run(batch)
        return self._sink[: len(logits_requests) or tokens].to("cpu", copy=True)

    def pool(self) -> list[Tensor]:
        """The pool's numbers and, if they are int8, its scales."""
        layout, count = self.layout, len(self._blocks)
        data = bytearray(self.backend.read_blocks(range(count)))
        pool = torch.frombuffer(data, dtype=torch.uint8).view(count, -1)
        if layout.dtype != "int8":
            name = "float8_e4m3fn" if layout.dtype == "fp8" else layout.dtype
            return [pool.view(getattr(torch, name)).float()]
        codes = pool.shape[1] // (layout.head_size + 4) * layout.head_size
        return [pool[:, :codes].view(torch.int8).float(), pool[:, codes:].view(torch.float32)]

    def _group(self, tokens: int, past: int, probe: bool) -> GroupBatch:
        """One chunk. It meets its first four tokens as sinks once they are out of the window."""
        size, position, window = self.layout.block_size, _ORIGIN + past, 180
        places = (place % _SLOTS for place in range(position, position + tokens))
        oldest, count = max(_ORIGIN, position - window + 1), len(self._blocks)
        sinks = [_ORIGIN, _ORIGIN + 4, 0, window, UNBOUNDED, _ORIGIN + window, 0, 0, count, tokens]
        ring = [oldest, position + tokens, 0, 0, window, position, 1, 0, count, 0]
        angles = self.normal(tokens + 1, self._rotary // 2)
        return GroupBatch(
            slots=array("q", (self._blocks[i // size] * size + i % size for i in places)),
            chunks=array("q", [0, tokens, position, 0, 2, probe]),
            segments=array("q", sinks + ring),
            blocks=self._blocks,
            rope=np.concatenate([np.cos(angles), np.sin(angles)], axis=1),
        )


def _copy(source: Tensor, target: Tensor) -> None:
    target[: len(source), : source.shape[1]] = source


def gather(bench: Bench) -> list[Tensor]:
    table = bench.backend.load_linear([bench.normal(64, _WIDTH)])
    bench.prepare(_WIDTH, lambda ops, _: ops.select_rows(ops.embed(table, 2.0)))
    return [bench.step(9, logits_requests=[LogitsRequest(row) for row in (1, 4, 8)])]


def add_norm(bench: Bench) -> list[Tensor]:
    weight = bench.backend.load_vector(bench.normal(_WIDTH))

    def twice(ops: Operators, x: Any) -> Any:
        normed, total = ops.add_norm(x, None, weight, 1e-5)
        return ops.add_norm(normed, total, weight, 1e-5)[0]

    bench.prepare(_WIDTH, twice)
    return [bench.step(9)]


def plain_product(bench: Bench) -> list[Tensor]:
    weight = bench.backend.load_linear([bench.normal(80, _WIDTH)], bench.normal(80))
    bench.prepare(_WIDTH, lambda ops, x: ops.linear(x, weight))
    return [bench.step(3)]


def output_head(bench: Bench) -> list[Tensor]:
    weight = bench.backend.load_linear([bench.normal(80, _WIDTH)])
    bench.prepare(_WIDTH, lambda ops, x: ops.linear(ops.select_rows(x), weight))
    return [bench.step(3, logits_requests=[LogitsRequest(0), LogitsRequest(2)])]


def fp8_product(bench: Bench, group: int) -> list[Tensor]:
    codes = encode_fp8(torch.from_numpy(bench.normal(80, _WIDTH)), 1.0)
    scales = np.abs(bench.normal(80, _WIDTH // group), dtype=np.float32)
    matrix = Fp8Matrix(codes=codes.numpy(), scales=scales, group=group, activations="dynamic")
    weight = bench.backend.load_linear([matrix], bench.normal(80))
    norm = bench.backend.load_vector(bench.normal(_WIDTH))
    bench.prepare(_WIDTH, lambda ops, x: ops.linear(ops.add_norm(x, None, norm, 1e-5)[0], weight))
    return [bench.step(tokens) for tokens in (1, 40, 100)]  # each has a tile of its own


def gate(bench: Bench) -> list[Tensor]:
    weight = bench.backend.load_gated(bench.normal(72, _WIDTH) / 16, bench.normal(72, _WIDTH) / 16)
    bench.prepare(_WIDTH, lambda ops, x: ops.gated_linear(x, weight, "silu"))
    silu = bench.step(3)
    bench.prepare(_WIDTH, lambda ops, x: ops.gated_linear(x, weight, "gelu_tanh"))
    return [silu, bench.step(3)]


def _prepare_layer(bench: Bench, layer: AttentionLayer = _LAYER, attend: bool = False) -> None:
    def operation(ops: Operators, qkv: Any) -> Any:
        queries = ops.rope_store(qkv, layer)
        return ops.attention(queries, layer) if attend else queries

    heads = layer.num_heads + 2 * bench.layout.num_kv_heads
    bench.prepare(heads * bench.layout.head_size, operation)


def store(bench: Bench) -> list[Tensor]:
    _prepare_layer(bench)
    bench.step(20, past=90)
    return bench.pool()


def norm_queries(bench: Bench) -> list[Tensor]:
    weight = bench.backend.load_vector(bench.normal(bench.layout.head_size))
    _prepare_layer(bench, replace(_LAYER, query_norm=weight, norm_eps=1e-5))
    return [bench.step(3)]


def copy_slots(bench: Bench) -> list[Tensor]:
    store(bench)
    bench.backend.copy_slots(range(_SLOTS), range(_SLOTS)[::-1])  # later pairs read earlier ones
    return bench.pool()


def zero_blocks(bench: Bench) -> list[Tensor]:
    store(bench)
    bench.backend.zero_blocks([0])
    return bench.pool()


def prefill(bench: Bench) -> list[Tensor]:
    _prepare_layer(bench, attend=True)
    return [bench.step(130), bench.step(60, past=130)]


def decode(bench: Bench, context: int, probe: bool = False) -> list[Tensor]:
    _prepare_layer(bench)
    bench.step(context)
    _prepare_layer(bench, attend=True)
    return [bench.step(1, context, probe=probe), bench.step(7, context + 1, probe=probe)]


def probe(bench: Bench) -> list[Tensor]:
    decode(bench, 200, probe=True)
    return [torch.tensor(bench.result.attention)]


def sample(bench: Bench) -> list[Tensor]:
    vocab_size = 5000
    bench.prepare(vocab_size, lambda ops, x: ops.sample(ops.select_rows(x), None))
    ids = array("i", range(0, vocab_size, 3))
    adjusted = SamplingMetadata(
        allowed=array("I", [0x0F0F0F0F] * (vocab_size // 32 + 1)),
        bias_ids=ids,
        bias_values=array("f", bench.normal(len(ids)).tolist()),
        seen_ids=ids,
        seen_counts=array("i", [2] * len(ids)),
        repetition_penalty=2.0,
        frequency_penalty=0.25,
    )
    random = SamplingMetadata(temperature=0.5, top_k=50, top_p=0.8, min_p=0.01, uniform=0.9)
    draws = [SamplingMetadata(), adjusted, random, None]
    bench.step(
        4,
        logits_requests=[
            LogitsRequest(row, sampling, 17, logprobs=2) for row, sampling in enumerate(draws)
        ],
    )
    tokens = bench.result.tokens
    ranks = [[token.token_id, token.rank, *(i for i, _ in token.top)] for token in tokens]
    return [torch.tensor(ranks), torch.tensor([token.logprob for token in tokens])]


def replay(bench: Bench) -> list[Tensor]:
    """The first step is captured, and the others replay it on new inputs."""
    width = (_LAYER.num_heads + 2 * bench.layout.num_kv_heads) * bench.layout.head_size
    weight = bench.backend.load_linear([np.eye(width, dtype=np.float32)])
    bench.prepare(
        width, lambda ops, x: ops.attention(ops.rope_store(ops.linear(x, weight), _LAYER), _LAYER)
    )
    return [bench.step(2, past) for past in (0, 2, 4)]
