"""Reads one rank's part of a checkpoint's tensors, for the loaders of a layer's parts."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from ringserve.backends.protocol import Backend, HostMatrix, Weight
from ringserve.models.config import ModelConfig
from ringserve.models.quantized import fuse
from ringserve.models.sharding import Shard
from ringserve.models.weights import ALL, WeightSource

Floats = npt.NDArray[np.float32]


class ShardLoader:
    def __init__(
        self, config: ModelConfig, source: WeightSource, backend: Backend, shard: Shard
    ) -> None:
        self.config, self.family, self.hidden = config, config.family, config.hidden_size
        self.source = source
        self.backend = backend
        self.shard = shard

    def by_outputs(
        self, outputs: list[tuple[str, int, slice]], bias: bool = False
    ) -> tuple[Sequence[HostMatrix], Floats | None]:
        """Matrices to stack, each named with its number of outputs and this rank's run of them."""
        matrix = self.source.matrix
        parts = fuse([matrix(name, count, self.hidden, rows=own) for name, count, own in outputs])
        if not bias:
            return parts, None
        biases = [self.floats(f"{name}.bias", count, rows=own) for name, count, own in outputs]
        return parts, np.concatenate(biases)

    def by_inputs(
        self, name: str, inputs: int, own: slice, bias: bool
    ) -> tuple[HostMatrix, Floats | None]:
        """This rank's run of a matrix's inputs. Ranks' products are summed, so one has the bias."""
        matrix = self.source.matrix(name, self.hidden, inputs, columns=own)
        has_bias = bias and self.shard.tensor_rank == 0
        return matrix, self.floats(f"{name}.bias", self.hidden) if has_bias else None

    def norm_weight(self, name: str, size: int, factor: float = 1.0) -> Weight:
        values = self.floats(f"{name}.weight", size) + np.float32(self.family.norm_offset)
        return self.backend.load_vector(values * np.float32(factor))

    def floats(self, name: str, size: int, rows: slice = ALL) -> Floats:
        return self.source.read(name, size, rows=rows).astype(np.float32)


def cut(run: range, size: int = 1) -> slice:
    return slice(run.start * size, run.stop * size)
