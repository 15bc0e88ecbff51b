"""What the operator chose, and the shape of the cache that follows from the model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
BLOCK_SIZES = (8, 16, 32, 64, 128, 256)

Dtype = Literal["bfloat16", "float16", "float32"]
CacheDtype = Literal["bfloat16", "float16", "float32", "int8", "fp8"]

AT_LOAD_QUANTIZATIONS = ("int4", "int8", "fp8")
# vLLM's values of --quantization that quantise nothing, with the checkpoints' methods that fit.
STORED_QUANTIZATIONS: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in ("compressed-tensors", "fbgemm_fp8")},
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), ("modelopt",)),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), ("gptq",)),
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq"), ("awq",)),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), ("mxfp4",)),
    "moe_wna16": ("gptq", "awq"),
}


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The engine's flags. Field names are the flags' names; None means "work it out"."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    download_dir: str | None = None  # None: Hugging Face's own cache
    hf_overrides: dict[str, Any] | None = None  # keys of config.json
    chat_template: str | None = None  # a path, or the template itself
    generation_config: str = "auto"  # "auto", "vllm" (neutral defaults) or a folder
    override_generation_config: dict[str, Any] | None = None
    default_chat_template_kwargs: dict[str, Any] | None = None
    enable_auto_tool_choice: bool = True
    load_format: str = "auto"  # "auto", "safetensors" or "dummy"
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    max_logprobs: int = 20

    backend: str = "auto"
    threads: int | None = None
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    enforce_eager: bool = False  # no CUDA graphs
    attention_backend: str = "auto"  # the GPU's decode attention: "auto", "triton" or "cuda"

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    distributed_executor_backend: str | None = None  # "mp", "ray" or "uni"; None: mp if needed

    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float | None = None  # None: 0.9
    block_size: int = 16
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 512
    max_num_queued_reqs: int = 2048  # waiting or running, as in vLLM; each choice counts
    scheduling_policy: str = "fcfs"  # or "priority": how one key's requests are ordered
    enable_prefix_caching: bool = False
    prefix_cache_ttl: float = 300.0  # seconds that an unused prefix stays
    speculative_config: dict[str, Any] | None = None
    target_token_time_ms: float | None = None  # prompts beside a generation are cut to fit it
    step_timeout: float = 120.0  # seconds in one step after which the engine counts as stuck

    window: int | None = None  # None: 4096, or less where the model or the pool is smaller
    attention_sinks: int = 4
    roll_context: bool = False
    recall: int = 0  # tokens of searchable text, for a stream that does not say
    max_recall: int = 1 << 24
    recall_memory_bytes: int | None = None  # of all streams; None: a tenth of the memory
    max_streams: int = 1024
    stream_idle_timeout: float = 300.0

    seed: int | None = None  # makes the seeds of unseeded requests repeat from run to run
    use_tqdm_on_load: bool = True  # progress bars, under vLLM's name for the switch

    @property
    def max_draft_tokens(self) -> int:
        return int((self.speculative_config or {}).get("num_speculative_tokens") or 0)


@dataclass(frozen=True, kw_only=True)
class KvCacheSpec:
    """What one layer group caches for each token: a key and a value for each layer and KV head.

    In latent attention there is one KV head. Its key is only the small part that RoPE turns, and
    its value, the latent, is the rest of the key as well.
    """

    num_layers: int  # 0 on a pipeline stage that has none of the group's layers
    num_kv_heads: int
    head_size: int
    window: int | None = None  # the layers' own sliding window; None sees everything
    latent_size: int = 0

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size

    @property
    def query_size(self) -> int:
        return self.head_size + self.latent_size

    def token_bytes(self, dtype: CacheDtype) -> int:
        numbers = self.head_size + self.value_size
        if dtype == "int8":
            head_bytes = numbers + 8  # the key and the value have a float32 scale each
        elif dtype == "fp8":
            head_bytes = numbers  # its scales belong to the layers
        else:
            head_bytes = numbers * (4 if dtype == "float32" else 2)
        return self.num_layers * self.num_kv_heads * head_bytes


@dataclass(frozen=True, kw_only=True)
class StateSpec:
    """What the recurrent layers keep for each sequence, in float32, in blocks of the pool.

    Each layer has a log of its latest inputs, with position p in row p % log_rows. A DeltaNet layer
    also has a [key_size, value_size] matrix for each value head, which may be `lag` tokens behind.
    """

    num_layers: int
    channels: int  # of the convolution
    taps: int
    lag: int  # the most tokens that can be taken back without a snapshot
    key_heads: int = 0
    value_heads: int = 0
    key_size: int = 0
    value_size: int = 0

    @property
    def log_rows(self) -> int:
        return self.taps - 1 + self.lag

    @property
    def log_width(self) -> int:
        return self.channels + 2 * self.value_heads

    @property
    def matrix_floats(self) -> int:
        return self.value_heads * self.key_size * self.value_size

    @property
    def layer_floats(self) -> int:
        return self.log_rows * self.log_width + self.matrix_floats

    @property
    def num_bytes(self) -> int:
        return 4 * self.num_layers * self.layer_floats


@dataclass(frozen=True)
class CacheLayout:
    """The shape of the KV cache.

    Layers that share a window, a RoPE table and a head shape are dealt into groups of about equal
    bytes. A block holds `block_size` tokens of one group and has room for the largest, so one pool
    serves all groups. Group 0 has the widest window.
    """

    groups: tuple[KvCacheSpec, ...]
    block_size: int
    dtype: CacheDtype
    state: StateSpec | None = None
    state_blocks: int = 0  # that one state takes; the same on every rank

    @cached_property
    def group_windows(self) -> tuple[int | None, ...]:
        return tuple(group.window for group in self.groups)

    @cached_property
    def block_bytes(self) -> int:
        return self.block_size * max(group.token_bytes(self.dtype) for group in self.groups)
