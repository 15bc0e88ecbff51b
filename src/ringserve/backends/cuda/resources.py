"""What all of a backend's steps share."""

from dataclasses import dataclass

from ringserve.backends.cuda.cache import PagedKvCache
from ringserve.backends.cuda.choices import KernelChoices
from ringserve.backends.cuda.gpu import Device
from ringserve.backends.cuda.shapes import BatchShape
from ringserve.backends.cuda.staging import Sections
from ringserve.backends.cuda.tiling import Tiling, choose_tiling, spare_splits
from ringserve.backends.cuda.workspace import Workspace
from ringserve.backends.protocol import AttentionLayer, BackendOptions, Link


@dataclass(frozen=True)
class VocabularyShard:
    """What a tensor-parallel rank needs to resolve placeholder tokens."""

    vocabulary: range  # the token ids that it embeds
    broadcast: Link  # from the rank that samples


@dataclass(frozen=True, kw_only=True)
class StepResources:
    options: BackendOptions
    device: Device
    choices: KernelChoices
    cache: PagedKvCache
    workspace: Workspace
    shard: VocabularyShard | None

    def sections(self, shape: BatchShape) -> Sections:
        gpu, tuning, groups = self.device.gpu, self.choices.tuning, self.cache.layout.groups
        spare = [spare_splits(gpu, tuning, spec.num_kv_heads) for spec in groups]
        runs = min(shape.tokens, self.options.max_sequences) if self.cache.layout.state else 0
        return Sections(shape, spare, runs)

    def tiling(self, layer: AttentionLayer) -> Tiling:
        layout, dtype = self.cache.layout, self.options.dtype
        return choose_tiling(self.device.gpu, self.choices, layout, layer, dtype)
