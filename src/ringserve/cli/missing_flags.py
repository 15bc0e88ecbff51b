"""The features behind the flags that ringserve lacks, so that a refusal can name them."""

from fnmatch import fnmatchcase

_FEATURES = {
    "LoRA adapters": ["*lora*"],
    "flags for speculation but --speculative-config and its --spec-* fields": ["*speculative*"],
    "report of the experts' routing": ["*routed-experts", "--aux-output-config"],
    "image, audio or video input": ["*-mm-*", "--ec-*"],
    "embedding or pooling models": ["--runner", "--convert", "--task", "*pooler*", "*embeds"],
    "data parallelism": [
        "--data-parallel-*",
        "-dp*",
        "--dp-*",
        "*elastic-ep*",
        "*fault-tolerance*",
    ],
    "context parallelism": ["*context-parallel*", "-[dp]cp", "--dcp-*", "--cp-*"],
    "launcher for several hosts but --distributed-executor-backend ray": [
        *("--nnodes", "--node-rank", "--master-*", "--headless*"),
    ],
    "choice of devices but CUDA_VISIBLE_DEVICES": ["--device-ids"],
    "sleep mode": ["*sleep*", "*-suspend", "--checkpoint-prepare-*"],
    "sharing of weights between servers": ["--weight-transfer-*", "--model-share-*"],
    "tracing or profiler": ["--otlp-*", "*-traces", "*trace-replay", "--profiler-*"],
    "gRPC or Unix socket": ["--grpc*", "--uds"],
    "hosted tools": ["--tool-server"],
    "Anthropic or Cohere API": ["--anthropic-*", "--cohere-*"],
    "mode without a tokenizer": ["--skip-tokenizer-init", "--tokens-only"],
    "second config.json; --hf-overrides changes the model's": ["--hf-config-path"],
    "offloading": ["*offload*"],
    "KV transfer between servers": ["--kv-transfer-*", "--kv-events-*"],
    "log of requests' content": ["--enable-log-requests", "--enable-log-outputs"],
    "plug-ins": ["--middleware", "*-plugin*", "--model-class-*", "--logits-processors", "*-cls"],
}


def missing_feature(flag: str) -> str | None:
    for feature, patterns in _FEATURES.items():
        if any(fnmatchcase(flag, pattern) for pattern in patterns):
            return feature
    return None
