"""Hands a checkpoint's tensors to a backend, a few at a time, under the decoder's names."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from ringserve.backends.protocol import (
    AttentionLayer,
    Backend,
    HostExpert,
    HostMatrix,
    Router,
    Weight,
)
from ringserve.models.config import ModelConfig
from ringserve.models.decoder import Decoder, Layer, Peers
from ringserve.models.fp8 import fuse
from ringserve.models.layer_config import LayerConfig, MoeConfig
from ringserve.models.layers import (
    Attention,
    FeedForward,
    Mlp,
    Moe,
    MoeBesideMlp,
    Norm,
    Output,
    PerLayerEmbedding,
)
from ringserve.models.sharding import Shard, plan_shards
from ringserve.models.weights import ALL, EMBEDDING, HEAD, WeightSource
from ringserve.progress import progress_bar

_Floats = npt.NDArray[np.float32]


def load_decoder(
    config: ModelConfig,
    source: WeightSource,
    backend: Backend,
    shard: Shard | None = None,
    peers: Peers | None = None,
    *,
    progress: bool,
) -> Decoder:
    """Load one rank's shard, or without one the whole model."""
    shard, peers = shard or plan_shards(config)[0], peers or Peers()
    loader = _Loader(config, source, backend, shard, peers)
    layers = []
    embedding = head = None
    with progress_bar("Loading weights", len(shard.layers), progress) as advance:
        # The largest tensors go first, so that their temporary copies do not raise peak memory.
        if shard.embeds:
            embedding = loader.table(EMBEDDING, config.hidden_size)
        if config.num_layers - 1 in shard.layers:
            head = loader.head(embedding)
        for number in shard.layers:
            layers.append(loader.layer(number))
            advance(1)
    return Decoder(
        config=config,
        peers=peers,
        embedding=embedding,
        embedding_scale=config.embedding_scale / config.residual_scale,
        layers=layers,
        final_norm=loader.norm("model.norm", config.logit_scale),
        head=head,
    )


