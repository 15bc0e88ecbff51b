"""The features behind the flags that ringserve lacks, so that a refusal can name them."""

from fnmatch import fnmatchcase

_FEATURES = {
    "LoRA adapters": ["*lora*"],
    "draft models; --speculative-config has prompt lookup": ["--spec-*", "*speculative*"],
    "expert parallelism or choice of MoE kernels; --tensor-parallel-size shards experts": [
        "*expert*",
        "*moe*",
        "*eplb*",
    ],
    "image, audio or video input": ["*-mm-*", "*media*", "--video-*"],
    "embedding or pooling models": ["--runner", "--convert", "--task", "*pooler*", "*embeds"],
    "data parallelism": ["--data-parallel-*", "-dp"],
    "offloading": ["*offload*"],
    "KV transfer between servers": ["--kv-transfer-*", "--kv-events-*"],
    "log of requests' content": ["--enable-log-requests", "--enable-log-outputs", "--max-log-len"],
    "plug-ins": ["--middleware", "*-plugin", "--logits-processors", "*-cls"],
}


def missing_feature(flag: str) -> str | None:
    for feature, patterns in _FEATURES.items():
        if any(fnmatchcase(flag, pattern) for pattern in patterns):
            return feature
    return None
