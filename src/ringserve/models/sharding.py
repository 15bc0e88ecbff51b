"""Which part of a model each rank holds. See docs/parallel.md."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from ringserve.config import CacheDtype, CacheLayout, KvCacheSpec, StateSpec
from ringserve.errors import StartupError
from ringserve.models.config import ModelConfig
from ringserve.models.layer_config import AttentionConfig, LayerGroup
from ringserve.models.recurrent_config import DeltaNetConfig, RecurrentConfig

_INT8_GROUP = 32


@dataclass(frozen=True, kw_only=True)
class Shard:
    stage: int
    tensor_rank: int  # its place among the ranks of its stage
    tensor_size: int
    layers: range
    vocabulary: range
    embeds: bool  # whether it looks tokens up
    mlp_unit: int  # MLPs are cut between quantisation groups, so they round as on one rank

    def heads(self, attention: AttentionConfig) -> tuple[range, range]:
        """Its query heads and its KV heads of a layer."""
        runs = _split_heads(attention.num_heads, attention.num_kv_heads, self.tensor_size)
        return runs[self.tensor_rank]

    def delta_heads(self, delta_net: DeltaNetConfig) -> tuple[range, range]:
        """Its value heads and its key heads of a layer."""
        runs = _split_heads(delta_net.num_heads, delta_net.key_heads, self.tensor_size)
        return runs[self.tensor_rank]

    def mlp(self, intermediate_size: int) -> range:
        """Its part of an MLP. Experts and a convolution's channels are cut in the same way."""
        whole, unit = range(intermediate_size), self.mlp_unit
        while unit > 1 and len(whole) < unit * self.tensor_size:
            unit //= 2
        run = _split(range(math.ceil(len(whole) / unit)), self.tensor_size)[self.tensor_rank]
        return whole[run.start * unit : run.stop * unit]

    def layers_of(self, group: LayerGroup) -> list[int]:
        return [layer for layer in group.layers if layer in self.layers]

    def recurrent_layers(self, model: ModelConfig) -> list[int]:
        return [n for n in self.layers if isinstance(model.layers[n].mixer, RecurrentConfig)]

    def state(self, model: ModelConfig, lag: int) -> StateSpec | None:
        """Its part of a sequence's recurrent state. All recurrent layers have one shape."""
        if not (layers := self.recurrent_layers(model)):
            return None
        mixer = model.layers[layers[0]].mixer
        assert isinstance(mixer, RecurrentConfig)
        channels = len(self.mlp(model.hidden_size))
        spec = StateSpec(num_layers=len(layers), channels=channels, taps=mixer.taps, lag=lag)
        if not isinstance(mixer, DeltaNetConfig):
            return spec
        heads, key_heads = map(len, self.delta_heads(mixer))
        return replace(
            spec,
            channels=2 * key_heads * mixer.key_size + heads * mixer.value_size,
            key_heads=key_heads,
            value_heads=heads,
            key_size=mixer.key_size,
            value_size=mixer.value_size,
        )

    def layout(self, model: ModelConfig, whole: CacheLayout) -> CacheLayout:
        """The rank's part of every block. Blocks have the same numbers on all ranks."""
        groups = (
            replace(
                spec,
                num_layers=len(self.layers_of(group)),
                num_kv_heads=len(self.heads(model.layers[group.layers[0]].attention)[1]),
            )
            for group, spec in zip(model.groups, whole.groups, strict=True)
        )
        own = replace(whole, groups=tuple(groups), state=None)
        if whole.state is None or (state := self.state(model, whole.state.lag)) is None:
            return own
        # Its part of a state may be larger than its part of the keys, as on a stage that has no
        # attention. Its blocks then have room for more layers than it caches.
        (group,) = own.groups
        layer_bytes = whole.block_size * replace(group, num_layers=1).token_bytes(whole.dtype)
        needed = math.ceil(state.num_bytes / (whole.state_blocks * layer_bytes))
        group = replace(group, num_layers=max(group.num_layers, needed))
        return replace(own, groups=(group,), state=state)


