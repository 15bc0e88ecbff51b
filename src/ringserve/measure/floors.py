"""The least time that work could take here, from the bytes it reads and the arithmetic it does."""

import math
from dataclasses import dataclass

from ringserve.backends.cpu.floors import peak_operations, read_bandwidth
from ringserve.config import CacheLayout
from ringserve.measure.workload import Sizes, Work
from ringserve.models.config import ModelConfig
from ringserve.models.formats import Formats
from ringserve.models.parameters import Parameters, key_costs, state_costs, weight_bytes

_MAX_PROBE_BYTES = 1 << 30  # far past any CPU's caches, and no second copy of a large model
_MULTIPLIED_AS = {"fp8": "bfloat16"}  # FP8 is widened before it is multiplied


@dataclass(frozen=True)
class Rates:
    bytes_per_second: float
    weight_operations: float  # per second, in the weights' number format
    cache_operations: float
    state_operations: float = math.inf  # a recurrent state is float32


@dataclass(frozen=True)
class Pass:
    """What one pass through the model cannot avoid. An operation is a product or a sum."""

    bytes: float
    weight_operations: float
    cache_operations: float
    state_operations: float = 0

    def seconds(self, rates: Rates) -> float:
        arithmetic = (
            self.weight_operations / rates.weight_operations
            + self.cache_operations / rates.cache_operations
            + self.state_operations / rates.state_operations
        )
        return max(self.bytes / rates.bytes_per_second, arithmetic)


@dataclass(frozen=True, kw_only=True)
class Floors:
    model: ModelConfig
    layout: CacheLayout
    formats: Formats
    weight_bytes: int
    threads: int | None
    sizes: Sizes

    def measure_rates(self) -> Rates:
        """They move from minute to minute on a shared machine, so measure them beside the work."""
        probe = min(int(self.passes("decode")[0].bytes), _MAX_PROBE_BYTES)

        def peak(dtype: str) -> float:
            return peak_operations(_MULTIPLIED_AS.get(dtype, dtype), self.threads)

        return Rates(
            read_bandwidth(probe, self.threads),
            peak(self.formats.multiplied_as),
            peak(self.layout.dtype),
            peak("float32") if self.layout.state else math.inf,
        )

    def seconds(self, work: Work, rates: Rates) -> float:
        """For one token of `decode`, and for the whole of any other work."""
        return sum(each.seconds(rates) for each in self.passes(work))

    def passes(self, work: Work) -> list[Pass]:
        sizes = self.sizes
        if work == "decode":
            return [self._pass(1, [sizes.depth])]
        if work == "append":
            return [self._pass(1, [sizes.depth] * sizes.prefill_tokens)]
        if work == "prefill":
            return [self._pass(1, list(range(1, sizes.prefill_tokens + 1)))]
        end = sizes.input_len + sizes.output_len
        return [
            self._pass(sizes.batch_size, list(range(1, sizes.input_len + 1))),
            *(self._pass(sizes.batch_size, [depth]) for depth in range(sizes.input_len + 1, end)),
        ]

    def _pass(self, sequences: int, depths: list[int]) -> Pass:
        """Each sequence takes in one token at each of `depths`, and samples once."""
        counts, tokens = Parameters.of(self.model), sequences * len(depths)
        sizes = weight_bytes(self.model, self.formats)
        share_read = (sizes.read_by(tokens) + sizes.head) / sizes.total
        cache_bytes, state_operations = state_costs(self.model)
        cache_operations = 0
        for window, (key_bytes, operations) in key_costs(self.model, self.layout.dtype).items():
            cache_bytes += key_bytes * min(depths[-1], window)
            cache_operations += operations * sum(min(depth, window) for depth in depths)
        return Pass(
            bytes=self.weight_bytes * share_read + sequences * cache_bytes,
            weight_operations=2 * (tokens * counts.active + sequences * counts.head),
            cache_operations=sequences * cache_operations,
            state_operations=tokens * state_operations,
        )
