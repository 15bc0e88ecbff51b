"""vLLM's flags that change nothing here. Each is accepted, and start-up says why it is idle.

They are taken out of the line before argparse sees it, so that they stay out of `--help` and do
not make the abbreviations of our own flags ambiguous.
"""

import re
from collections import deque
from collections.abc import Container, Sequence

from ringserve.cli.missing_flags import missing_feature

# A name takes one value if it ends in `=`, several if it ends in `+`, and otherwise none.
_REASONS = {
    "it tunes vLLM's compiler and kernels": """
        compilation-config= optimization-level= performance-mode= kernel-config= attention-config=
        cudagraph-capture-sizes+ cuda-graph-sizes+ max-cudagraph-capture-size= ir-op-priority=
        max-seq-len-to-capture= enable-flashinfer-autotune monokernel moe-backend= linear-backend=
        disable-cascade-attn sparse-indexer-topk-backend= use-fp64-gumbel additional-config=
        model-impl= gdn-prefill-backend= kda-prefill-backend= kda-decode-backend= jit-monitor-mode=
        jit-monitor-verbose enable-flash-late-interaction mamba-backend= mamba-ssu-algorithm=
        mamba-prefill-backend= enable-mamba-cache-stochastic-rounding mamba-cache-philox-rounds=
        structured-outputs-config= guided-decoding-backend= allow-deprecated-quantization""",
    "it tunes vLLM's scheduler": """
        async-scheduling async-scheduling-depth= stream-interval= max-num-scheduled-tokens=
        max-num-active-seqs= max-num-queued-tokens= long-prefill-token-threshold= watermark=
        long-prefill-token-threshold-adaptive max-num-partial-prefills= pp-microbatch-min-tokens=
        max-long-partial-prefills= scheduler-reserve-full-isl prefill-schedule-interval=
        enable-prefill-hold prefill-hold-ttft-weight= prefill-hold-max-wait= num-scheduler-steps=
        cache-aware-admission-window= cache-aware-admission-threshold= max-num-inflight-kv-loads=
        max-async-kv-loads-per-step=""",
    "prefill is always chunked, which changes no reply": "no-enable-chunked-prefill",
    "it tunes vLLM's cache": """
        disable-hybrid-kv-cache-manager enable-extensible-kv-cache prefix-caching-hash-algo=
        prefix-cache-retention-interval= prefix-match-unit= kv-sharing-fast-prefill
        swa-bounded-replay enable-cumem-allocator mamba-cache-dtype= mamba-ssm-cache-dtype=
        mamba-block-size= mamba-cache-mode= enable-mamba-shared-prefix-checkpoint use-replayssm
        replayssm-buffer-len=""",
    "--kv-cache-memory-bytes sets the size of the cache": "num-gpu-blocks-override=",
    "experts are split as tensor parallelism splits them": """
        enable-expert-parallel enable-ep-weight-filter expert-placement-strategy= enable-eplb
        eplb-config= all2all-backend= all2all-timeout-seconds=""",
    "it tunes vLLM's processes": """
        api-server-count= renderer-num-workers= max-parallel-loading-workers= numa-bind
        numa-bind-nodes+ numa-bind-cpus+ distributed-timeout-seconds= enable-hc-sp enable-dbo
        cpu-distributed-timeout-seconds= enable-batch-sharded-sampling enable-shm-tensor-arena
        ubatch-size= dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule=
        dp-sync-interval= disable-nccl-for-dp-synchronization ray-workers-use-nsight
        watchdog-config= fail-on-environ-validation disable-frontend-multiprocessing
        h11-max-incomplete-event-size= h11-max-header-count=""",
    "Hugging Face's config.json, tokenizer.json and safetensors are always what is read": """
        config-format= safetensors-load-strategy= safetensors-prefetch-num-threads=
        safetensors-prefetch-block-size= model-loader-extra-config= ignore-patterns+
        release-weight-page-cache pt-load-map-location= shuffle-safetensors-files""",
    "no remote code is ever run": "code-revision=",
    "only text is served": """
        language-model-only limit-mm-per-prompt= allowed-local-media-path= allowed-media-domains+
        media-io-kwargs= mm-processor-kwargs= mm-processor-cache-gb= mm-processor-cache-type=
        mm-processor-device= mm-hasher-algorithm= mm-shm-cache-max-object-size-mb= mm-tensor-ipc=
        mm-shm-cache-buffer-name= mm-encoder-tp-mode= mm-encoder-attn-backend= skip-mm-profiling
        mm-encoder-attn-dtype= mm-ipc-gpu-memory-gb= mm-device-do-normalize interleave-mm-strings
        video-pruning-rate= video-pruning-method= disable-chunked-mm-input encoder-cache-size=
        disable-mm-preprocessor-cache trust-request-mm-kwargs""",
    "a template always gets a message's content as one string": "chat-template-content-format=",
    "logs hold only warnings and faults, and never a request": """
        logging-config= log-level= log-error-stack max-log-len= aggregate-engine-logging
        enable-logging-iteration-details disable-access-log-for-endpoints= enable-log-deltas""",
    "/metrics always has the same series": """
        show-hidden-metrics-for-version= kv-cache-metrics kv-cache-metrics-sample= cudagraph-metrics
        custom-histogram-buckets= enable-mfu-metrics enable-server-load-tracking
        enable-layerwise-nvtx-tracing""",
    "the TLS files are always read again when they change": "enable-ssl-refresh",
    "the API is described at /openapi.json": "enable-offline-docs",
}
_ALREADY_SO = "it is so already"
# Flags that are idle with these values alone.
_IDLE_VALUES = {
    "--load-format": "mistral hf fastsafetensors runai_streamer instanttensor",
    "--tokenizer-mode": "mistral slow",
    "--runner": "auto generate",
    "--task": "auto generate",
    "--convert": "auto none",
    "--logprobs-mode": "raw_logprobs",
    "--response-role": "assistant",
    "--data-parallel-size": "1",
    "--decode-context-parallel-size": "1",
    "--prefill-context-parallel-size": "1",
    "--nnodes": "1",
    "--node-rank": "0",
    "--cpu-offload-gb": "0",
}
_SHORT_NAMES = {
    "-O": "--optimization-level",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-ep": "--enable-expert-parallel",
    "-asc": "--api-server-count",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
}
_FLAGS = {
    f"--{name.rstrip('=+')}": (name[-1], reason)
    for reason, names in _REASONS.items()
    for name in names.split()
}


