"""How many parameters a model has, and what a step reads of them and of the cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ringserve.config import CacheDtype, KvCacheSpec
from ringserve.models.config import ModelConfig
from ringserve.models.formats import Formats
from ringserve.models.layer_config import AttentionConfig, LatentAttentionConfig, MixerConfig
from ringserve.models.recurrent_config import DeltaNetConfig, RecurrentConfig, ShortConvConfig
from ringserve.models.sharding import Shard, plan_shards
from ringserve.models.weights import EMBEDDING, HEAD, expected_scheme
from ringserve.step import UNBOUNDED

_INT8_BYTES = 1 + 2 / 32  # a 16-bit scale for each 32 weights
_GROUP_BYTES = {"int4": 2.5, "mxfp4": 2, "nvfp4": 2}  # a 16-bit scale, and int4's zero point
_MIXER_OUTPUTS: dict[type, str] = {
    DeltaNetConfig: "linear_attn.out_proj",
    ShortConvConfig: "conv.out_proj",
}


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """One rank's matrices. Norms and biases, a thousandth of a model at most, are left out."""

    dense: int  # in the layers, and used by every token
    experts: int  # in all routed experts
    active_experts: int  # in those that one token chooses
    head: int
    tables: int  # embeddings that are not also the head; a step reads only its own rows

    @classmethod
    def of(
        cls,
        model: ModelConfig,
        shard: Shard | None = None,
        size: Callable[[str], float] = lambda module: 1,
    ) -> "Parameters":
        """With `size`, a parameter counts for that much. One module speaks for each part."""
        shard = shard or plan_shards(model)[0]
        hidden, per_layer = model.hidden_size, model.per_layer_input_size
        dense = experts = active_experts = 0
        for number in shard.layers:
            layer, prefix = model.layers[number], f"model.layers.{number}"
            mixer, moe = _mixer_parameters(layer.mixer, hidden, shard), layer.moe
            mlp = (
                "mlp" if model.family.experts_beside_mlp or not layer.moe else "mlp.shared_experts"
            )
            for count, module in (
                (mixer, _MIXER_OUTPUTS.get(type(layer.mixer), "self_attn.o_proj")),
                (3 * hidden * len(shard.mlp(layer.mlp_size)), f"{mlp}.down_proj"),
                (3 * hidden * per_layer, "per_layer_projection"),
                (hidden * (moe.num_experts + moe.shared_gate) if moe else 0, "mlp.gate"),
            ):
                dense += round(count * size(f"{prefix}.{module}"))
            dense += round(_head_parameters(layer.mixer, shard) * size(EMBEDDING))
            if moe:
                expert = 3 * hidden * len(shard.mlp(moe.intermediate_size))
                expert = round(expert * size(f"{prefix}.mlp.experts.0.down_proj"))
                experts += expert * moe.num_experts
                active_experts += expert * moe.top_k
        table, last = len(shard.vocabulary) * hidden, shard.layers.stop == model.num_layers
        own_embedding = shard.embeds and not (last and model.tied_embeddings)
        tables = table * own_embedding + len(shard.vocabulary) * len(shard.layers) * per_layer
        return cls(
            dense=dense,
            experts=experts,
            active_experts=active_experts,
            head=round(table * last * size(EMBEDDING if model.tied_embeddings else HEAD)),
            tables=round(tables * size(EMBEDDING)),
        )

    @property
    def total(self) -> int:
        return self.dense + self.experts + self.head + self.tables

    @property
    def total_active(self) -> int:
        """All but the experts that a token does not choose, as model cards count."""
        return self.total - self.experts + self.active_experts

    @property
    def active(self) -> int:
        """In the layers, for one token."""
        return self.dense + self.active_experts

    def read_by(self, tokens: float) -> float:
        """In the layers, for a step whose tokens choose their experts evenly and independently."""
        unchosen = 1 - self.active_experts / (self.experts or 1)
        return float(self.dense + self.experts * (1 - unchosen ** max(tokens, 1)))


