"""A tiny checkpoint for each family and each kind of RoPE, as config.json spelled it before
Transformers 5. Transformers reads that spelling and saves its own, so each case gives both."""

import copy
import json
import shutil

from tests.support.checkpoints import TINY, tiny_checkpoint, tiny_multimodal

LONGROPE_THRESHOLD = 64
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 14}
_GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "rms_norm_eps": 0.1,  # large, so that the multipliers' effect on it shows
}
_SIGMOID = {"num_experts_per_tok": 3, "moe_intermediate_size": 32, "num_hidden_layers": 3}
GEMMA4 = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "sliding_window": 14,
    "head_dim": 16,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 5.0,
}
_LATENT = _SIGMOID | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "kv_lora_rank": 32}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 24}
_YARN = {"factor": 32.0, "original_max_position_embeddings": 256, "mscale": 1.0}


def _llama(**scaling):
    return {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": scaling}


_DELTA_NET = {
    "num_hidden_layers": 3,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}

CASES = {
    "llama2": {"model_type": "llama", "num_key_value_heads": 4},
    "llama-bias-tied": {"model_type": "llama", "attention_bias": True, "tie_word_embeddings": True},
    "llama3": _llama(
        rope_type="llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=64,
    ),
    "llama-linear": _llama(type="linear", factor=4.0),
    "llama-dynamic": _llama(type="dynamic", factor=2.0),
    "llama-yarn": _llama(type="yarn", factor=32.0, original_max_position_embeddings=256),
    "llama-yarn-tuned": _llama(
        rope_type="yarn",
        factor=32.0,
        original_max_position_embeddings=256,
        beta_fast=8.0,
        beta_slow=2.0,
        mscale=1.0,
        mscale_all_dim=0.5,
        truncate=False,
    ),
    "mistral": {"model_type": "mistral", "sliding_window": 26, "head_dim": 24},
    "mistral-no-window": {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e6},
    "qwen2": {"model_type": "qwen2", "sliding_window": 14, "use_sliding_window": False},
    "qwen2-sliding": {
        "model_type": "qwen2",
        "num_hidden_layers": 3,
        "use_sliding_window": True,
        "sliding_window": 14,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "phi3": {"model_type": "phi3", "sliding_window": 14, "partial_rotary_factor": 0.75},
    "phi3-longrope": {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": LONGROPE_THRESHOLD,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [1.5, 2.0, 4.0, 8.0, 16.0, 32.0],
        },
    },
    "gemma2": {
        "model_type": "gemma2",
        **_GEMMA,
        "num_hidden_layers": 3,
        "sliding_window": 26,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 5.0,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        **_GEMMA,
        "num_hidden_layers": 7,
        "sliding_window_pattern": 3,
        "rope_theta": 5000.0,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4": GEMMA4
    | {"global_head_dim": 512, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma4-experts": GEMMA4
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "sliding_window": 26},
    "gemma4-per-layer": GEMMA4
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": TINY["vocab_size"]}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 3, "no_rope_layer_interval": 2},
    "granite": {"model_type": "granite", **_GRANITE},
    "ministral3": {
        "model_type": "ministral3",
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 1024.0,
            "original_max_position_embeddings": 8,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.3,
        },
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4},
    "granitemoe": {"model_type": "granitemoe", **_GRANITE, "num_experts_per_tok": 3},
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 4,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    },
    "glm4-moe": {
        "model_type": "glm4_moe",
        **_SIGMOID,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "attention_bias": True,
        "routed_scaling_factor": 1.5,
    },
    "sarvam-moe": {"model_type": "sarvam_moe", **_SIGMOID, "num_experts": 8, "head_dim": 16},
    "param2moe": {
        "model_type": "param2moe",
        **_SIGMOID,
        "num_experts": 8,
        "head_dim": 16,
        "use_qkv_bias": True,
    },
    "deepseek-v2": {
        "model_type": "deepseek_v2",
        **_LATENT,
        "q_lora_rank": None,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "topk_method": "group_limited_greedy",
        "routed_scaling_factor": 2.0,
        "rope_scaling": _YARN | {"type": "yarn", "mscale_all_dim": 0.7},
    },
    "deepseek-v3": {
        "model_type": "deepseek_v3",
        **_LATENT,
        "q_lora_rank": 48,
        "n_routed_experts": 16,
        "attention_bias": True,
        "rope_interleave": False,
    },
    "sarvam-mla": {
        "model_type": "sarvam_mla",
        **_LATENT,
        "num_experts": 8,
        "head_dim": 40,
        "use_qk_norm": True,
        "rope_scaling": _YARN | {"type": "deepseek_yarn", "mscale_all_dim": 1.0},
    },
    "qwen3.5": {"model_type": "qwen3_5_text", **_DELTA_NET, "full_attention_interval": 3},
    "qwen3.5-moe": {
        "model_type": "qwen3_5_moe_text",
        **_DELTA_NET,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "lfm2": {
        "model_type": "lfm2",
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
        "block_ff_dim": 130,
        "block_multiple_of": 32,
        "norm_eps": 0.01,
        "conv_bias": True,
    },
    "lfm2-moe": {
        "model_type": "lfm2_moe",
        **_SIGMOID,
        "layer_types": ["conv", "full_attention", "conv"],
        "conv_L_cache": 4,
        "num_dense_layers": 1,
        "num_experts": 8,
        "routed_scaling_factor": 1.5,
    },
    "gpt-oss": {
        "model_type": "gpt_oss",
        "intermediate_size": 64,  # as wide as the model, as in the real ones
        "head_dim": 16,
        "sliding_window": 14,
        "num_local_experts": 8,
        "swiglu_limit": 1.5,
    },
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "image_size": 32}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 64, "deepstack_visual_indexes": []}
_QWEN_TEXT = {
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
}
MULTIMODAL = {
    "gemma3": ({"head_dim": 16, "sliding_window": 14, "sliding_window_pattern": 2}, _TOWER),
    "gemma4": (GEMMA4, _TOWER | {"num_key_value_heads": 2, "head_dim": 8}),
    "mistral3": (CASES["ministral3"], _TOWER | {"model_type": "pixtral"}),
    "qwen2_5_vl": (_QWEN_TEXT, _QWEN_TOWER),
    "qwen3_5": (_DELTA_NET | {"full_attention_interval": 2}, _QWEN_TOWER),
    "qwen3_vl": (_QWEN_TEXT, _QWEN_TOWER),
    "qwen3_vl_moe": (_QWEN_TEXT | {"num_experts": 8, "moe_intermediate_size": 32}, _QWEN_TOWER),
}


def save_multimodal(folder, family):
    text, tower = copy.deepcopy(MULTIMODAL[family])
    return tiny_multimodal(folder, family, text, vision_config=tower)


def save_tiny(folder, name):
    case = copy.deepcopy(CASES[name])  # Transformers edits the dictionaries that it gets
    return tiny_checkpoint(folder, case.pop("model_type"), **case)


def save_case(root, name):
    """Save the case in `root`/old and `root`/new."""
    save_tiny(root / "new", name)
    assert "rope_parameters" in (root / "new" / "config.json").read_text()
    shutil.copytree(root / "new", root / "old")
    config = TINY | CASES[name] | {"torch_dtype": "float32"}
    (root / "old" / "config.json").write_text(json.dumps(config))
    return root