def take_idle_flags(arguments: Sequence[str], own: Container[str]) -> tuple[list[str], list[str]]:
    """The other arguments, and a notice for each idle flag. No notice holds a free-form value."""
    rest, others, notices = deque(arguments), [], []
    while rest:
        argument = rest.popleft()
        path, equals, value = re.sub(r"^-O(?=\w)", "-O=", argument).partition("=")
        name = path.partition(".")[0]
        flag = _SHORT_NAMES.get(name, name)
        switch = flag.replace("--no-", "--", 1)
        if flag in _FLAGS or (switch in _FLAGS and _FLAGS[switch][0] not in "=+"):
            takes, reason = _FLAGS.get(flag) or _FLAGS[switch]
            if takes == "=" and not equals and rest and not rest[0].startswith("--"):
                rest.popleft()
            while takes == "+" and rest and not rest[0].startswith("-"):
                rest.popleft()
        elif (value or next(iter(rest), "")) in _IDLE_VALUES.get(flag, "").split():
            is_format = flag in ("--load-format", "--tokenizer-mode")
            reason = _FLAGS["--config-format"][1] if is_format else _ALREADY_SO
            flag += f" {value or rest.popleft()}"
        elif flag.startswith("--no-enable-") and flag not in own and missing_feature(switch):
            reason = _ALREADY_SO
        else:
            others.append(argument)
            continue
        notices.append(f"{flag} has no effect: {reason}.")
    return others, notices
