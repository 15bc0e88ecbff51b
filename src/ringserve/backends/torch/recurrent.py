"""The recurrent layers, token by token, as `ringserve.backends.protocol.Operators` defines them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from ringserve.backends.protocol import L2_NORM_EPS, RUN_COLUMNS, RecurrentLayer, StateBatch
from ringserve.backends.torch.attention import records
from ringserve.backends.torch.cache import Cache
from ringserve.config import StateSpec


class Recurrence:
    """One layer in one step."""

    def __init__(self, batch: StateBatch | None, cache: Cache, layer: RecurrentLayer) -> None:
        assert batch is not None and cache.layout.state is not None
        self.spec: StateSpec = cache.layout.state
        self._batch, self._cache, self._layer = batch, cache, layer

    def short_conv(self, bcx: Tensor) -> Tensor:
        b, c, x = bcx.chunk(3, dim=1)
        y = c * self._each_run(b * x, lambda inputs, *_: self._convolve(inputs))
        return y if self._layer.conv_bias is None else y + c * self._layer.conv_bias

    def delta_rule(self, qkv: Tensor, gates: Tensor) -> Tensor:
        """Return [tokens, value heads, value size]."""
        return self._each_run(torch.cat([qkv, gates], dim=1), self._scan)

    def _each_run(self, x: Tensor, mix: Callable[[Tensor, Tensor, int], Tensor]) -> Tensor:
        """Call mix(inputs, matrices, advance), with the logged inputs before each run's own."""
        spec, outputs = self.spec, []
        log_size, first = spec.log_rows * spec.log_width, self._layer.index * spec.layer_floats
        for run in records(self._batch.runs, RUN_COLUMNS):
            blocks = torch.tensor(
                self._batch.blocks[run["first_block"] :][: self._cache.layout.state_blocks]
            )
            place = self._cache.locate_state(blocks, first, spec.layer_floats)
            state = self._cache.floats[place]
            log = state[:log_size].view(spec.log_rows, -1)
            own, position = x[run["first_row"] :][: run["num_tokens"]], run["position"]
            earlier = torch.arange(position - run["lag"] - spec.taps + 1, position)
            inputs = torch.cat([log[earlier % spec.log_rows], own])
            outputs.append(mix(inputs, state[log_size:], run["advance"])[run["lag"] :])
            newest = torch.arange(len(own))[-spec.log_rows :]
            log[(position + newest) % spec.log_rows] = own[newest]
            self._cache.floats[place] = state
        return torch.cat(outputs)

    def _convolve(self, inputs: Tensor) -> Tensor:
        weights: Tensor = self._layer.conv.view(self.spec.taps, -1)
        return (inputs.unfold(0, self.spec.taps, 1) * weights.T).sum(dim=2)

    def _scan(self, inputs: Tensor, stored: Tensor, advance: int) -> Tensor:
        spec, layer = self.spec, self._layer
        assert layer.decay_rates is not None and layer.decay_bias is not None
        width = spec.key_heads * spec.key_size
        q, k, v = silu(self._convolve(inputs[:, : spec.channels])).tensor_split(
            [width, 2 * width], 1
        )
        q, k = self._unit_heads(q) * spec.key_size**-0.5, self._unit_heads(k)
        v = torch.unflatten(v, 1, (spec.value_heads, 1, -1))
        b, a = inputs[spec.taps - 1 :, spec.channels :].chunk(2, dim=1)
        beta = b.sigmoid()[..., None, None]
        decay = torch.exp(-layer.decay_rates * softplus(a + layer.decay_bias))[..., None, None]

        matrices, outputs = stored.view(spec.value_heads, spec.key_size, -1), []
        for t in range(len(v)):
            matrices = matrices * decay[t]
            matrices = matrices + k[t].mT * (beta[t] * (v[t] - k[t] @ matrices))
            outputs.append((q[t] @ matrices)[:, 0])
            if t + 1 == advance:
                stored.copy_(matrices.flatten())
        return torch.stack(outputs)

    def _unit_heads(self, x: Tensor) -> Tensor:
        """Return [tokens, value heads, 1, key size]."""
        x = torch.unflatten(x, 1, (self.spec.key_heads, 1, -1))
        x = x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + L2_NORM_EPS)
        return x.repeat_interleave(self.spec.value_heads // self.spec.key_heads, dim=1)
