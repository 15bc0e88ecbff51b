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

MAX_TOKENS = 256
MAX_LOGITS_REQUESTS = 4
_WIDTH = 256
_SLOTS = 256  # of the one ring, which is the whole pool
_ORIGIN = (1 << 40) - 100  # past 32 bits, and 100 tokens before the ring wraps
_LAYER = AttentionLayer(group=0, index=0, num_heads=6, scale=0.1, key_scale=0.5, value_scale=0.25)

Operation = Callable[[Operators, Any], Any]


class Harness:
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
        self._source = source = torch.zeros(MAX_TOKENS, width, device=self.backend.device)
        self._sink = sink = torch.zeros(MAX_TOKENS, width, device=self.backend.device)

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


def gather(harness: Harness) -> list[Tensor]:
    table = harness.backend.load_linear([harness.normal(64, _WIDTH)])
    harness.prepare(_WIDTH, lambda ops, _: ops.select_rows(ops.embed(table, 2.0)))
    return [harness.step(9, logits_requests=[LogitsRequest(row) for row in (1, 4, 8)])]


def add_norm(harness: Harness) -> list[Tensor]:
    weight = harness.backend.load_vector(harness.normal(_WIDTH))

    def twice(ops: Operators, x: Any) -> Any:
        normed, total = ops.add_norm(x, None, weight, 1e-5)
        return ops.add_norm(normed, total, weight, 1e-5)[0]

    harness.prepare(_WIDTH, twice)
    return [harness.step(9)]


def plain_matmul(harness: Harness) -> list[Tensor]:
    weight = harness.backend.load_linear([harness.normal(80, _WIDTH)], harness.normal(80))
    harness.prepare(_WIDTH, lambda ops, x: ops.linear(x, weight))
    return [harness.step(3)]


def output_head(harness: Harness) -> list[Tensor]:
    weight = harness.backend.load_linear([harness.normal(80, _WIDTH)])
    harness.prepare(_WIDTH, lambda ops, x: ops.linear(ops.select_rows(x), weight))
    return [harness.step(3, logits_requests=[LogitsRequest(0), LogitsRequest(2)])]


def fp8_matmul(harness: Harness, group: int) -> list[Tensor]:
    codes = encode_fp8(torch.from_numpy(harness.normal(80, _WIDTH)), 1.0)
    scales = np.abs(harness.normal(80, _WIDTH // group), dtype=np.float32)
    matrix = Fp8Matrix(codes=codes.numpy(), scales=scales, group=group, activations="dynamic")
    weight = harness.backend.load_linear([matrix], harness.normal(80))
    norm = harness.backend.load_vector(harness.normal(_WIDTH))
    harness.prepare(_WIDTH, lambda ops, x: ops.linear(ops.add_norm(x, None, norm, 1e-5)[0], weight))
    return [harness.step(tokens) for tokens in (1, 40, 100)]  # each has a tile of its own


def gate(harness: Harness) -> list[Tensor]:
    weight = harness.backend.load_gated(
        harness.normal(72, _WIDTH) / 16, harness.normal(72, _WIDTH) / 16
    )
    harness.prepare(_WIDTH, lambda ops, x: ops.gated_linear(x, weight, "silu"))
    silu = harness.step(3)
    harness.prepare(_WIDTH, lambda ops, x: ops.gated_linear(x, weight, "gelu_tanh"))
    return [silu, harness.step(3)]


def _prepare_layer(harness: Harness, layer: AttentionLayer = _LAYER, attend: bool = False) -> None:
    def operation(ops: Operators, qkv: Any) -> Any:
        queries = ops.rope_store(qkv, layer)
        return ops.attention(queries, layer) if attend else queries

    heads = layer.num_heads + 2 * harness.layout.num_kv_heads
    harness.prepare(heads * harness.layout.head_size, operation)


def store(harness: Harness) -> list[Tensor]:
    _prepare_layer(harness)
    harness.step(20, past=90)
    return harness.pool()


def norm_queries(harness: Harness) -> list[Tensor]:
    weight = harness.backend.load_vector(harness.normal(harness.layout.head_size))
    _prepare_layer(harness, replace(_LAYER, query_norm=weight, norm_eps=1e-5))
    return [harness.step(3)]


def copy_slots(harness: Harness) -> list[Tensor]:
    store(harness)
    harness.backend.copy_slots(range(_SLOTS), range(_SLOTS)[::-1])  # later pairs read earlier ones
    return harness.pool()


def zero_blocks(harness: Harness) -> list[Tensor]:
    store(harness)
    harness.backend.zero_blocks([0])
    return harness.pool()


def prefill(harness: Harness) -> list[Tensor]:
    _prepare_layer(harness, attend=True)
    return [harness.step(130), harness.step(60, past=130)]


def decode(harness: Harness, context: int, probe: bool = False) -> list[Tensor]:
    _prepare_layer(harness)
    harness.step(context)
    _prepare_layer(harness, attend=True)
    return [harness.step(1, context, probe=probe), harness.step(7, context + 1, probe=probe)]


def probe(harness: Harness) -> list[Tensor]:
    decode(harness, 200, probe=True)
    return [torch.tensor(harness.result.attention)]


def sample(harness: Harness) -> list[Tensor]:
    vocab_size = 5000
    harness.prepare(vocab_size, lambda ops, x: ops.sample(ops.select_rows(x), None))
    ids = array("i", range(0, vocab_size, 3))
    adjusted = SamplingMetadata(
        allowed=array("I", [0x0F0F0F0F] * (vocab_size // 32 + 1)),
        bias_ids=ids,
        bias_values=array("f", harness.normal(len(ids)).tolist()),
        seen_ids=ids,
        seen_counts=array("i", [2] * len(ids)),
        repetition_penalty=2.0,
        frequency_penalty=0.25,
    )
    random = SamplingMetadata(temperature=0.5, top_k=50, top_p=0.8, min_p=0.01, uniform=0.9)
    samplings = [SamplingMetadata(), adjusted, random, None]
    harness.step(
        4,
        logits_requests=[
            LogitsRequest(row, sampling, 17, logprobs=2) for row, sampling in enumerate(samplings)
        ],
    )
    tokens = harness.result.tokens
    ranks = [[token.token_id, token.rank, *(i for i, _ in token.top)] for token in tokens]
    return [torch.tensor(ranks), torch.tensor([token.logprob for token in tokens])]


def replay(harness: Harness) -> list[Tensor]:
    """The first step is captured, and the others replay it on new inputs."""
    width = (_LAYER.num_heads + 2 * harness.layout.num_kv_heads) * harness.layout.head_size
    weight = harness.backend.load_linear([np.eye(width, dtype=np.float32)])
    harness.prepare(
        width, lambda ops, x: ops.attention(ops.rope_store(ops.linear(x, weight), _LAYER), _LAYER)
    )
    return [harness.step(2, past) for past in (0, 2, 4)]
