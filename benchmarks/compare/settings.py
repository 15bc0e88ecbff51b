"""The settings that each engine is tried at, and the best of them."""

from dataclasses import dataclass

from ringserve.measure.workload import Work

OURS, LLAMA, IK, OPENVINO = "ringserve", "llama.cpp", "ik_llama.cpp", "OpenVINO GenAI"
PAUSE = 0.05  # seconds for the previous engine's threads to stop spinning


@dataclass(frozen=True)
class Setting:
    engine: str
    weights: str
    cache: str

    def __str__(self) -> str:
        return f"{self.engine}, {self.weights}, {self.cache}"

    @property
    def weight_flags(self) -> list[str]:
        return WEIGHTS[self.engine][self.weights].split()

    @property
    def cache_flags(self) -> list[str]:
        return CACHES[self.engine][self.cache].split()


# In each peer's entry, the first word names its file in the --peer-models folder.
WEIGHTS = {
    OURS: {
        "int4": "--quantization int4",
        "int8": "--quantization int8",
        "bf16": "--dtype bfloat16",
    },
    LLAMA: {
        "Q4_0": "q4_0.gguf",
        "Q4_K_M": "q4_k_m.gguf",
        "Q8_0": "q8_0.gguf",
        "bf16": "bf16.gguf",
        "f16": "f16.gguf",
    },
    IK: {
        "Q4_0 repacked": "q4_0.gguf -mqkv -rtr",
        "Q4_K_M": "q4_k_m.gguf -mqkv",
        "Q4_K_M repacked": "q4_k_m.gguf -mqkv -rtr",
        "Q8_0": "q8_0.gguf -mqkv",
        "Q8_0 repacked": "q8_0.gguf -mqkv -rtr",
        "bf16": "bf16.gguf -mqkv",
        "bf16 repacked": "bf16.gguf -mqkv -rtr",
        "f16": "f16.gguf -mqkv",
    },
    OPENVINO: {
        "int4": "openvino-int4",
        "int4 in groups of 128": "openvino-int4 DYNAMIC_QUANTIZATION_GROUP_SIZE=128",
        "int8": "openvino-int8",
        "int8 in groups of 64": "openvino-int8 DYNAMIC_QUANTIZATION_GROUP_SIZE=64",
        "int8 on float activations": "openvino-int8 DYNAMIC_QUANTIZATION_GROUP_SIZE=0",
        "int8 with f32 arithmetic": "openvino-int8 INFERENCE_PRECISION_HINT=f32",
        "16 bits": "openvino-fp16",  # computed in bf16 where the CPU has it
    },
}
_GGML_CACHES = {
    "f16 cache": "-fa off",
    "f16 cache with flash attention": "-fa on",
    "bf16 cache with flash attention": "-fa on -ctk bf16 -ctv bf16",
    "Q8_0 cache with flash attention": "-fa on -ctk q8_0 -ctv q8_0",
}
CACHES = {
    OURS: {"int8 cache": "--kv-cache-dtype int8", "bf16 cache": "--kv-cache-dtype bfloat16"},
    LLAMA: _GGML_CACHES,
    IK: _GGML_CACHES,
    OPENVINO: {
        "paged u8 cache": "KV_CACHE_PRECISION=u8",
        "paged bf16 cache": "KV_CACHE_PRECISION=bf16",
        "paged f16 cache": "KV_CACHE_PRECISION=f16",
        "stateful u8 cache": "KV_CACHE_PRECISION=u8 ATTENTION_BACKEND=SDPA",
        "stateful bf16 cache": "KV_CACHE_PRECISION=bf16 ATTENTION_BACKEND=SDPA",
        "stateful f16 cache": "KV_CACHE_PRECISION=f16 ATTENTION_BACKEND=SDPA",
    },
}
ALL = [
    Setting(engine, weights, cache)
    for engine in WEIGHTS
    for weights in WEIGHTS[engine]
    for cache in CACHES[engine]
]

_OWN = [Setting(OURS, "int8", "int8 cache"), Setting(OURS, "bf16", "bf16 cache")]
# For each peer: its fastest setting, its fastest at 16 bits, and any that nearly ties with them.
_LLAMA_DECODE = Setting(LLAMA, "Q8_0", "f16 cache")
_LLAMA_16 = Setting(LLAMA, "bf16", "f16 cache with flash attention")
_IK_8 = Setting(IK, "Q8_0 repacked", "Q8_0 cache with flash attention")
_IK_MIXED = Setting(IK, "Q8_0 repacked", "f16 cache with flash attention")
_IK_16 = Setting(IK, "bf16 repacked", "bf16 cache with flash attention")
_OPENVINO_8 = Setting(OPENVINO, "int8 in groups of 64", "paged bf16 cache")
_OPENVINO_MIXED = Setting(OPENVINO, "16 bits", "paged u8 cache")
_OPENVINO_16 = Setting(OPENVINO, "16 bits", "paged bf16 cache")
_PREFILL = [_LLAMA_16, _IK_8, _IK_MIXED, _IK_16, _OPENVINO_8, _OPENVINO_16]
_BEST: dict[Work, list[Setting]] = {
    "decode": [_LLAMA_DECODE, _IK_8, _IK_MIXED, _IK_16, _OPENVINO_MIXED, _OPENVINO_16],
    "append": _PREFILL,
    "prefill": _PREFILL,
    "batch": [_LLAMA_16, _IK_8, _IK_16, _OPENVINO_8, _OPENVINO_MIXED],
}
# AVX2 has no bf16 arithmetic.
_AVX2_IK_16 = Setting(IK, "f16", "f16 cache with flash attention")
_AVX2_OPENVINO_8 = Setting(OPENVINO, "int8 on float activations", "paged f16 cache")
_AVX2_OPENVINO_16 = Setting(OPENVINO, "16 bits", "paged f16 cache")
_AVX2_PREFILL = [
    *(Setting(LLAMA, each, "f16 cache with flash attention") for each in ("Q8_0", "f16")),
    *(_IK_8, _AVX2_IK_16, _AVX2_OPENVINO_8, _OPENVINO_MIXED, _AVX2_OPENVINO_16),
]
_BEST_AVX2: dict[Work, list[Setting]] = {
    "decode": [
        *(_LLAMA_DECODE, _IK_8, Setting(IK, "Q8_0 repacked", "f16 cache")),
        *(Setting(OPENVINO, "int8", "paged f16 cache"), _AVX2_OPENVINO_16),
    ],
    "append": _AVX2_PREFILL,
    "prefill": _AVX2_PREFILL,
    "batch": _AVX2_PREFILL,
}

_OWN_4_BITS = [Setting(OURS, each, "int8 cache") for each in ("int4", "int8")]
_OTHERS_4_BITS = [
    Setting(IK, "Q4_0 repacked", "Q8_0 cache with flash attention"),
    Setting(OPENVINO, "int4 in groups of 128", "paged u8 cache"),
]
# With flash attention, llama.cpp decodes half as fast at depth, but reads a prompt a little faster.
_DECODE_4_BITS = [Setting(LLAMA, each, "f16 cache") for each in ("Q4_K_M", "Q4_0")]
_PREFILL_4_BITS = [Setting(LLAMA, "Q4_K_M", "f16 cache with flash attention")]


def best_settings(work: Work, kernel_set: str, bits: int) -> list[Setting]:
    if bits == 4:
        llama = _DECODE_4_BITS if work == "decode" else _PREFILL_4_BITS
        return [*_OWN_4_BITS, *llama, *_OTHERS_4_BITS]
    return [*_OWN, *(_BEST if kernel_set == "avx512_bf16" else _BEST_AVX2)[work]]
