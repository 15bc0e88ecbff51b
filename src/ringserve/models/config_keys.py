"""Makes sure that no key of config.json changes a model's arithmetic unnoticed."""

import re

from ringserve.models.families import Family
from ringserve.models.settings import Settings

# Features that the decoder lacks, each with the value that leaves it off.
_UNSUPPORTED = {
    "mlp_bias": False,
    "use_bias": False,
    "lm_head_bias": False,
    "alibi": False,
    "clip_qkv": 0,
    "rope_interleaved": False,
    "attention_chunk_size": 0,
    "shared_expert_intermediate_size": 0,
    "moe_layer_freq": 1,
    "norm_head": False,
    "norm_softmax": False,
    "use_rmsnorm": True,
    "is_causal": True,
}
# Keys that serve training, other runtimes or other modalities, or that only repeat another key.
_HARMLESS = re.compile(
    r"""
      _.* | .*_(token_ids?|token_index|dropout|pdrop|version|coef|loss.*|dtype|implementation)
    | (vision|image|video|audio|mm|multimodal|projector|spatial|mrope|mtp|output|transformers)[_.].*
    | architectures | auto_map | model_type | dtype | use_cache | pretraining_tp | is_llama_config
    | initializer_range | router_jitter_noise | num_nextn_predict_layers | num_mtp_layers
    | unsloth_.* | task_specific_params | max_length | hidden_act | activation | type
    | max_window_layers | sliding_window | sliding_window_size | use_sliding_window
    | context_window_size | prefill_chunk_size | attention_sink_size | initial_context_length
    | experts_per_token | intermediate_size | vocab_size_per_layer_input
    | full_attn_mod | interpolate_factor | num_global_key_value_heads | topk_group
    | seq_aux | ep_size | id2label | label2id | return_dict | num_beam.* | num_return_sequences
    | temperature | top_[kp] | typical_p | (length|repetition)_penalty
    | (block|conv)_(dim.*|norm_eps|.*_init.*|use_swiglu) | num_heads | use_pos_enc
    """,
    re.VERBOSE,
)


def refuse_unsupported_keys(config: Settings, family: Family) -> None:
    for key, off in _UNSUPPORTED.items():
        if key not in family.defaults and config.get(key, off) != off:
            raise config.invalid(key, f"{str(off).lower()}: ringserve does not implement it")


def unread_keys(config: Settings) -> list[str]:
    """The keys of a model and of its RoPE that are switched on, and that nothing has asked for."""
    values = dict(config.values)
    for section in ("rope_scaling", "rope_parameters"):
        values |= config.section(section).values
    return [
        key
        for key, value in values.items()
        if value and key not in config.asked and not _HARMLESS.fullmatch(key)
    ]
