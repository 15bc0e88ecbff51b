"""The operators. They compute nothing: each records the launches for steps of one shape."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ringserve.backends.cuda.attention import AttentionLaunches
from ringserve.backends.cuda.gpu import Call
from ringserve.backends.cuda.kernels import experts, heads, rope, rows, sampling
from ringserve.backends.cuda.kernels.launch import Launch
from ringserve.backends.cuda.kernels.matmul import expert_matmul, matmul, tile_tokens, tuning_case
from ringserve.backends.cuda.kernels.records import REQUEST_SIZE, RESULT_SIZE
from ringserve.backends.cuda.kernels.recurrent import Recurrence
from ringserve.backends.cuda.nvrtc import CudaLaunch
from ringserve.backends.cuda.resources import StepResources
from ringserve.backends.cuda.shapes import BatchShape
from ringserve.backends.cuda.tiling import Tiling
from ringserve.backends.cuda.weights import DeviceExperts, DeviceMatrix
from ringserve.backends.cuda.workspace import Activations, CudaRouting
from ringserve.backends.protocol import (
    Activation,
    AttentionLayer,
    ClampedSwiglu,
    Link,
    Operators,
    RecurrentLayer,
    Router,
)


class CudaOperators:
    """Implements `ringserve.backends.protocol.Operators`.

    Residuals and logits are float32; all other activations have the model's dtype.
    """

    def __init__(self, resources: StepResources, shape: BatchShape) -> None:
        self.calls: list[Call] = []
        self.sections = resources.sections(shape)
        self.tilings: dict[int, Tiling] = {}  # by layer group, for those that this rank has
        self.table_size: int | None = None  # if it embeds
        self.vocab_size: int | None = None  # if it samples
        self._resources = resources
        self.shape = shape
        self._choices = resources.choices
        self._shared_memory = resources.device.gpu.shared_memory
        self._workspace = resources.workspace
        self._dtype: torch.dtype = getattr(torch, resources.options.dtype)

    def record(self, forward: Callable[[Operators], None]) -> "CudaOperators":
        forward(self)
        if self._choices.dependent_launch:
            for call in self.calls:
                if isinstance(call, Launch | CudaLaunch):
                    call.make_dependent()
        return self

    def embed(self, table: DeviceMatrix, scale: float) -> Activations:
        size, width = table.values.shape
        self.table_size = min(size, self.table_size or size)
        x, shard = self._token_rows(width), self._resources.shard
        self.calls.append(
            rows.gather(
                table.values,
                self._workspace.inputs[self.sections.token_ids],
                x.tensor,
                factor=scale,
                scales=table.scales,
                group=table.group,
                sampled=self._workspace.outputs[:: int(RESULT_SIZE)],
                vocabulary=shard.vocabulary if shard else None,
            )
        )
        return x

    def add_norm(
        self, x: Activations, residual: Activations | None, weight: Tensor, eps: float
    ) -> tuple[Activations, Activations]:
        total, out = self._like(x, dtype=torch.float32), self._like(x, dtype=self._dtype)
        added = None if residual is None else residual.tensor
        self._produce(
            out, partial(rows.add_norm, x.tensor, added, weight, eps, total.tensor, out.tensor)
        )
        return out, total

    def add(self, x: Activations, y: Activations, scale: float = 1.0) -> Activations:
        out = self._like(x, dtype=torch.float32)
        self.calls.append(rows.add(x.tensor, y.tensor, scale, out.tensor))
        return out

    def gate(self, x: Activations, y: Activations, activation: Activation) -> Activations:
        out = self._like(x, dtype=self._dtype)
        self._produce(out, partial(rows.gate, x.tensor, y.tensor, activation, out.tensor))
        return out

    def linear(self, x: Activations, weight: DeviceMatrix) -> Activations:
        # Logits in 16 bits would tie, and be off by up to 0.06.
        dtype = torch.float32 if x.for_logits else self._dtype
        out = self._like(x, len(weight.values), dtype)
        self.calls.append(self._matmul(*self._operand(x, weight), weight, out.tensor))
        return out

    def gated_linear(
        self, x: Activations, weight: DeviceMatrix, activation: Activation
    ) -> Activations:
        return self._gate_halves(self.linear(x, weight), activation)

    def head_linear(self, x: Activations, weight: Tensor) -> Activations:
        count, outputs, inputs = weight.shape
        out = self._like(x, x.tensor.shape[1] + count * (outputs - inputs), self._dtype)
        self.calls.append(heads.multiply(x.tensor, weight, out.tensor))
        return out

    def route(self, x: Activations, router: Router) -> CudaRouting:
        logits = self._like(x, len(router.weight.values), torch.float32)
        wide = self._cast(x, torch.float32)
        self.calls.append(self._matmul(wide, None, router.weight, logits.tensor))
        ids = self._like(x, router.top_k, torch.int32)
        weights = self._like(x, router.top_k, torch.float32)
        num_tokens = self._workspace.inputs[self.sections.num_tokens]
        self.calls.append(
            experts.route(logits.tensor, router, num_tokens, ids.tensor, weights.tensor)
        )
        return CudaRouting(ids, weights)

    def experts(
        self,
        x: Activations,
        routing: CudaRouting,
        weight: DeviceExperts,
        activation: Activation | ClampedSwiglu,
    ) -> Activations:
        ids, workspace = routing.ids.tensor, self._workspace
        pairs, max_pairs = ids.numel(), x.max_rows * ids.shape[1]
        order = workspace.scratch("order", (max_pairs,), torch.int32)
        offsets = workspace.scratch("offsets", (len(weight.down.values) + 1,), torch.int32)

        def multiply(x: Activations, matrix: DeviceMatrix) -> Activations:
            out = workspace.rows(pairs, max_pairs, matrix.values.shape[1], self._dtype)
            operands = *self._operand(x, matrix), matrix, out.tensor
            sizing = self._shared_memory, self._choices.tuning
            self.calls.append(expert_matmul(*operands, *sizing, order=order, offsets=offsets))
            return out

        self.calls.append(experts.sort(ids, order, offsets))
        outputs = multiply(self._gate_halves(multiply(x, weight.gate_up), activation), weight.down)
        out = self._like(x, outputs.tensor.shape[1], self._dtype)
        self.calls.append(experts.combine(outputs.tensor, ids, routing.weights.tensor, out.tensor))
        return out

    def rope_store(self, qkv: Activations, layer: AttentionLayer) -> Activations:
        self._tiling(layer)
        if not layer.shares_kv:
            self._store(qkv, layer)
        width = layer.num_heads * self._resources.cache.layout.groups[layer.group].head_size
        if layer.query_norm is None:
            return Activations(qkv.tensor[:, :width], qkv.max_rows, part_of=qkv)
        queries = self._like(qkv, width)
        self.calls.append(rope.normed_queries(qkv.tensor, layer, queries.tensor))
        return queries

    def store_latent(self, x: Activations, layer: AttentionLayer) -> None:
        self._tiling(layer)
        self._store(x, layer)

    def attention(self, queries: Activations, layer: AttentionLayer) -> Activations:
        width = layer.num_heads * self._resources.cache.layout.groups[layer.group].value_size
        out, tiling = self._like(queries, width, self._dtype), self._tiling(layer)
        attention = AttentionLaunches(
            self._resources, self.shape, self.sections, tiling, layer, queries, out.tensor
        )
        if self.shape.prefill:
            self.calls += attention.prefill()
        self.calls += attention.decode(), attention.merge()
        if self.shape.probes and layer.group == 0:
            self.calls.append(attention.probe())
        return out

    def short_conv(self, bcx: Activations, layer: RecurrentLayer) -> Activations:
        recurrence = self._recurrence(layer)
        out = self._like(bcx, recurrence.spec.channels, self._dtype)
        self.calls.append(recurrence.convolve(bcx.tensor, None, out.tensor))
        return out

    def delta_net(
        self, qkvz: Activations, gates: Activations, layer: RecurrentLayer
    ) -> Activations:
        recurrence = self._recurrence(layer)
        spec, runs = recurrence.spec, min(qkvz.max_rows, self._resources.options.max_sequences)
        shape = qkvz.max_rows + runs * spec.lag, spec.log_width
        convolved = self._workspace.scratch("convolved", shape, torch.float32)
        z = qkvz.tensor[:, spec.channels :]
        mixed, normed = (self._like(qkvz, z.shape[1], torch.float32) for _ in range(2))
        heads, normed_heads = (each.tensor.view(-1, spec.value_size) for each in (mixed, normed))
        assert layer.norm is not None
        self.calls += [
            recurrence.convolve(qkvz.tensor, gates.tensor, convolved),
            recurrence.delta_rule(convolved, mixed.tensor),
            rows.add_norm(heads, None, layer.norm, layer.norm_eps, heads, normed_heads),
        ]
        return self.gate(Activations(z, qkvz.max_rows, part_of=qkvz), normed, "silu")

    def exchange(self, link: Link, x: Activations | None, width: int | None = None) -> Activations:
        if x is None:
            assert width is not None
            target = self._token_rows(width)
        else:
            target = x if width is None else self._like(x, width)
        self.calls.append(partial(link, None if x is None else x.tensor, target.tensor))
        return target

    def select_rows(self, x: Activations) -> Activations:
        limit, width = self._resources.options.max_logits_requests, x.tensor.shape[1]
        kept = self._workspace.rows(self.shape.logits_requests, limit, width, x.tensor.dtype)
        kept.for_logits = True
        chosen = self._workspace.inputs[self.sections.logits_requests][:: int(REQUEST_SIZE)]
        self.calls.append(rows.gather(x.tensor, chosen, kept.tensor))
        return kept

    def sample(self, logits: Activations, soft_cap: float | None) -> None:
        self.vocab_size = logits.tensor.shape[1]
        adjusted, candidates = (self._like(logits) for _ in range(2))
        stats = self._like(logits, sampling.stats_width(self.vocab_size), torch.float64)
        buffers = adjusted.tensor, candidates.tensor, stats.tensor
        inputs, results = self._workspace.inputs, self._workspace.outputs
        requests = inputs[self.sections.logits_requests]
        self.calls += sampling.sample(logits.tensor, soft_cap, *buffers, inputs, requests, results)

    def _store(self, x: Activations, layer: AttentionLayer) -> None:
        cache, inputs = self._resources.cache, self._workspace.inputs
        records = inputs[self.sections.groups[layer.group].tokens]
        rotary = self.shape.rotary[layer.group] * layer.uses_rope
        self.calls.append(rope.store(x.tensor, layer, cache, inputs, records, rotary))

    def _gate_halves(
        self, both: Activations, activation: Activation | ClampedSwiglu
    ) -> Activations:
        gates, ups = both.tensor.chunk(2, dim=1)
        out = self._like(both, gates.shape[1], self._dtype)
        self._produce(out, partial(rows.gate, gates, ups, activation, out.tensor))
        return out

    def _matmul(
        self, x: Tensor, x_scales: Tensor | None, weight: DeviceMatrix, out: Tensor
    ) -> Call:
        if weight.scales is None and out.dtype == x.dtype:
            if weight.bias is None:
                return partial(torch.mm, x, weight.values.T, out=out)
            return partial(torch.addmm, weight.bias, x, weight.values.T, out=out)
        if x_scales is not None and self._uses_scaled_mm(x, weight, out):
            assert weight.scales is not None
            arguments = x, weight.values.T, x_scales, weight.scales, weight.bias
            return partial(torch._scaled_mm, *arguments, out_dtype=out.dtype, out=out)
        return matmul(x, x_scales, weight, out, self._shared_memory, self._choices.tuning)

    def _uses_scaled_mm(self, x: Tensor, weight: DeviceMatrix, out: Tensor) -> bool:
        """torch._scaled_mm takes one scale for each row of either side, and sides of 16s."""
        outputs, inputs = weight.values.shape
        if not (
            self._choices.scaled_mm
            and (x.dtype, out.dtype) == (torch.float8_e4m3fn, self._dtype)
            and weight.group == inputs
            and inputs % 16 == outputs % 16 == 0
        ):
            return False
        tile = tile_tokens(len(x))
        case = tuning_case("library", x, weight, tile)
        # The first is the default. For few tokens, _scaled_mm takes up to twice Triton's time.
        candidates = (1, 0) if tile == 128 else (0, 1)
        return bool(self._choices.tuning.choose(case, scaled_mm=candidates)["scaled_mm"])

    def _operand(self, x: Activations, weight: DeviceMatrix) -> tuple[Tensor, Tensor | None]:
        """x as a matmul with this weight takes it, and its scales if it is quantised."""
        if weight.input_codes is None:
            return self._cast(x, self._dtype), None
        assert weight.scales is not None
        (count, width), scratch = x.tensor.shape, self._workspace.scratch
        encoding = rows.Encoding(
            codes=scratch("codes", (x.max_rows, width), weight.input_codes)[:count],
            scales=scratch("scales", (x.max_rows, weight.scales.shape[-2]), torch.float32)[:count],
            group=weight.group,
            static_scale=weight.input_scale,
            bound=weight.input_bound,
        )
        if x.producer is not None and x.producer[0] is self.calls[-1]:
            self.calls[-1] = x.producer[1](encoding)  # the kernel that makes x also quantises it
        else:
            self.calls.append(rows.convert(x.tensor, None, encoding))
        return encoding.codes, encoding.scales

    def _produce(self, out: Activations, make: Callable[[rows.Encoding | None], Call]) -> None:
        self.calls.append(make(None))
        out.producer = self.calls[-1], make

    def _cast(self, x: Activations, dtype: torch.dtype) -> Tensor:
        if x.tensor.dtype == dtype:
            return x.tensor
        shape = x.max_rows, x.tensor.shape[1]
        cast = self._workspace.scratch("cast", shape, dtype)[: len(x.tensor)]
        self.calls.append(rows.convert(x.tensor, cast, None))
        return cast

    def _tiling(self, layer: AttentionLayer) -> Tiling:
        tiling = self._resources.tiling(layer)
        if self.tilings.setdefault(layer.group, tiling) != tiling:
            raise ValueError("the layers of a group differ in their heads, window or soft cap")
        return tiling

    def _recurrence(self, layer: RecurrentLayer) -> Recurrence:
        cache, inputs = self._resources.cache, self._workspace.inputs
        assert cache.layout.state is not None
        runs = inputs[self.sections.runs]
        return Recurrence(
            spec=cache.layout.state, layer=layer, pool=cache.floats, inputs=inputs, runs=runs
        )

    def _token_rows(self, width: int) -> Activations:
        limit = self._resources.options.max_tokens
        return self._workspace.rows(self.shape.tokens, limit, width, torch.float32)

    def _like(
        self, x: Activations, width: int | None = None, dtype: torch.dtype | None = None
    ) -> Activations:
        count, own_width = x.tensor.shape
        out = self._workspace.rows(count, x.max_rows, width or own_width, dtype or x.tensor.dtype)
        out.for_logits = x.for_logits
        return out
