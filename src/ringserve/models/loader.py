"""Hands a checkpoint's tensors to a backend, a few at a time, under the decoder's names."""

import numpy as np

from ringserve.backends.protocol import (
    Backend,
    HostExpert,
    Router,
    Weight,
)
from ringserve.models.attention_loader import load_attention
from ringserve.models.config import ModelConfig
from ringserve.models.decoder import Decoder, Layer, Peers
from ringserve.models.latent_attention import load_latent_attention
from ringserve.models.layer_config import (
    AttentionConfig,
    LatentAttentionConfig,
    LayerConfig,
    MoeConfig,
)
from ringserve.models.layers import (
    FeedForward,
    Mixer,
    Mlp,
    Moe,
    MoeBesideMlp,
    Norm,
    Output,
    PerLayerEmbedding,
)
from ringserve.models.recurrent_config import DeltaNetConfig, ShortConvConfig
from ringserve.models.recurrent_loader import load_delta_net, load_short_conv
from ringserve.models.shard_loader import Floats, ShardLoader, cut
from ringserve.models.sharding import Shard, plan_shards
from ringserve.models.weights import ALL, EMBEDDING, HEAD, WeightSource
from ringserve.progress import progress_bar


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


class _Loader(ShardLoader):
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
        super().__init__(config, source, backend, shard)
        self._all_reduce = peers.all_reduce
        self._eps = config.norm_eps / config.residual_scale**2

    def table(self, name: str, width: int, columns: slice = ALL) -> Weight:
        vocab_size, own = self.config.vocab_size, self.shard.vocabulary
        parts = [self.source.read(name, vocab_size, width, rows=cut(own), columns=columns)]
        if len(own) < vocab_size:  # a last row of zeros stands for every token of another rank
            parts.append(np.zeros_like(parts[0][:1]))
        return self.backend.load_linear(parts)

    def head(self, embedding: Weight | None) -> Weight:
        if self.config.tied_embeddings:
            return self.table(EMBEDDING, self.hidden) if embedding is None else embedding
        head = HEAD, self.config.vocab_size, cut(self.shard.vocabulary)
        return self.backend.load_linear(*self.by_outputs([head]))

    def norm(self, name: str, factor: float = 1.0) -> Norm:
        return Norm(self.norm_weight(name, self.hidden, factor), self._eps)

    def layer(self, number: int) -> Layer:
        prefix, sandwich = f"model.layers.{number}", self.family.sandwich_norms
        # This name means the MLP's input norm, unless attention has an output norm of its own.
        middle_norm = self.norm(f"{prefix}.post_attention_layernorm")
        return Layer(
            mixer_norm=self.norm(f"{prefix}.input_layernorm"),
            mixer=self._mixer(number, Output(self._all_reduce, middle_norm if sandwich else None)),
            feed_forward_norm=(
                self.norm(f"{prefix}.pre_feedforward_layernorm") if sandwich else middle_norm
            ),
            feed_forward=self._feed_forward(prefix, self.config.layers[number]),
            per_layer_embedding=(
                self._per_layer_embedding(prefix, number)
                if self.config.per_layer_input_size
                else None
            ),
            scalar=(
                self.floats(f"{prefix}.layer_scalar", 1).item()
                if self.family.layer_scalars
                else None
            ),
        )

    def _mixer(self, number: int, output: Output) -> Mixer:
        match self.config.layers[number].mixer:
            case LatentAttentionConfig() as latent:
                return load_latent_attention(self, number, latent, output)
            case AttentionConfig() as attention:
                return load_attention(self, number, attention, output)
            case ShortConvConfig() as conv:
                return load_short_conv(self, number, conv, output)
            case DeltaNetConfig() as delta_net:
                return load_delta_net(self, number, delta_net, output)

    def _feed_forward(self, prefix: str, config: LayerConfig) -> FeedForward:
        sandwich = self.family.sandwich_norms
        norm = self.norm(f"{prefix}.post_feedforward_layernorm") if sandwich else None
        output = Output(self._all_reduce, norm)
        if config.moe is None:
            return self._mlp(f"{prefix}.mlp", config.mlp_size, output)
        if norm is not None and self.family.experts_beside_mlp:
            return self._moe_beside_mlp(prefix, config.mlp_size, config.moe, norm)
        scales = np.full(config.moe.num_experts, config.moe.scale, np.float32)
        return Moe(
            router=self._router(prefix, config.moe, scales),
            experts=self._experts(prefix, config.moe),
            activation=config.moe.gating or self.config.activation,
            shared=self._shared_experts(prefix, config.mlp_size, config.moe.shared_gate),
            output=output,
        )

    def _shared_experts(self, prefix: str, size: int, has_gate: bool) -> FeedForward | None:
        name, backend = f"{prefix}.mlp.shared_experts", self.backend
        if not has_gate:
            return self._mlp(name, size, Output(None)) if size else None
        # An MLP under a sigmoid gate is a layer whose router has one expert to choose from.
        gate = self.source.read(f"{prefix}.mlp.shared_expert_gate.weight", 1, self.hidden)
        return Moe(
            router=Router(
                weight=backend.load_router(gate),
                top_k=1,
                scoring="sigmoid",
                renormalize=False,
                expert_scales=backend.load_vector(np.ones(1, np.float32)),
            ),
            experts=backend.load_experts(1, lambda _: self._read_mlp(name, size, biases=False)),
            activation=self.config.activation,
            shared=None,
            output=Output(None),
        )

    def _moe_beside_mlp(
        self, prefix: str, mlp_size: int, moe: MoeConfig, output_norm: Norm
    ) -> MoeBesideMlp:
        def output(suffix: int) -> Output:
            norm = self.norm(f"{prefix}.post_feedforward_layernorm_{suffix}")
            return Output(self._all_reduce, norm)

        router_scale = self.floats(f"{prefix}.router.scale", self.hidden) * self.hidden**-0.5
        expert_scales = self.floats(f"{prefix}.router.per_expert_scale", moe.num_experts)
        return MoeBesideMlp(
            mlp=self._mlp(f"{prefix}.mlp", mlp_size, output(1)),
            router_norm=Norm(self.backend.load_vector(router_scale), self._eps),
            router=self._router(prefix, moe, expert_scales),
            experts_norm=self.norm(f"{prefix}.pre_feedforward_layernorm_2"),
            experts=self._experts(prefix, moe),
            experts_output=output(2),
            output_norm=output_norm,
        )

    def _mlp(self, prefix: str, size: int, output: Output) -> Mlp:
        mlp = self._read_mlp(prefix, size, biases=False)
        return Mlp(
            gate_up=self.backend.load_gated(mlp.gate, mlp.up),
            down=self.backend.load_linear([mlp.down]),
            activation=self.config.activation,
            output=output,
        )

    def _router(self, prefix: str, moe: MoeConfig, expert_scales: Floats) -> Router:
        name, count, backend = f"{prefix}.mlp.gate", moe.num_experts, self.backend
        bias = self.floats(f"{name}.bias", count) if self.family.expert_biases else None
        weight = self.source.read(f"{name}.weight", count, self.hidden)
        return Router(
            weight=backend.load_router(weight, bias),
            top_k=moe.top_k,
            scoring=moe.scoring,
            renormalize=moe.renormalize,
            expert_scales=backend.load_vector(expert_scales),
            selection_bias=(
                backend.load_vector(self.floats(f"{name}.e_score_correction_bias", count))
                if moe.selection_bias
                else None
            ),
            num_groups=moe.num_groups,
            top_groups=moe.top_groups,
            group_experts=moe.group_experts,
        )

    def _experts(self, prefix: str, moe: MoeConfig) -> Weight:
        def read(number: int) -> HostExpert:
            name = f"{prefix}.mlp.experts.{number}"
            return self._read_mlp(name, moe.intermediate_size, self.family.expert_biases)

        return self.backend.load_experts(moe.num_experts, read)

    def _read_mlp(self, prefix: str, size: int, biases: bool) -> HostExpert:
        own = cut(self.shard.mlp(size))
        inward = [(f"{prefix}.{name}", size, own) for name in ("gate_proj", "up_proj")]
        (gate, up), gate_up_bias = self.by_outputs(inward, biases)
        down, down_bias = self.by_inputs(f"{prefix}.down_proj", size, own, biases)
        return HostExpert(
            gate=gate, up=up, down=down, gate_up_bias=gate_up_bias, down_bias=down_bias
        )

    def _per_layer_embedding(self, prefix: str, number: int) -> PerLayerEmbedding:
        """The checkpoint holds all layers' tables, and all their projections, side by side."""
        size, hidden, matrix = self.config.per_layer_input_size, self.hidden, self.source.matrix
        width, own = size * self.config.num_layers, cut(range(number, number + 1), size)
        load = self.backend.load_linear
        return PerLayerEmbedding(
            table=self.table("model.embed_tokens_per_layer.weight", width, own),
            table_scale=size**0.5,
            table_output=Output(self._all_reduce),
            context=load([matrix("model.per_layer_model_projection", width, hidden, rows=own)]),
            # The projection's factor of hidden^-0.5 shows only in this norm's eps.
            context_norm=Norm(
                self.norm_weight("model.per_layer_projection_norm", size), self._eps * hidden
            ),
            gate=load([matrix(f"{prefix}.per_layer_input_gate", size, hidden)]),
            activation=self.config.activation,
            projection=load([matrix(f"{prefix}.per_layer_projection", hidden, size)]),
            output_norm=self.norm(f"{prefix}.post_per_layer_input_norm"),
        )
