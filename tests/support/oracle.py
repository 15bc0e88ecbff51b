"""Any of Transformers' models on a ring, in one forward pass. It shares no code with ringserve."""

import torch
from transformers import AttentionInterface

from tests.support.naive import load_reference, logprobs_of


def ring_logprobs(model, token_ids, sinks, window):
    """Entry i is the log-probability of token i + 1. `model` is a folder or a loaded model."""
    model = model if isinstance(model, torch.nn.Module) else load_reference(model)
    decoder = model.get_decoder()
    AttentionInterface.register("ring", _RingAttention(decoder, sinks, window))
    decoder.config._attn_implementation = "ring"
    try:
        return logprobs_of(model, token_ids)
    finally:
        decoder.config._attn_implementation = "eager"


class _RingAttention:
    """Masks to the sinks and the window, and turns each query back to meet the sinks."""

    def __init__(self, decoder, sinks, window):
        self.config, self.rotary = decoder.config, decoder.rotary_emb
        self.sinks, self.window = sinks, window

    def __call__(self, layer, query, key, value, _mask, scaling, sliding_window=None, **extra):
        t = torch.arange(query.shape[2])
        place = t.clamp(max=self.sinks + self.window - 1)  # in the cache
        repeats = query.shape[1] // key.shape[1]
        key, value = (x.repeat_interleave(repeats, dim=1).float() for x in (key, value))
        scaled = query.float() * scaling * (self.query_scale(place) / self.query_scale(t))[:, None]

        is_sink = t < self.sinks
        turned = self.turn(layer, scaled, place - t)
        scores = torch.where(is_sink, turned @ key.mT, scaled @ key.mT)
        if cap := extra.get("softcap"):
            scores = cap * torch.tanh(scores / cap)
        distance = torch.where(is_sink, place[:, None], t[:, None]) - t
        visible = (distance >= 0) & (is_sink | (distance < self.window))
        visible &= distance < (sliding_window or len(t))
        scores = scores.masked_fill(~visible, -torch.inf)
        if hasattr(layer, "sinks"):  # gpt-oss's sink logits
            scores = torch.cat([scores, layer.sinks.view(1, -1, 1, 1).expand(1, -1, len(t), 1)], -1)
        mixed = scores.softmax(dim=-1)[..., : len(t)] @ value
        return mixed.transpose(1, 2).to(query.dtype), None

    def turn(self, layer, query, by):
        if not getattr(layer, "use_rope", True):
            return query
        frequencies = getattr(self.rotary, "inv_freq", None)
        if frequencies is None:
            kind = self.config.layer_types[layer.layer_idx]
            frequencies = getattr(self.rotary, f"{kind}_inv_freq")
        angles, half = by[:, None] * frequencies.double(), len(frequencies)
        cos, sin = angles.cos().float(), angles.sin().float()
        first = getattr(layer, "qk_nope_head_dim", 0)  # latent attention turns a head's last part
        low, high = first + torch.arange(2 * half).view(2, half)
        if self.config.model_type == "deepseek_v2":  # it alone leaves its pairs side by side
            low, high = first + torch.arange(2 * half).view(half, 2).T
        turned = query.clone()
        turned[..., low] = query[..., low] * cos - query[..., high] * sin
        turned[..., high] = query[..., high] * cos + query[..., low] * sin
        return turned

    def query_scale(self, positions):
        """Ministral 3's. The model has applied it for the token's position in the text."""
        rope = self.config.rope_parameters
        period = rope.get("original_max_position_embeddings", 1)
        return 1 + rope.get("llama_4_scaling_beta", 0) * torch.log1p(positions // period)