class _Loader:
    """Constant factors are folded into float32 vectors, so that they cost a step nothing.

    One that multiplies whatever joins the residual is divided out of the embedding instead. The
    residual is then too large by that factor throughout, which a norm undoes if its eps follows.
    """

    def __init__(
        self,
        config: ModelConfig,
        source: WeightSource,
        backend: Backend,
        shard: Shard,
        peers: Peers,
    ) -> None:
        self._config, self._family, self._hidden = config, config.family, config.hidden_size
        self._source = source
        self._backend = backend
        self._shard = shard
        self._all_reduce = peers.all_reduce
        self._eps = config.norm_eps / config.residual_scale**2

    def table(self, name: str, width: int, columns: slice = ALL) -> Weight:
        vocab_size, own = self._config.vocab_size, self._shard.vocabulary
        parts = [self._source.read(name, vocab_size, width, rows=_cut(own), columns=columns)]
        if len(own) < vocab_size:  # a last row of zeros stands for every token of another rank
            parts.append(np.zeros_like(parts[0][:1]))
        return self._backend.load_linear(parts)

    def head(self, embedding: Weight | None) -> Weight:
        if self._config.tied_embeddings:
            return self.table(EMBEDDING, self._hidden) if embedding is None else embedding
        head = HEAD, self._config.vocab_size, _cut(self._shard.vocabulary)
        return self._backend.load_linear(*self._by_outputs([head]))

    def norm(self, name: str, factor: float = 1.0) -> Norm:
        return Norm(self._norm_weight(name, self._hidden, factor), self._eps)

    def layer(self, number: int) -> Layer:
        prefix, sandwich = f"model.layers.{number}", self._family.sandwich_norms
        # This name means the MLP's input norm, unless attention has an output norm of its own.
        middle_norm = self.norm(f"{prefix}.post_attention_layernorm")
        return Layer(
            mixer_norm=self.norm(f"{prefix}.input_layernorm"),
            mixer=self._attention(f"{prefix}.self_attn", number, middle_norm if sandwich else None),
            feed_forward_norm=(
                self.norm(f"{prefix}.pre_feedforward_layernorm") if sandwich else middle_norm
            ),
            feed_forward=self._feed_forward(prefix, self._config.layers[number]),
            per_layer_embedding=(
                self._per_layer_embedding(prefix, number)
                if self._config.per_layer_input_size
                else None
            ),
            scalar=(
                self._floats(f"{prefix}.layer_scalar", 1).item()
                if self._family.layer_scalars
                else None
            ),
        )

    def _attention(self, prefix: str, number: int, output_norm: Norm | None) -> Attention:
        config = self._config.layers[number].attention
        heads, kv_heads = self._shard.heads(config)
        size = config.head_size
        projections = [(f"{prefix}.q_proj", config.num_heads * size, _cut(heads, size))]
        if config.kv_source is None:
            projections += [
                (f"{prefix}.{name}", config.num_kv_heads * size, _cut(kv_heads, size))
                for name in ("k_proj", "k_proj" if config.keys_as_values else "v_proj")
            ]
        matrix, bias = self._by_inputs(f"{prefix}.o_proj", *projections[0][1:], config.output_bias)
        return Attention(
            qkv=self._backend.load_linear(*self._by_outputs(projections, config.qkv_bias)),
            layer=self._attention_layer(prefix, number, heads),
            projection=self._backend.load_linear([matrix], bias),
            output=Output(self._all_reduce, output_norm),
        )

    def _attention_layer(self, prefix: str, number: int, heads: range) -> AttentionLayer:
        config, groups = self._config.layers[number].attention, self._config.groups
        size, stores = config.head_size, config.kv_source is None
        owner = number if config.kv_source is None else config.kv_source
        group = next(i for i, group in enumerate(groups) if owner in group.layers)
        key_scale, value_scale = self._source.cache_scales(f"model.layers.{owner}.self_attn")
        vectors = {}
        if config.head_norms:
            vectors["query_norm"] = self._norm_weight(f"{prefix}.q_norm", size)
        if config.head_norms and stores:
            vectors["key_norm"] = self._norm_weight(f"{prefix}.k_norm", size)
        if self._family.value_norm and stores:
            vectors["value_norm"] = self._backend.load_vector(np.ones(size, np.float32))
        if self._family.sink_logits:
            sinks = self._floats(f"{prefix}.sinks", config.num_heads, rows=_cut(heads))
            vectors["sink_logits"] = self._backend.load_vector(sinks)
        return AttentionLayer(
            group=group,
            index=self._shard.layers_of(groups[group]).index(owner),
            num_heads=len(heads),
            scale=config.scale,
            soft_cap=config.soft_cap,
            window=config.window,
            norm_eps=self._config.norm_eps,
            key_scale=key_scale,
            value_scale=value_scale,
            uses_rope=config.uses_rope,
            shares_kv=not stores,
            **vectors,
        )

    def _feed_forward(self, prefix: str, config: LayerConfig) -> FeedForward:
        sandwich = self._family.sandwich_norms
        norm = self.norm(f"{prefix}.post_feedforward_layernorm") if sandwich else None
        output = Output(self._all_reduce, norm)
        if config.moe is None:
            return self._mlp(f"{prefix}.mlp", config.mlp_size, output)
        if norm is not None and self._family.experts_beside_mlp:
            return self._moe_beside_mlp(prefix, config.mlp_size, config.moe, norm)
        scales = np.full(config.moe.num_experts, config.moe.scale, np.float32)
        return Moe(
            router=self._router(prefix, config.moe, scales),
            experts=self._experts(prefix, config.moe),
            activation=config.moe.gating or self._config.activation,
            shared=(
                self._mlp(f"{prefix}.mlp.shared_experts", config.mlp_size, Output(None))
                if config.mlp_size
                else None
            ),
            output=output,
        )

    def _moe_beside_mlp(
        self, prefix: str, mlp_size: int, moe: MoeConfig, output_norm: Norm
    ) -> MoeBesideMlp:
        def output(suffix: int) -> Output:
            norm = self.norm(f"{prefix}.post_feedforward_layernorm_{suffix}")
            return Output(self._all_reduce, norm)

        router_scale = self._floats(f"{prefix}.router.scale", self._hidden) * self._hidden**-0.5
        expert_scales = self._floats(f"{prefix}.router.per_expert_scale", moe.num_experts)
        return MoeBesideMlp(
            mlp=self._mlp(f"{prefix}.mlp", mlp_size, output(1)),
            router_norm=Norm(self._backend.load_vector(router_scale), self._eps),
            router=self._router(prefix, moe, expert_scales),
            experts_norm=self.norm(f"{prefix}.pre_feedforward_layernorm_2"),
            experts=self._experts(prefix, moe),
            experts_output=output(2),
            output_norm=output_norm,
        )

    def _mlp(self, prefix: str, size: int, output: Output) -> Mlp:
        mlp = self._read_mlp(prefix, size, biases=False)
        return Mlp(
            gate_up=self._backend.load_gated(mlp.gate, mlp.up),
            down=self._backend.load_linear([mlp.down]),
            activation=self._config.activation,
            output=output,
        )

    def _router(self, prefix: str, moe: MoeConfig, expert_scales: _Floats) -> Router:
        name, count, backend = f"{prefix}.mlp.gate", moe.num_experts, self._backend
        bias = self._floats(f"{name}.bias", count) if self._family.expert_biases else None
        weight = self._source.read(f"{name}.weight", count, self._hidden)
        return Router(
            weight=backend.load_router(weight, bias),
            top_k=moe.top_k,
            scoring=moe.scoring,
            renormalize=moe.renormalize,
            expert_scales=backend.load_vector(expert_scales),
            selection_bias=(
                backend.load_vector(self._floats(f"{name}.e_score_correction_bias", count))
                if moe.selection_bias
                else None
            ),
            num_groups=moe.num_groups,
            top_groups=moe.top_groups,
        )

    def _experts(self, prefix: str, moe: MoeConfig) -> Weight:
        def read(number: int) -> HostExpert:
            name = f"{prefix}.mlp.experts.{number}"
            return self._read_mlp(name, moe.intermediate_size, self._family.expert_biases)

        return self._backend.load_experts(moe.num_experts, read)

    def _read_mlp(self, prefix: str, size: int, biases: bool) -> HostExpert:
        own = _cut(self._shard.mlp(size))
        inward = [(f"{prefix}.{name}", size, own) for name in ("gate_proj", "up_proj")]
        (gate, up), gate_up_bias = self._by_outputs(inward, biases)
        down, down_bias = self._by_inputs(f"{prefix}.down_proj", size, own, biases)
        return HostExpert(
            gate=gate, up=up, down=down, gate_up_bias=gate_up_bias, down_bias=down_bias
        )

    def _per_layer_embedding(self, prefix: str, number: int) -> PerLayerEmbedding:
        """The checkpoint holds all layers' tables, and all their projections, side by side."""
        size, hidden, matrix = self._config.per_layer_input_size, self._hidden, self._source.matrix
        width, own = size * self._config.num_layers, _cut(range(number, number + 1), size)
        load = self._backend.load_linear
        return PerLayerEmbedding(
            table=self.table("model.embed_tokens_per_layer.weight", width, own),
            table_scale=size**0.5,
            table_output=Output(self._all_reduce),
            context=load([matrix("model.per_layer_model_projection", width, hidden, rows=own)]),
            # The projection's factor of hidden^-0.5 shows only in this norm's eps.
            context_norm=Norm(
                self._norm_weight("model.per_layer_projection_norm", size), self._eps * hidden
            ),
            gate=load([matrix(f"{prefix}.per_layer_input_gate", size, hidden)]),
            activation=self._config.activation,
            projection=load([matrix(f"{prefix}.per_layer_projection", hidden, size)]),
            output_norm=self.norm(f"{prefix}.post_per_layer_input_norm"),
        )

    def _by_outputs(
        self, outputs: list[tuple[str, int, slice]], bias: bool = False
    ) -> tuple[Sequence[HostMatrix], _Floats | None]:
        """Matrices to stack, each named with its number of outputs and this rank's run of them."""
        matrix = self._source.matrix
        parts = fuse([matrix(name, count, self._hidden, rows=own) for name, count, own in outputs])
        if not bias:
            return parts, None
        biases = [self._floats(f"{name}.bias", count, rows=own) for name, count, own in outputs]
        return parts, np.concatenate(biases)

    def _by_inputs(
        self, name: str, inputs: int, own: slice, bias: bool
    ) -> tuple[HostMatrix, _Floats | None]:
        """This rank's run of a matrix's inputs. Ranks' products are summed, so one has the bias."""
        matrix = self._source.matrix(name, self._hidden, inputs, columns=own)
        has_bias = bias and self._shard.tensor_rank == 0
        return matrix, self._floats(f"{name}.bias", self._hidden) if has_bias else None

    def _norm_weight(self, name: str, size: int, factor: float = 1.0) -> Weight:
        values = self._floats(f"{name}.weight", size) + np.float32(self._family.norm_offset)
        return self._backend.load_vector(values * np.float32(factor))

    def _floats(self, name: str, size: int, rows: slice = ALL) -> _Floats:
        return self._source.read(name, size, rows=rows).astype(np.float32)


def _cut(run: range, size: int = 1) -> slice:
    return slice(run.start * size, run.stop * size)
