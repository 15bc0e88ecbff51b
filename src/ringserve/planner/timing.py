"""How long a step takes: each part waits for memory or for arithmetic, whichever is slower."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ringserve.config import CacheLayout
from ringserve.models.config import ModelConfig
from ringserve.models.formats import Formats
from ringserve.models.parameters import key_costs, state_costs
from ringserve.models.sharding import Shard
from ringserve.planner.hardware import Hardware
from ringserve.planner.shape import Weights


@dataclass(frozen=True, kw_only=True)
class Efficiency:
    """The shares of a device's peaks that the kernels reach, and the seconds spent besides."""

    weight_reading: float
    cache_reading: float
    weight_arithmetic: float
    cache_arithmetic: float
    per_step: float
    per_layer: float
    per_sequence: float


# Fitted to the cpu backend; benchmarks/plan_accuracy.py checks it.
CPU = Efficiency(
    weight_reading=0.97,
    cache_reading=0.85,
    weight_arithmetic=0.7,
    cache_arithmetic=0.7,
    per_step=150e-6,
    per_layer=35e-6,
    per_sequence=30e-6,
)
# Assumed, and not fitted. docs/planner.md compares them with an H100.
GPU = Efficiency(
    weight_reading=0.75,
    cache_reading=0.75,
    weight_arithmetic=0.5,
    cache_arithmetic=0.4,
    per_step=100e-6,
    per_layer=20e-6,
    per_sequence=10e-6,
)


class Work(NamedTuple):
    """Sequences that each compute `tokens`, the last of which attends to `context` tokens."""

    tokens: int
    context: int
    samples: bool = True
    sequences: int = 1


class Timing:
    def __init__(
        self,
        model: ModelConfig,
        formats: Formats,
        layout: CacheLayout,
        hardware: Hardware,
        shards: Sequence[Shard],
    ) -> None:
        self.efficiency = share = GPU if hardware.is_gpu else CPU
        self._hardware = hardware
        self._stages = shards[-1].stage + 1
        self._tensor_size = len(shards) // self._stages
        self._num_layers = model.num_layers
        self._row_bytes = model.hidden_size * (4 if formats.dtype == "float32" else 2)

        def rate(number_format: str) -> float:
            """A format that the device cannot multiply is widened first."""
            return hardware.operations.get(number_format) or hardware.operations[formats.dtype]

        # A stage waits for its busiest rank.
        busiest = [
            max(
                shards[first : first + self._tensor_size],
                key=lambda shard: len(
                    shard.heads(model.layers[model.groups[0].layers[0]].attention)[0]
                ),
            )
            for first in range(0, len(shards), self._tensor_size)
        ]
        weights = [Weights.of(model, formats, shard) for shard in busiest]
        stages, self._bytes = [each.parameters for each in weights], [w.bytes for w in weights]
        self._read_byte = 1 / (hardware.bandwidth * share.weight_reading)
        self._read_head = self._bytes[-1].head * self._read_byte
        multiplying = rate(formats.multiplied_as) * share.weight_arithmetic
        self._multiply_body = 2 * sum(stage.active for stage in stages) / multiplying
        self._multiply_head = 2 * stages[-1].head / multiplying

        reading = hardware.bandwidth * share.cache_reading
        attending = rate("int8" if layout.dtype == "int8" else formats.dtype)
        attending *= share.cache_arithmetic
        self._key_seconds = {
            window: (key_bytes / reading, operations / attending)
            for window, (key_bytes, operations) in key_costs(model, layout.dtype, busiest).items()
        }
        state_bytes, operations = state_costs(model, busiest)
        self._pass_state = 2 * state_bytes / reading  # it is read and written
        self._update_state = operations / (rate("float32") * share.cache_arithmetic)

    def step(self, work: Sequence[Work]) -> float:
        """Seconds until all of the work is through the last stage."""
        sequences = sum(each.sequences for each in work)
        # A pipeline takes the work in parts, and each stage reads its weights once for each part.
        parts = min(self._stages, sequences)
        tokens = sum(each.sequences * each.tokens for each in work) / parts
        logits_requests = sum(each.sequences * each.samples for each in work) / parts
        reading, attending = sequences * self._pass_state, tokens * parts * self._update_state
        for window, (read_key, attend_key) in self._key_seconds.items():
            for count, context, _, alike in work:
                reading += read_key * alike * min(context, window + count - 1)
                attending += attend_key * alike * count * min(context - (count - 1) / 2, window)
        bytes_read = sum(stage.read_by(tokens) for stage in self._bytes)
        share = self.efficiency
        return (
            max(bytes_read * self._read_byte, tokens * self._multiply_body)
            + (logits_requests and max(self._read_head, logits_requests * self._multiply_head))
            + max(reading, attending) / parts
            + self._exchange(tokens)
            + share.per_step
            + share.per_layer * self._num_layers
            + share.per_sequence * sequences / parts
        )

    def _exchange(self, tokens: float) -> float:
        """Two ring all-reduces in each layer, and a hand-over between stages."""
        hardware, ranks = self._hardware, self._tensor_size
        if ranks * self._stages == 1:
            return 0.0
        sending = tokens * self._row_bytes / hardware.link_bandwidth
        all_reduce = hardware.link_latency + 2 * (ranks - 1) / ranks * sending if ranks > 1 else 0
        handing_over = (self._stages - 1) * (hardware.link_latency + sending)
        return 2 * self._num_layers * all_reduce + handing_over
