"""The model's shape, from config.json."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ringserve.backends.protocol import Activation
from ringserve.errors import StartupError
from ringserve.models.config_keys import refuse_unsupported_keys, unread_keys
from ringserve.models.families import FAMILIES, KEY_ALIASES, TEXT_MODELS, Family
from ringserve.models.layer_config import LayerConfig, LayerGroup, group_layers, read_layers
from ringserve.models.quantization import QuantizationConfig, read_quantization
from ringserve.models.recurrent_config import ShortConvConfig
from ringserve.models.settings import Settings

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_DUAL_CHUNKS = "dual_chunk_attention_config"


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model_type: str
    family: Family
    dtype: str | None  # the checkpoint's precision, where config.json states it
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    groups: tuple[LayerGroup, ...]  # the widest window first
    max_positions: int
    activation: Activation
    norm_eps: float
    embedding_scale: float
    residual_scale: float  # multiplies what attention and the feed-forward add to the residual
    logit_scale: float
    logit_soft_cap: float | None
    tied_embeddings: bool
    per_layer_input_size: int  # of Gemma 4's per-layer embeddings; 0 for none
    quantization: QuantizationConfig | None = None
    warnings: tuple[str, ...] = ()  # about keys that are not honoured in full

    @property
    def weight_format(self) -> str | None:
        """Of a quantised checkpoint."""
        return self.quantization.weight_format if self.quantization else None

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def num_heads(self) -> int:
        """The fewest query heads that a layer has."""
        return min(
            layer.mixer.num_heads
            for layer in self.layers
            if not isinstance(layer.mixer, ShortConvConfig)
        )

    @property
    def long_rope_threshold(self) -> int | None:
        """Sequences longer than this use longrope's long factors."""
        return self.groups[0].rope.long_threshold


def read_model_config(folder: Path, overrides: dict[str, Any] | None = None) -> ModelConfig:
    """Read config.json, and refuse by name what the decoder cannot run."""
    outer = _read_config_file(folder).overridden(overrides or {})
    model_type, stated = _text_model(outer)
    _refuse_unsupported(folder, outer, stated, model_type)
    family = FAMILIES[model_type]
    stated = stated.with_values(
        {usual: stated.get(own) for own, usual in family.key_aliases.items() if own in stated}
    )
    refuse_unsupported_keys(stated, family)
    config = stated.with_defaults(family.defaults)

    def own_number(key: str) -> float:
        return config.number(key, 1.0) if key in family.defaults else 1.0

    hidden_size = config.count("hidden_size")
    activation = config.text("hidden_activation", config.text("hidden_act", "silu"))
    if activation not in _ACTIVATIONS:
        raise config.invalid("the activation", f"one of {', '.join(_ACTIVATIONS)}")
    layers = read_layers(config, family)
    groups = group_layers(layers)
    per_layer = "hidden_size_per_layer_input"
    model = ModelConfig(
        model_type=model_type,
        family=family,
        dtype=_stated_dtype(outer) or _stated_dtype(stated),
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        layers=layers,
        groups=groups,
        max_positions=max(group.rope.max_positions for group in groups),
        activation=_ACTIVATIONS[activation],
        norm_eps=config.number("rms_norm_eps", 1e-6),
        embedding_scale=(
            hidden_size**0.5 if family.scaled_embeddings else own_number("embedding_multiplier")
        ),
        residual_scale=own_number("residual_multiplier"),
        logit_scale=1 / own_number("logits_scaling"),
        logit_soft_cap=config.optional_number("final_logit_softcapping"),
        tied_embeddings=bool(outer.get("tie_word_embeddings", config.get("tie_word_embeddings"))),
        per_layer_input_size=(
            config.count(per_layer, 0, least=0) if per_layer in family.defaults else 0
        ),
        quantization=read_quantization(outer),
    )
    return _with_warnings(model, stated)


def _text_model(outer: Settings) -> tuple[str, Settings]:
    """The type and the keys of the text model, which in a multimodal checkpoint is one part."""
    model_type = outer.text("model_type", "")
    config = outer.section("text_config") if "text_config" in outer else outer
    # PaliGemma attends to its whole prompt in both directions, so its text model is not Gemma's.
    if model_type != "paligemma":
        inner = config.text("model_type", model_type)
        model_type = TEXT_MODELS.get(inner, inner)
    values = {
        KEY_ALIASES.get(key, key): value
        for key, value in config.values.items()
        if value is not None or key not in KEY_ALIASES
    }
    return model_type, replace(config, values=values)


def _stated_dtype(config: Settings) -> str | None:
    return config.text("dtype", config.text("torch_dtype", "")) or None


def _with_warnings(model: ModelConfig, config: Settings) -> ModelConfig:
    warnings, context = [], model.max_positions
    if config.get(_DUAL_CHUNKS):
        # Within one chunk and the original context, dual chunk attention is plain attention.
        chunks = config.section(_DUAL_CHUNKS)
        original = chunks.count("original_max_position_embeddings", context)
        context = min(context, chunks.count("chunk_size"), original)
        warnings.append(
            f"{_DUAL_CHUNKS} in {config.path} is not implemented, so the context ends at "
            f"{context:,} tokens, up to which it changes nothing."
        )
    if unread := unread_keys(config):
        warnings.append(
            f"Ignoring {', '.join(unread)} in {config.path}: ringserve knows no such setting for "
            f"{model.model_type}. If the model's arithmetic depends on one, its answers will be "
            "wrong."
        )
    return replace(model, max_positions=context, warnings=tuple(warnings))


def _read_config_file(folder: Path) -> Settings:
    if (folder / "config.json").exists():
        return Settings.read(folder / "config.json")
    if (folder / "adapter_config.json").exists():
        raise StartupError(
            f"{folder} holds a LoRA adapter, which is not supported; merge it into its base model."
        )
    raise StartupError(
        f"{folder} has no config.json; name a model in Hugging Face's safetensors format "
        "(GGUF is not supported)."
    )


def _refuse_unsupported(folder: Path, outer: Settings, text: Settings, model_type: str) -> None:
    def refusal(what: str, remedy: str) -> StartupError:
        return StartupError(f"{folder} holds {what}, which is not supported; {remedy}.")

    generates = any(
        suffix in str(outer.get("architectures", "ForCausalLM"))
        for suffix in ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
    )
    # modules.json is how sentence-transformers marks a decoder that is meant for embeddings.
    if (
        not generates
        or text.get("use_bidirectional_attention") not in (None, False, "vision")
        or (folder / "modules.json").exists()
    ):
        raise refusal("a model for embeddings or classification", "use one that generates text")
    if model_type not in FAMILIES:
        what = "a model for images with a text model" if "vision_config" in outer else "a model"
        use_family = f"use a text model whose model_type is one of {', '.join(FAMILIES)}"
        raise refusal(f"{what} of type {model_type!r}", use_family)
