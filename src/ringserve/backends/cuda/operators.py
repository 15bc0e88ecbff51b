"""The operators. They compute nothing: each notes the launches that steps of one shape need."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ringserve.backends.cuda.attention import Attention
from ringserve.backends.cuda.cache import PagedKvCache
from ringserve.backends.cuda.gpu import Call, DeviceProperties
from ringserve.backends.cuda.kernels import rope, rows
from ringserve.backends.cuda.kernels.matmul import matmul
from ringserve.backends.cuda.kernels.records import REQUEST_SIZE, RESULT_SIZE
from ringserve.backends.cuda.kernels.sampling import sample
from ringserve.backends.cuda.shapes import BatchShape, Tiling, spare_splits
from ringserve.backends.cuda.staging import Sections
from ringserve.backends.cuda.weights import DeviceMatrix
from ringserve.backends.cuda.workspace import Activations, Workspace
from ringserve.backends.protocol import Activation, AttentionLayer, BackendOptions, Link


@dataclass(frozen=True, kw_only=True)
class StepResources:
    """What all of a backend's recordings share."""

    options: BackendOptions
    gpu: DeviceProperties
    cache: PagedKvCache
    workspace: Workspace
    scaled_mm: bool  # whether torch._scaled_mm may be used


class CudaOperators:
    """Implements `ringserve.backends.protocol.Operators`.

    Residuals and logits are float32; all other activations have the model's dtype.
    """

    def __init__(self, resources: StepResources, shape: BatchShape) -> None:
        self.calls: list[Call] = []
        self.sections = Sections(shape, spare_splits(resources.gpu, resources.cache.layout))
        self.tilings: dict[int, Tiling] = {}  # by layer group, for those that this rank has
        self.table_size: int | None = None  # if it embeds
        self.vocab_size: int | None = None  # if it samples
        self._resources = resources
        self._shape = shape
        self._workspace = resources.workspace
        self._dtype: torch.dtype = getattr(torch, resources.options.dtype)

    def embed(self, table: DeviceMatrix, scale: float) -> Activations:
        self.table_size, width = table.values.shape
        x = self._token_rows(width)
        self.calls.append(
            rows.gather(
                table.values,
                self._workspace.inputs[self.sections.token_ids],
                x.tensor,
                factor=scale,
                scales=table.scales,
                group=table.group,
                sampled=self._workspace.outputs[:: int(RESULT_SIZE)],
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

    def linear(self, x: Activations, weight: DeviceMatrix) -> Activations:
        # Logits in 16 bits would tie, and be off by up to 0.06.
        dtype = torch.float32 if x.for_logits else self._dtype
        out = self._like(x, len(weight.values), dtype)
        if weight.input_codes is not None:
            call = self._multiply_codes(self._encode(x, weight), weight, out.tensor)
        else:
            call = self._multiply(self._in_dtype(x), weight, out.tensor)
        self.calls.append(call)
        return out

    def gated_linear(
        self, x: Activations, weight: DeviceMatrix, activation: Activation
    ) -> Activations:
        both = self.linear(x, weight)
        out = self._like(x, len(weight.values) // 2, self._dtype)
        self._produce(out, partial(rows.gate, both.tensor, activation, out.tensor))
        return out

    def rope_store(self, qkv: Activations, layer: AttentionLayer) -> Activations:
        cache, inputs = self._resources.cache, self._workspace.inputs
        self._tiling(layer)
        records = inputs[self.sections.groups[layer.group].tokens]
        rotary = self._shape.rotary[layer.group]
        self.calls.append(rope.store(qkv.tensor, layer, cache, inputs, records, rotary))
        width = layer.num_heads * cache.layout.head_size
        if layer.query_norm is None:
            return Activations(qkv.tensor[:, :width], qkv.max_rows, part_of=qkv)
        queries = self._like(qkv, width)
        self.calls.append(rope.normed_queries(qkv.tensor, layer, queries.tensor))
        return queries

    def attention(self, queries: Activations, layer: AttentionLayer) -> Activations:
        gpu, cache, tiling = self._resources.gpu, self._resources.cache, self._tiling(layer)
        attention = Attention(gpu, cache, self._workspace, self._shape, self.sections, tiling)
        out = self._like(queries, dtype=self._dtype)
        self.calls += attention.launches(queries, layer, out.tensor)
        return out

    def exchange(self, link: Link, x: Activations | None, width: int | None = None) -> Activations:
        if x is None:
            assert width is not None
            target = self._token_rows(width)
        else:
            target = x if width is None else self._like(x, width)
        self.calls.append(partial(link, None if x is None else x.tensor, target.tensor))
        return target

    def select_rows(self, x: Activations) -> Activations:
        most, width = self._resources.options.max_logits_requests, x.tensor.shape[1]
        kept = self._workspace.rows(self._shape.logits_requests, most, width, x.tensor.dtype)
        kept.for_logits = True
        chosen = self._workspace.inputs[self.sections.logits_requests][:: int(REQUEST_SIZE)]
        self.calls.append(rows.gather(x.tensor, chosen, kept.tensor))
        return kept

    def sample(self, logits: Activations, soft_cap: float | None) -> None:
        self.vocab_size = logits.tensor.shape[1]
        scratch = self._like(logits, dtype=torch.float32).tensor
        inputs, results = self._workspace.inputs, self._workspace.outputs
        logits_requests = inputs[self.sections.logits_requests]
        self.calls.append(
            sample(logits.tensor, soft_cap, scratch, inputs, logits_requests, results)
        )

    def _multiply(self, x: Tensor, weight: DeviceMatrix, out: Tensor) -> Call:
        if weight.scales is not None or out.dtype != x.dtype:
            return matmul(x, None, weight, out, self._resources.gpu.shared_memory)
        if weight.bias is None:
            return partial(torch.mm, x, weight.values.T, out=out)
        return partial(torch.addmm, weight.bias, x, weight.values.T, out=out)

    def _multiply_codes(self, x: rows.Encoding, weight: DeviceMatrix, out: Tensor) -> Call:
        codes, (outputs, inputs) = x.codes.view(weight.values.dtype), weight.values.shape
        # torch._scaled_mm takes one scale for each row of either side, and sides of 16s.
        if (
            self._resources.scaled_mm
            and codes.dtype == torch.float8_e4m3fn
            and out.dtype == self._dtype
            and weight.group == inputs
            and inputs % 16 == outputs % 16 == 0
        ):
            assert weight.scales is not None
            arguments = codes, weight.values.T, x.scales, weight.scales, weight.bias
            return partial(torch._scaled_mm, *arguments, out_dtype=out.dtype, out=out)
        return matmul(codes, x.scales, weight, out, self._resources.gpu.shared_memory)

    def _encode(self, x: Activations, weight: DeviceMatrix) -> rows.Encoding:
        """Quantise x for a matrix: inside the kernel that makes it, if that was the last one."""
        assert weight.input_codes is not None and weight.scales is not None
        (count, width), scratch = x.tensor.shape, self._workspace.scratch
        encoding = rows.Encoding(
            codes=scratch("codes", (x.max_rows, width), weight.input_codes)[:count],
            scales=scratch("scales", (x.max_rows, len(weight.scales)), torch.float32)[:count],
            group=weight.group,
            static_scale=weight.input_scale,
            bound=weight.input_bound,
        )
        if x.producer is not None and x.producer[0] is self.calls[-1]:
            self.calls[-1] = x.producer[1](encoding)
        else:
            self.calls.append(rows.convert(x.tensor, None, encoding))
        return encoding

    def _produce(self, out: Activations, make: Callable[[rows.Encoding | None], Call]) -> None:
        self.calls.append(make(None))
        out.producer = self.calls[-1], make

    def _in_dtype(self, x: Activations) -> Tensor:
        if x.tensor.dtype == self._dtype:
            return x.tensor
        shape = x.max_rows, x.tensor.shape[1]
        rounded = self._workspace.scratch("rounded", shape, self._dtype)[: len(x.tensor)]
        self.calls.append(rows.convert(x.tensor, rounded, None))
        return rounded

    def _tiling(self, layer: AttentionLayer) -> Tiling:
        gpu, layout = self._resources.gpu, self._resources.cache.layout
        tiling = Tiling.choose(gpu, layout, layer.num_heads, self._dtype.itemsize)
        if self.tilings.setdefault(layer.group, tiling) != tiling:
            raise ValueError("the layers of a group differ in their number of heads")
        return tiling

    def _token_rows(self, width: int) -> Activations:
        most = self._resources.options.max_tokens
        return self._workspace.rows(self._shape.tokens, most, width, torch.float32)

    def _like(
        self, x: Activations, width: int | None = None, dtype: torch.dtype | None = None
    ) -> Activations:
        count, own_width = x.tensor.shape
        out = self._workspace.rows(count, x.max_rows, width or own_width, dtype or x.tensor.dtype)
        out.for_logits = x.for_logits
        return out
