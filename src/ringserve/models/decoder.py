"""The decoder that every family runs as."""

from dataclasses import dataclass

from ringserve.backends.protocol import AttentionLayer, Link, Operators, Tensor, Weight
from ringserve.models.config import ModelConfig


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Weight
    qkv: Weight
    attention: AttentionLayer
    attention_out: Weight
    attention_out_norm: Weight | None
    mlp_norm: Weight
    gate_up: Weight
    down: Weight
    mlp_out_norm: Weight | None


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
    embedding: Weight | None  # only in the first stage
    layers: list[Layer]
    final_norm: Weight
    head: Weight | None  # only in the last stage

    def forward(self, ops: Operators) -> None:
        config, eps, peers = self.config, self.config.norm_eps, self.peers
        if peers.receive:
            x = ops.exchange(peers.receive, None, config.hidden_size)
        else:
            scale = config.hidden_size**0.5 if config.family.scaled_embeddings else 1.0
            x = self._join(ops, ops.embed(self.embedding, scale))  # [tokens, hidden]
        residual = None
        for layer in self.layers:
            x, residual = ops.add_norm(x, residual, layer.attention_norm, eps)
            qkv = ops.linear(x, layer.qkv)  # [tokens, (heads + 2 * KV heads) * head size]
            queries = ops.rope_store(qkv, layer.attention)
            x = ops.attention(queries, layer.attention)  # [tokens, heads * head size]
            x = self._join(ops, ops.linear(x, layer.attention_out), layer.attention_out_norm)

            x, residual = ops.add_norm(x, residual, layer.mlp_norm, eps)
            x = ops.gated_linear(x, layer.gate_up, config.activation)  # [tokens, intermediate]
            x = self._join(ops, ops.linear(x, layer.down), layer.mlp_out_norm)
        x, residual = ops.add_norm(x, residual, self.final_norm, eps)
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

    def _join(self, ops: Operators, x: Tensor, norm: Weight | None = None) -> Tensor:
        """Sum the ranks' parts of x, and norm the sum in the families that do."""
        if self.peers.all_reduce:
            x = ops.exchange(self.peers.all_reduce, x)
        return x if norm is None else ops.add_norm(x, None, norm, self.config.norm_eps)[0]
