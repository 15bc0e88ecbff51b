"""The self-check's small computations. Each runs on any backend, and returns what to compare."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringserve.backends.cuda.backend import CudaBackend
from ringserve.backends.protocol import (
    AttentionLayer,
    Backend,
    Batch,
    GroupBatch,
    HostArray,
    HostExpert,
    Operators,
    QuantizedMatrix,
    RecurrentLayer,
    Router,
    StateBatch,
)
from ringserve.backends.torch.formats import encode_fp8
from ringserve.config import CacheLayout
from ringserve.step import UNBOUNDED, LogitsRequest, SamplingMetadata, StepResult

MAX_TOKENS = 256
MAX_LOGITS_REQUESTS = 4
_WIDTH = 256
_SLOTS = 256  # of the one ring, which is the whole pool but for a recurrent state
_ORIGIN = (1 << 40) - 100  # past 32 bits, and 100 tokens before the ring wraps
_LAYER = AttentionLayer(group=0, index=0, num_heads=6, scale=0.1, key_scale=0.5, value_scale=0.25)

Operation = Callable[[Operators, Any], Any]


class Harness:
    """Feeds rows into one operation of a backend and reads its result, both through links."""

    def __init__(self, backend: Backend, layout: CacheLayout, rotary: int) -> None:
        self.backend = backend
        self.layout = layout
        self.result = StepResult()
        self.spec = spec = layout.groups[0]
        # In latent attention, one row feeds both the queries and what is stored.
        stored = 0 if spec.latent_size else 2 * spec.num_kv_heads
        self.qkv_width = (_LAYER.num_heads + stored) * spec.query_size
        self.output_width = _LAYER.num_heads * spec.value_size
        self._to_latent = None
        if spec.latent_size:
            self._to_latent = backend.load_linear([np.eye(spec.query_size, self.qkv_width, 1, "f")])
        self._rotary = rotary
        self._random = np.random.default_rng(0)
        self._blocks = array("i", reversed(range(_SLOTS // layout.block_size)))
        backend.allocate_cache(layout, len(self._blocks) + layout.state_blocks)

    def normal(self, *shape: int) -> HostArray:
        """Multiples of 1/16, which every dtype holds exactly."""
        return (np.round(self._random.normal(size=shape) * 16) / 16).astype(np.float32)

    def store(self, ops: Operators, qkv: Any, layer: AttentionLayer = _LAYER) -> Any:
        """Cache the step's tokens, and return their queries."""
        if self._to_latent is None:
            return ops.rope_store(qkv, layer)
        ops.store_latent(ops.linear(qkv, self._to_latent), layer)
        return qkv

    def attend(self, ops: Operators, qkv: Any) -> Any:
        return ops.attention(self.store(ops, qkv), _LAYER)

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
        groups, state = [self._group(tokens, past, probe)], self._state(tokens, past)
        self.result = self.backend.run(Batch(token_ids, groups, list(logits_requests), state))
        return self._sink[: len(logits_requests) or tokens].to("cpu", copy=True)

    def pool(self) -> list[Tensor]:
        """The pool's numbers and, if they are int8, its scales."""
        layout, count = self.layout, len(self._blocks)
        data = bytearray(self.backend.read_blocks(range(count)))
        pool = torch.frombuffer(data, dtype=torch.uint8).view(count, -1)
        if layout.dtype == "int8":
            edge = pool.shape[1] - 8 * self.spec.num_kv_heads * layout.block_size
            parts = [pool[:, :edge].view(torch.int8), pool[:, edge:].view(torch.float32)]
        else:
            name = "float8_e4m3fn" if layout.dtype == "fp8" else layout.dtype
            parts = [pool.view(getattr(torch, name))]
        if isinstance(self.backend, CudaBackend):  # its blocks have the heads before the slots
            shape = count, 2 * self.spec.num_kv_heads, layout.block_size, -1
            first = 1 if self.spec.latent_size else 0  # but a key and its latent lie together
            parts[first:] = [part.reshape(shape).transpose(1, 2) for part in parts[first:]]
        return [part.float().flatten() for part in parts]

    def _state(self, tokens: int, past: int) -> StateBatch | None:
        """Each step leaves its last token in the log, and the next one replays it."""
        if self.layout.state is None:
            return None
        lag, first = min(past, 1), len(self._blocks)
        run = array("q", [0, tokens, _ORIGIN + past, lag, lag + tokens - 1, 0])
        return StateBatch(run, array("i", range(first, first + self.layout.state_blocks)))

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


