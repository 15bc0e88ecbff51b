"""The decoder that every family runs as."""

from dataclasses import dataclass

from ringserve.backends.protocol import Link, Operators, Tensor, Weight
from ringserve.models.config import ModelConfig
from ringserve.models.layers import FeedForward, Mixer, Norm, Output, PerLayerEmbedding


@dataclass(frozen=True, kw_only=True)
class Layer:
    mixer_norm: Norm
    mixer: Mixer
    feed_forward_norm: Norm
    feed_forward: FeedForward
    per_layer_embedding: PerLayerEmbedding | None = None
    scalar: float | None = None  # multiplies the residual at the layer's end


@dataclass(frozen=True, kw_only=True)
class Peers:
    """A rank's links to the others. A model in one process has none."""

    all_reduce: Link | None = None  # sums the parts that the ranks of a stage computed
    receive: Link | None = None  # from the stage before
    send: Link | None = None  # to the stage after
    gather_logits: Link | None = None  # on the rank that samples
    give_logits: Link | None = None  # on the other ranks of its stage


@dataclass(frozen=True, kw_only=True)
class Decoder:
    config: ModelConfig
    peers: Peers
    embedding: Weight | None  # in the first stage, and wherever layers have embeddings
    embedding_scale: float
    layers: list[Layer]
    final_norm: Norm
    head: Weight | None  # only in the last stage

    def forward(self, ops: Operators) -> None:
        config, peers = self.config, self.peers
        if peers.receive:
            x = ops.exchange(peers.receive, None, config.hidden_size)
        else:
            x = self._embed(ops)  # [tokens, hidden]
        embeddings = self._embed(ops) if config.per_layer_input_size else None
        residual = None
        for layer in self.layers:
            x, residual = layer.mixer_norm.of_sum(ops, x, residual)
            x = layer.mixer(ops, x)
            x, residual = layer.feed_forward_norm.of_sum(ops, x, residual)
            x = layer.feed_forward(ops, x, residual)
            if layer.per_layer_embedding:
                residual = ops.add(x, residual)
                x = layer.per_layer_embedding(ops, residual, embeddings)
            if layer.scalar is not None:
                x, residual = ops.add(x, residual, layer.scalar), None
        x, residual = self.final_norm.of_sum(ops, x, residual)
        if peers.send:
            ops.exchange(peers.send, residual)
            return
        logits = ops.linear(ops.select_rows(x), self.head)  # [logits requests, vocabulary]
        if peers.give_logits:
            ops.exchange(peers.give_logits, logits)
            return
        if peers.gather_logits:
            logits = ops.exchange(peers.gather_logits, logits, config.vocab_size)
        ops.sample(logits, config.logit_soft_cap)

    def _embed(self, ops: Operators) -> Tensor:
        return Output(self.peers.all_reduce)(ops, ops.embed(self.embedding, self.embedding_scale))
