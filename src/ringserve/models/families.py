"""How the model families differ. To add one, add an entry to FAMILIES."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Family:
    # What config.json means when it leaves a key out. Keys that only some families have, such as
    # `use_qk_norm` or Granite's multipliers, count only in the families that list them here.
    defaults: dict[str, Any] = field(default_factory=dict)
    # Parts of the checkpoint's tensor names, and the loader's words for them.
    renames: dict[str, str] = field(default_factory=dict)
    # Its own spellings of config.json's keys. They outrank the usual ones.
    key_aliases: dict[str, str] = field(default_factory=dict)

    # Which layers have a sliding window, unless `layer_types` lists them: none, all, those from
    # `max_window_layers` on, all but every `sliding_window_pattern`-th, or those without RoPE.
    sliding: Literal["none", "all", "upper", "pattern", "no_rope"] = "none"
    last_layer_is_full: bool = False
    qkv_bias: bool = False  # always, whatever `attention_bias` says
    output_bias: bool = True  # `attention_bias` covers the output projection too
    head_norms: bool = False  # an RMS norm over each query and key head
    value_norm: bool = False  # and one without weights over each value head
    attention_scale: float | None = None  # None: from the head size or config.json
    sink_logits: bool = False
    # What `layer_types` calls the layers that do not attend: Gated DeltaNet, or a convolution.
    recurrent: Literal["linear_attention", "conv"] | None = None

    routing: Literal["softmax", "sigmoid"] | None = None  # None: the family has no experts
    expert_biases: bool = False  # in the router and in each expert's matrices
    interleaved_gate_up: bool = False  # a fused matrix alternates gate and up rows
    experts_beside_mlp: bool = False  # a layer has both, each between norms of its own

    sandwich_norms: bool = False  # attention and MLP are normed on the way out as well
    norm_offset: float = 0.0  # added to every norm's weight
    scaled_embeddings: bool = False  # times the square root of the hidden size
    layer_scalars: bool = False  # each layer ends by scaling the residual

    default_rope: dict[str, Any] = field(default_factory=dict)  # if config.json states no scaling
    rope_aliases: dict[str, str] = field(default_factory=dict)
    linear_rope_extends: bool = True  # max_position_embeddings is the length before scaling

    def but(self, defaults: dict[str, Any], **changes: Any) -> "Family":
        """A relative of this family, with more or other defaults."""
        return replace(self, defaults=self.defaults | defaults, **changes)


_LLAMA = Family(defaults={"max_position_embeddings": 2048})
_MISTRAL = Family(
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    sliding="all",
)
_QWEN = Family(
    defaults={
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    sliding="upper",
)
_QWEN2 = _QWEN.but({}, qkv_bias=True)
_QWEN3 = _QWEN.but({"head_dim": 128}, head_norms=True)
_QWEN3_MOE = _QWEN.but(
    {
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
    },
    sliding="all",
    head_norms=True,
    routing="softmax",
)
_QWEN3_VL = {"max_position_embeddings": 128000, "rope_theta": 5e5}
_GRANITE = _LLAMA.but(
    {
        "embedding_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
    }
)
_GEMMA = Family(
    defaults={
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
    },
    sliding="pattern",
    sandwich_norms=True,
    norm_offset=1.0,
    scaled_embeddings=True,
)
_GLM4_MOE = Family(
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "use_qk_norm": False,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
    },
    output_bias=False,
    routing="sigmoid",
)
_SARVAM_MOE = _GLM4_MOE.but(
    {
        "num_key_value_heads": 4,
        "head_dim": 64,
        "rms_norm_eps": 1e-6,
        "rope_theta": 8e6,
        "partial_rotary_factor": 1.0,
        "use_qk_norm": True,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1024,
        "routed_scaling_factor": 2.5,
    },
    renames={
        ".word_embeddings.": ".embed_tokens.",
        ".attention.": ".self_attn.",
        ".query_key_value.": ".qkv_proj.",
        ".dense.": ".o_proj.",
        ".query_layernorm.": ".q_norm.",
        ".key_layernorm.": ".k_norm.",
        ".expert_bias": ".e_score_correction_bias",
    },
)
_DEEPSEEK_V2 = Family(
    defaults={
        "max_position_embeddings": 2048,
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "num_experts": 64,
        "n_shared_experts": 2,
        "moe_intermediate_size": 1407,
        "topk_method": "greedy",
        "norm_topk_prob": False,
    },
    routing="softmax",
    rope_aliases={"deepseek_yarn": "yarn"},
)
_DEEPSEEK_V3 = _DEEPSEEK_V2.but(
    {
        "max_position_embeddings": 4096,
        "rope_interleave": True,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "moe_intermediate_size": 2048,
        "first_k_dense_replace": 3,
        "topk_method": "noaux_tc",
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
    routing="sigmoid",
)
_QWEN3_5 = Family(
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "attn_output_gate": True,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    renames={".shared_expert.": ".shared_experts."},
    head_norms=True,
    recurrent="linear_attention",
    norm_offset=1.0,
)
_LFM2 = Family(
    defaults={
        "max_position_embeddings": 128000,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "conv_L_cache": 3,
        "tie_word_embeddings": True,
    },
    renames={
        ".embedding_norm.": ".norm.",
        ".operator_norm.": ".input_layernorm.",
        ".ffn_norm.": ".post_attention_layernorm.",
        ".self_attn.out_proj.": ".self_attn.o_proj.",
        ".q_layernorm.": ".q_norm.",
        ".k_layernorm.": ".k_norm.",
        ".feed_forward.": ".mlp.",
        ".w1.": ".gate_proj.",
        ".w2.": ".down_proj.",
        ".w3.": ".up_proj.",
        ".expert_bias": ".gate.e_score_correction_bias",
    },
    key_aliases={
        "norm_eps": "rms_norm_eps",
        "tie_embedding": "tie_word_embeddings",
        "block_ff_dim": "intermediate_size",
        "num_dense_layers": "first_k_dense_replace",
        "use_expert_bias": "moe_router_enable_expert_bias",
    },
    head_norms=True,
    recurrent="conv",
)

FAMILIES = {
    "llama": _LLAMA,
    "smollm3": Family(
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "rope_theta": 2e6,
            "no_rope_layer_interval": 4,
            "use_sliding_window": False,
            "tie_word_embeddings": True,
        },
        sliding="no_rope",
    ),
    "mistral": _MISTRAL,
    "ministral3": _MISTRAL.but(
        {
            "max_position_embeddings": 262144,
            "head_dim": 128,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
        },
        default_rope={
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    ),
    "mixtral": _MISTRAL.but(
        {
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "sliding_window": None,
            "num_experts": 8,
            "num_experts_per_tok": 2,
        },
        routing="softmax",
        renames={
            ".block_sparse_moe.": ".mlp.",
            ".w1.": ".gate_proj.",
            ".w2.": ".down_proj.",
            ".w3.": ".up_proj.",
        },
    ),
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    # For text alone, the three axes of these models' multimodal RoPE share one position.
    "qwen2_5_vl_text": _QWEN2.but({"rope_theta": 1e6}, rope_aliases={"mrope": "default"}),
    "qwen3_vl_text": _QWEN3.but(_QWEN3_VL),
    "qwen3_vl_moe_text": _QWEN3_MOE.but(_QWEN3_VL | {"norm_topk_prob": True}),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5.but(
        {
            "num_key_value_heads": 2,
            "num_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
        },
        routing="softmax",
    ),
    "lfm2": _LFM2.but(
        {
            "block_auto_adjust_ff_dim": True,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 256,
        }
    ),
    "lfm2_moe": _LFM2.but(
        {
            "num_experts": 32,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1792,
            "first_k_dense_replace": 2,
        },
        routing="sigmoid",
    ),
    "phi3": Family(
        defaults={
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        sliding="all",
        rope_aliases={"su": "longrope", "yarn": "longrope"},
    ),
    "granite": _GRANITE,
    "granitemoe": _GRANITE.but(
        {"num_experts": 8, "num_experts_per_tok": 2},
        routing="softmax",
        renames={
            ".block_sparse_moe.": ".mlp.",
            ".input_linear.weight": ".experts.gate_up_proj",
            ".output_linear.weight": ".experts.down_proj",
            ".router.layer.": ".gate.",
            ".router.": ".gate.",
        },
    ),
    "gemma2": _GEMMA.but(
        {
            "max_position_embeddings": 8192,
            "sliding_window_pattern": 2,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        }
    ),
    "gemma3_text": _GEMMA.but(
        {"vocab_size": 262208, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        head_norms=True,
        linear_rope_extends=False,
    ),
    "gemma4_text": _GEMMA.but(
        {
            "sliding_window": 512,
            "global_head_dim": 512,
            "attention_k_eq_v": False,
            "num_kv_shared_layers": 0,
            "use_double_wide_mlp": False,
            "hidden_size_per_layer_input": 256,
            "enable_moe_block": False,
        },
        last_layer_is_full=True,
        head_norms=True,
        value_norm=True,
        attention_scale=1.0,
        routing="softmax",
        experts_beside_mlp=True,
        norm_offset=0.0,
        layer_scalars=True,
        default_rope={
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 1e6,
                "partial_rotary_factor": 0.25,
            },
        },
        renames={".experts.": ".mlp.experts.", ".router.proj.": ".mlp.gate."},
    ),
    "glm4_moe": _GLM4_MOE,
    "sarvam_moe": _SARVAM_MOE,
    "param2moe": _SARVAM_MOE.but(
        {
            "max_position_embeddings": 32768,
            "num_key_value_heads": 8,
            "rope_theta": 5e5,
            "num_experts": 64,
            "moe_intermediate_size": 2048,
            "n_shared_experts": 2,
            "tie_word_embeddings": True,
        }
    ),
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "sarvam_mla": _DEEPSEEK_V3.but(
        {
            "q_lora_rank": None,
            "num_experts": 128,
            "first_k_dense_replace": 1,
            "n_group": 1,
            "topk_group": 1,
        }
    ),
    "gpt_oss": Family(
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1.5e5,
            "attention_bias": True,
            "sliding_window": 128,
            "sliding_window_pattern": 2,
            "num_experts": 128,
            "num_experts_per_tok": 4,
            "swiglu_alpha": 1.702,
            "swiglu_limit": 7.0,
        },
        sliding="pattern",
        sink_logits=True,
        routing="softmax",
        expert_biases=True,
        interleaved_gate_up=True,
        default_rope={
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        renames={".router.": ".gate."},
    ),
}

# The family of a multimodal checkpoint's text model, where its `text_config` does not say.
TEXT_MODELS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}

# Other spellings of config.json's keys.
KEY_ALIASES = {
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "top_k_experts": "num_experts_per_tok",
    "expert_intermediate_size": "moe_intermediate_size",
    "num_shared_experts": "n_shared_experts",
    "use_qkv_bias": "attention_bias",
}