def transfer(harness: Harness) -> list[Tensor]:
    block = np.arange(harness.layout.block_bytes // 4, dtype=np.int32)
    harness.backend.write_blocks([0], block.tobytes())
    return [torch.tensor(np.frombuffer(harness.backend.read_blocks([0]), np.int32))]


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


def add(harness: Harness) -> list[Tensor]:
    harness.prepare(_WIDTH, lambda ops, x: ops.add(x, x, 0.75))
    return [harness.step(9)]


def plain_matmul(harness: Harness) -> list[Tensor]:
    weight = harness.backend.load_linear([harness.normal(80, _WIDTH)], harness.normal(80))
    harness.prepare(_WIDTH, lambda ops, x: ops.linear(x, weight))
    return [harness.step(3)]


def output_head(harness: Harness) -> list[Tensor]:
    weight = harness.backend.load_linear([harness.normal(80, _WIDTH)])
    harness.prepare(_WIDTH, lambda ops, x: ops.linear(ops.select_rows(x), weight))
    return [harness.step(3, logits_requests=[LogitsRequest(0), LogitsRequest(2)])]


def _fp8_matrix(harness: Harness, inputs: int, group: int) -> QuantizedMatrix:
    codes = encode_fp8(torch.from_numpy(harness.normal(80, inputs)), 1.0).numpy()
    scales = np.abs(harness.normal(80, inputs // group) / 8, dtype=np.float32)
    return QuantizedMatrix(codes=codes, scales=scales, group=group, activations="dynamic")


def _load_fp8(harness: Harness, inputs: int, group: int) -> Any:
    return harness.backend.load_linear([_fp8_matrix(harness, inputs, group)], harness.normal(80))


def fp8_matmul(harness: Harness, group: int) -> list[Tensor]:
    weight = _load_fp8(harness, _WIDTH, group)
    norm = harness.backend.load_vector(harness.normal(_WIDTH))
    harness.prepare(_WIDTH, lambda ops, x: ops.linear(ops.add_norm(x, None, norm, 1e-5)[0], weight))
    return [harness.step(tokens) for tokens in (1, 20, 40, 100)]  # each has a tile of its own


def gate(harness: Harness) -> list[Tensor]:
    weight = harness.backend.load_gated(
        harness.normal(72, _WIDTH) / 16, harness.normal(72, _WIDTH) / 16
    )
    harness.prepare(_WIDTH, lambda ops, x: ops.gated_linear(x, weight, "silu"))
    silu = harness.step(3)
    harness.prepare(_WIDTH, lambda ops, x: ops.gated_linear(x, weight, "gelu_tanh"))
    return [silu, harness.step(3)]


def experts(harness: Harness) -> list[Tensor]:
    def read(_: int) -> HostExpert:
        gate, up = (_fp8_matrix(harness, 64, 32) for _ in range(2))
        return HostExpert(gate=gate, up=up, down=harness.normal(64, 80) / 8)

    return _run_experts(harness, read)


def _four_bit_matrices(harness: Harness, outputs: int, inputs: int) -> list[QuantizedMatrix]:
    """One for each branch of the kernel: FP4, and int4 with zero points or with an order."""

    def codes(columns: int) -> HostArray:
        return np.array(harness.normal(outputs, columns) * 16 % 16, np.uint8)

    def grouped(group: int) -> QuantizedMatrix:
        scales = np.array(harness.normal(outputs, inputs // group) / 64, np.float32)
        return QuantizedMatrix(format="int4", codes=codes(inputs), scales=scales, group=group)

    return [
        replace(grouped(16), format="fp4"),
        replace(grouped(32), zero_points=codes(inputs // 32)),
        replace(grouped(64), input_order=harness.normal(inputs).argsort().astype(np.int32)),
    ]


def four_bit_matmul(harness: Harness) -> list[Tensor]:
    def step(matrix: QuantizedMatrix, tokens: int) -> Tensor:
        weight = harness.backend.load_linear([matrix], harness.normal(80))
        harness.prepare(_WIDTH, lambda ops, x: ops.linear(x, weight))
        return harness.step(tokens)

    return list(map(step, _four_bit_matrices(harness, 80, _WIDTH), (100, 1, 40)))


def four_bit_experts(harness: Harness) -> list[Tensor]:
    def read(_: int) -> HostExpert:
        matrices = _four_bit_matrices(harness, 64, 64)
        return HostExpert(gate=matrices[0], up=matrices[0], down=matrices[2])

    return _run_experts(harness, read)


def _run_experts(harness: Harness, read: Callable[[int], HostExpert]) -> list[Tensor]:
    backend, count = harness.backend, 4
    router = Router(
        weight=backend.load_router(harness.normal(count, 64) / 8),
        top_k=2,
        scoring="softmax",
        renormalize=True,
        expert_scales=backend.load_vector(np.ones(count, np.float32)),
    )
    weight = backend.load_experts(count, read)
    harness.prepare(64, lambda ops, x: ops.experts(x, ops.route(x, router), weight, "silu"))
    return [harness.step(3), harness.step(40)]  # each has a tile of its own


def head_matmul(harness: Harness) -> list[Tensor]:
    weight = harness.backend.load_heads(harness.normal(3, 40, 48) / 8)
    harness.prepare(3 * 64, lambda ops, x: ops.head_linear(x, weight))
    return [harness.step(3), harness.step(40)]  # each has a tile of its own


def recurrent(harness: Harness) -> list[Tensor]:
    """The model's kind of layer: Gated DeltaNet, or a short convolution."""
    spec, backend = harness.layout.state, harness.backend
    assert spec is not None
    conv = backend.load_vector(harness.normal(spec.taps * spec.channels) / 2)
    if spec.value_heads:
        width = spec.channels + spec.value_heads * spec.value_size
        gates = backend.load_linear([np.eye(2 * spec.value_heads, width, dtype="f")])
        layer = RecurrentLayer(
            index=0,
            conv=conv,
            decay_rates=backend.load_vector(abs(harness.normal(spec.value_heads)) / 8),
            decay_bias=backend.load_vector(harness.normal(spec.value_heads)),
            norm=backend.load_vector(harness.normal(spec.value_size)),
            norm_eps=1e-6,
        )
        harness.prepare(width, lambda ops, x: ops.delta_net(x, ops.linear(x, gates), layer))
    else:
        layer = RecurrentLayer(index=0, conv=conv)
        harness.prepare(3 * spec.channels, lambda ops, x: ops.short_conv(x, layer))
    return [harness.step(6), harness.step(1, past=6), harness.step(1, past=7)]


def _prepare_layer(harness: Harness, attend: bool = False) -> None:
    harness.prepare(harness.qkv_width, harness.attend if attend else harness.store)


def store(harness: Harness) -> list[Tensor]:
    _prepare_layer(harness)
    harness.step(20, past=90)
    return harness.pool()


def norm_queries(harness: Harness) -> list[Tensor]:
    weight = harness.backend.load_vector(harness.normal(harness.spec.head_size))
    layer = replace(_LAYER, query_norm=weight, norm_eps=1e-5)
    harness.prepare(harness.qkv_width, lambda ops, x: harness.store(ops, x, layer))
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
    return [harness.step(60), harness.step(130, past=60)]


def decode(harness: Harness, context: int, probe: bool = False) -> list[Tensor]:
    _prepare_layer(harness)
    harness.step(context)
    _prepare_layer(harness, attend=True)
    return [harness.step(1, context, probe=probe), harness.step(7, context + 1, probe=probe)]


def decode_at_many_lengths(harness: Harness) -> list[Tensor]:
    """Steps of a size repeat, so that a graph is replayed too."""
    results = decode(harness, 20) + decode(harness, 200)
    return [*results, harness.step(1, 208), harness.step(7, 209)]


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
    width = harness.qkv_width
    weight = harness.backend.load_linear([np.eye(width, dtype=np.float32)])
    harness.prepare(width, lambda ops, x: harness.attend(ops, ops.linear(x, weight)))
    return [harness.step(2, past) for past in (0, 2, 4)]


def whole_layer(harness: Harness) -> list[Tensor]:
    """A chain of kernels, each of which reads what the one before it has just written."""
    backend, width, inner = harness.backend, harness.qkv_width, harness.output_width
    norms = [backend.load_vector(np.ones(size, np.float32)) for size in (width, inner)]
    weights_alone = replace(_fp8_matrix(harness, inner, inner), activations=None)  # not for cuBLAS
    weight = backend.load_linear([weights_alone])
    _prepare_layer(harness)
    harness.step(200)

    def layer(ops: Operators, x: Any) -> Any:
        qkv, _ = ops.add_norm(x, None, norms[0], 1e-5)
        y = harness.attend(ops, qkv)
        y, total = ops.add_norm(y, None, norms[1], 1e-5)
        return ops.linear(ops.add(ops.gate(y, y, "silu"), total), weight)

    harness.prepare(width, layer)
    return [harness.step(2, past) for past in (200, 202, 204)]