def cache_layout(
    model: ModelConfig, block_size: int, dtype: CacheDtype, draft_tokens: int = 0
) -> CacheLayout:
    """The whole model's cache, which is what the scheduler and users count in."""
    groups = (
        KvCacheSpec(
            num_layers=len(group.layers),
            num_kv_heads=group.num_kv_heads,
            head_size=group.head_size,
            window=group.window,
            latent_size=group.latent_size,
        )
        for group in model.groups
    )
    layout = CacheLayout(tuple(groups), block_size, dtype)
    # The last token may be taken back, and with it a draft or the token of a step that ran ahead.
    if (state := plan_shards(model)[0].state(model, lag=1 + max(1, draft_tokens))) is None:
        return layout
    return replace(
        layout, state=state, state_blocks=math.ceil(state.num_bytes / layout.block_bytes)
    )


def plan_shards(model: ModelConfig, tensor_size: int = 1, pipeline_size: int = 1) -> list[Shard]:
    """One shard for each rank, stage by stage."""
    mlp_sizes = [layer.mlp_size for layer in model.layers if layer.mlp_size]
    mlp_sizes += [layer.moe.intermediate_size for layer in model.layers if layer.moe]
    most = min(model.num_heads, model.vocab_size, *mlp_sizes)
    if tensor_size > most:
        raise StartupError(
            f"--tensor-parallel-size {tensor_size} is more than this model's {most} attention "
            "heads; lower it, and use --pipeline-parallel-size for more ranks."
        )
    schemes = model.quantization.schemes if model.quantization else ()
    mlp_unit = math.lcm(_INT8_GROUP, *(scheme.block[1] for scheme in schemes if scheme.block))
    return [
        Shard(
            stage=stage,
            tensor_rank=rank,
            tensor_size=tensor_size,
            layers=layers,
            vocabulary=vocabulary,
            embeds=stage == 0 or model.per_layer_input_size > 0,
            mlp_unit=mlp_unit,
        )
        for stage, layers in enumerate(_split_layers(model, pipeline_size))
        for rank, vocabulary in enumerate(_split(range(model.vocab_size), tensor_size))
    ]


def _split_layers(model: ModelConfig, stages: int) -> list[range]:
    """The earlier stages take the spare layers, since the last has the output head to compute."""
    layers = range(model.num_layers)
    # Layers that share keys and values all lie in the last stage.
    sources = [layer.kv_source for layer in model.layers]
    together = min((source for source in sources if source is not None), default=layers[-1])
    if stages > together + 1:
        raise StartupError(
            f"--pipeline-parallel-size {stages} is more than the {together + 1} stages that this "
            f"model's {len(layers)} layers can form; lower it."
        )
    runs = _split(layers, stages)
    if runs[-1].start <= together:
        return runs
    return [*_split(layers[:together], stages - 1), layers[together:]]


def _split(whole: range, parts: int) -> list[range]:
    """Consecutive runs whose lengths differ by at most one, the longer first."""
    size, spare = divmod(len(whole), parts)
    edges = accumulate((size + (part < spare) for part in range(parts)), initial=0)
    return [whole[start:stop] for start, stop in pairwise(edges)]


def _split_heads(heads: int, kv_heads: int, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads. Its query heads always share its KV heads evenly."""
    sharing = heads // kv_heads
    if ranks <= kv_heads:
        runs = _split(range(kv_heads), ranks)
        return [(range(run.start * sharing, run.stop * sharing), run) for run in runs]
    return [
        (own, range(kv_head, kv_head + 1))
        for kv_head, holders in enumerate(_split(range(ranks), kv_heads))
        for own in _split(range(kv_head * sharing, (kv_head + 1) * sharing), len(holders))
    ]
