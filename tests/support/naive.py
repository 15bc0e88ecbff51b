"""References that share no code with ringserve: Transformers, and StreamingLLM done naively."""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


def load_reference(folder, dtype=torch.float32):
    has_vision = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    auto = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    # Only eager attention applies Gemma 2's soft cap.
    return auto.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


@torch.no_grad()
def logprobs_of(model, token_ids):
    ids = torch.tensor(list(token_ids))
    logprobs = model(ids[None], use_cache=False).logits[0, :-1].float().log_softmax(dim=-1)
    return logprobs.gather(1, ids[1:, None])[:, 0].tolist()


def transformers_logprobs(folder, token_ids):
    """Entry i is the log-probability of token i + 1, with nothing evicted."""
    return logprobs_of(load_reference(folder), token_ids)


@torch.no_grad()
def naive_logprobs(folder, token_ids, sinks, window, visible=None):
    """Entry i is the log-probability of token i + 1 by the method of Xiao et al. (2023).

    Tokens go through Transformers' model one at a time. Keys are kept unrotated, and at every step
    those in the cache are rotated by their place in it. The cache of token t holds the sinks and
    the window, or, if `visible` is given, the earlier positions `visible(t)`; and t itself.
    """
    model = load_reference(folder)
    cache = []  # the positions that the current token sees, ascending
    for layer in model.model.layers:
        layer.self_attn.forward = _NaiveAttention(model, layer.self_attn, cache)
    logprobs = []
    for t in range(len(token_ids) - 1):
        seen = visible(t) if visible else [*range(min(sinks, t)), *range(max(t - window + 1, 0), t)]
        cache[:] = sorted({*seen, t})
        logits = model(torch.tensor([[token_ids[t]]]), use_cache=False).logits[0, 0]
        logprobs.append(logits.log_softmax(dim=-1)[token_ids[t + 1]].item())
    return logprobs


class _NaiveAttention:
    """Stands in for the forward method of one layer's attention."""

    def __init__(self, model, attention, cache):
        self.attention, self.cache, self.config = attention, cache, model.config
        self.rotary = model.model.rotary_emb
        self.apply_rope = sys.modules[type(attention).__module__].apply_rotary_pos_emb
        # Qwen and Gemma keep the window on the layer; Mistral and Phi-3 have one for all layers.
        self.own_window = getattr(
            attention, "sliding_window", getattr(self.config, "sliding_window", None)
        )
        self.keys, self.values = [], []

    def __call__(self, hidden_states, **_):
        query, key, value = self.project(hidden_states[0, 0])
        self.keys.append(key)
        self.values.append(value)

        places = list(range(len(self.cache)))
        if self.own_window:
            places = places[-self.own_window :]
        repeats = len(query) // len(key)
        keys = torch.stack([self.keys[self.cache[place]] for place in places], dim=1)
        values = torch.stack([self.values[self.cache[place]] for place in places], dim=1)
        keys = self.rotate(keys, places).repeat_interleave(repeats, dim=0)
        query = self.rotate(query[:, None], places[-1:])

        scores = query @ keys.transpose(1, 2) * self.attention.scaling
        if cap := getattr(self.config, "attn_logit_softcapping", None):
            scores = cap * torch.tanh(scores / cap)
        mixed = scores.softmax(dim=-1) @ values.repeat_interleave(repeats, dim=0)
        return self.attention.o_proj(mixed.reshape(1, 1, -1)), None

    def project(self, x):
        """Return the query, key and value, each [heads, head size]."""
        attention, heads = self.attention, self.config.num_attention_heads
        if hasattr(attention, "qkv_proj"):
            qkv = attention.qkv_proj(x)
        else:
            qkv = torch.cat([attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)])
        kv_heads = self.config.num_key_value_heads
        query, key, value = qkv.view(-1, attention.head_dim).split([heads, kv_heads, kv_heads])
        if hasattr(attention, "q_norm"):
            query, key = attention.q_norm(query), attention.k_norm(key)
        return query, key, value

    def rotate(self, x, places):
        """Rotate x [heads, places, head size]."""
        by_type = self.config.model_type == "gemma3_text"
        layer_type = [self.config.layer_types[self.attention.layer_idx]] if by_type else []
        cos, sin = self.rotary(x, torch.tensor([places]), *layer_type)
        return self.apply_rope(x[None], x[None], cos, sin)[0][0]