def weight_bytes(model: ModelConfig, formats: Formats, shard: Shard | None = None) -> Parameters:
    """The bytes of each part, as the cpu backend holds them. A checkpoint may mix formats."""
    plain = _INT8_BYTES if formats.quantization else 4 if formats.dtype == "float32" else 2

    def size(module: str) -> float:
        if module.endswith(".mlp.gate"):  # a router stays in float32
            return 4
        scheme = None if module == EMBEDDING else expected_scheme(model, formats.weights, module)
        if scheme is None:
            return plain
        if scheme.format == "fp8":
            return 1 + (4 / scheme.block[1] if scheme.block else 0)  # each row keeps its scales
        return 0.5 + (_GROUP_BYTES[scheme.format] / scheme.block[1] if scheme.block else 0)

    return Parameters.of(model, shard, size)


def _mixer_parameters(mixer: MixerConfig, hidden: int, shard: Shard) -> int:
    match mixer:
        case LatentAttentionConfig(query_rank=rank, head_size=rotary):
            heads = len(shard.heads(mixer)[0])
            queries = hidden * rank + (rank or hidden) * heads * (rotary + mixer.content_size)
            return queries + hidden * (rotary + mixer.latent_size + heads * mixer.value_size)
        case AttentionConfig():
            heads, kv_heads = map(len, shard.heads(mixer))
            own = (2 + mixer.output_gate) * heads + 2 * kv_heads * (mixer.kv_source is None)
            return hidden * own * mixer.head_size
        case ShortConvConfig():
            return (4 * hidden + mixer.taps) * len(shard.mlp(hidden))
        case DeltaNetConfig():
            heads, key_heads = map(len, shard.delta_heads(mixer))
            values = heads * mixer.value_size
            channels = 2 * key_heads * mixer.key_size + values
            return (hidden + mixer.taps) * channels + 2 * hidden * (values + heads)


def _head_parameters(mixer: MixerConfig, shard: Shard) -> int:
    """Latent attention's matrices for each head. They are held in the format of the embedding."""
    if not isinstance(mixer, LatentAttentionConfig):
        return 0
    return len(shard.heads(mixer)[0]) * (mixer.content_size + mixer.value_size) * mixer.latent_size


def key_costs(
    model: ModelConfig, dtype: CacheDtype, shards: Sequence[Shard] = ()
) -> dict[int, tuple[int, int]]:
    """The bytes and the operations that one query spends on one key, over the shards' layers.

    They are listed by the layers' own window, which bounds how many keys there are.
    """
    costs: dict[int, tuple[int, int]] = {}
    for shard in shards or plan_shards(model):
        for number in shard.layers:
            if isinstance(layer := model.layers[number].mixer, RecurrentConfig):
                continue
            heads, kv_heads = map(len, shard.heads(layer))
            spec = KvCacheSpec(
                num_layers=1,
                num_kv_heads=kv_heads,
                head_size=layer.head_size,
                latent_size=layer.latent_size,
            )
            window = layer.window or UNBOUNDED
            key_bytes, operations = costs.get(window, (0, 0))
            costs[window] = (
                key_bytes + spec.token_bytes(dtype),
                operations + 2 * heads * (spec.query_size + spec.value_size),
            )
    return costs


def state_costs(model: ModelConfig, shards: Sequence[Shard] = ()) -> tuple[int, int]:
    """The bytes of a sequence's recurrent state that a step reads, and a token's operations on it.

    A cell of DeltaNet's matrices is decayed, updated, and multiplied by a key and by a query.
    """
    specs = [spec for each in shards or plan_shards(model) if (spec := each.state(model, lag=0))]
    return sum(spec.num_bytes for spec in specs), sum(
        spec.num_layers * (2 * spec.taps * spec.channels + 7 * spec.matrix_floats) for spec in specs
    )
