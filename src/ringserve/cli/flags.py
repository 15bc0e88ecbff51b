"""The engine's flags, shared by every command that loads a model."""

import argparse
import os
from dataclasses import fields
from typing import Any

from ringserve.cli.values import count, count_or_auto, json_object, number, one_of
from ringserve.config import AT_LOAD_QUANTIZATIONS, BLOCK_SIZES, STORED_QUANTIZATIONS, EngineConfig
from ringserve.request import MOST_LOGPROBS

_DTYPE_SYNONYMS = {"half": "float16", "float": "float32", "fp8_e4m3": "fp8"}
# Each sets one field of --speculative-config.
_SPECULATION_FLAGS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Add MODEL (or `--model`), `--config`, and one flag for each field of EngineConfig."""
    defaults = EngineConfig()
    group = parser.add_argument_group("model")

    def add(*names: str, help: str, **options: Any) -> None:
        default = getattr(defaults, names[0].removeprefix("--").replace("-", "_"))
        if isinstance(default, bool):
            options["action"] = argparse.BooleanOptionalAction
        elif default is not None:
            help += " (default: %(default)s)"
        group.add_argument(*names, default=default, help=help, **options)

    model = group.add_mutually_exclusive_group()
    model.add_argument("--model", default=defaults.model, help="the same as MODEL")
    model.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        default=argparse.SUPPRESS,
        help=f"a Hugging Face name or a folder (default: {defaults.model})",
    )
    group.add_argument("--config", metavar="FILE", help="flags as YAML; the command line wins")
    add("--revision", help="a branch, tag or commit of the model")
    add("--tokenizer", metavar="NAME", help="take the tokenizer from this name or folder")
    add("--tokenizer-revision", metavar="REVISION", help="a branch, tag or commit of the tokenizer")
    add("--download-dir", metavar="FOLDER", help="for models (default: Hugging Face's cache)")
    group.add_argument(
        "--hf-token", nargs="?", type=_hf_token, metavar="TOKEN", help="(default: $HF_TOKEN)"
    )
    add("--hf-overrides", type=json_object, metavar="JSON", help="keys that replace config.json's")
    add("--chat-template", metavar="FILE", help="a Jinja file, or the template itself")
    add(
        "--generation-config",
        metavar="SOURCE",
        help="sampling defaults: auto (the model's), vllm (neutral) or a folder",
    )
    add(
        "--override-generation-config",
        type=json_object,
        metavar="JSON",
        help='sampling defaults over the model\'s, as in {"temperature": 0.5}',
    )
    add(
        "--default-chat-template-kwargs",
        type=json_object,
        metavar="JSON",
        help='variables for the chat template, as in {"enable_thinking": false}',
    )
    add("--enable-auto-tool-choice", help="let the model choose to call a tool (default: on)")
    add(
        "--load-format",
        type=one_of("auto", "safetensors", "dummy", lacking=("",)),
        metavar="{auto,safetensors,dummy}",
        help="dummy makes random weights",
    )
    add("--tool-call-parser", metavar="NAME", help="how the model writes tool calls")
    add("--reasoning-parser", metavar="NAME", help="how the model marks its reasoning")
    add("--max-logprobs", type=_max_logprobs, metavar="N", help="alternatives for each token")
    add("--seed", type=count(0), metavar="N", help="make unseeded requests repeat from run to run")
    add("--use-tqdm-on-load", help="show progress bars (default: on)")

    group = parser.add_argument_group("arithmetic")
    add(
        "--backend",
        type=one_of("auto", "cpu", "cuda", "torch"),
        metavar="{auto,cpu,cuda,torch}",
        help="kernels for the CPU or for a GPU, or plain PyTorch",
    )
    add("--enforce-eager", help="on a GPU, use no CUDA graphs (default: off)")
    add(
        "--attention-backend",
        metavar="{auto,triton,cuda}",
        help="on a GPU, the kernel for decode attention; auto takes the faster",
    )
    add("--threads", type=count(1, 1024), metavar="N", help="(default: the cores available)")
    add(
        "--dtype",
        type=_dtype,
        metavar="{auto,bfloat16,float16,float32}",
        help="auto is the checkpoint's",
    )
    add(
        "--quantization",
        "-q",
        type=_quantization,
        metavar="{int4,int8,fp8}",
        help="quantise at load",
    )
    add(
        "--kv-cache-dtype",
        type=_cache_dtype,
        metavar="{auto,int8,fp8,bfloat16,float16,float32}",
        help="auto follows the checkpoint and --dtype",
    )

    group = parser.add_argument_group("several devices")
    add("--tensor-parallel-size", "-tp", type=count(1), metavar="N", help="ranks in each stage")
    add("--pipeline-parallel-size", "-pp", type=count(1), metavar="N", help="stages of layers")
    add(
        "--distributed-executor-backend",
        type=one_of("mp", "ray", "uni", lacking=("",)),
        metavar="{mp,ray,uni}",
        help="ranks on this host, on a Ray cluster, or no ranks (default: mp if there are several)",
    )

    group = parser.add_argument_group("cache and scheduling (8k is 8000, 8K is 8192)")
    add(
        "--kv-cache-memory-bytes",
        type=count(1),
        metavar="N",
        help="the size of the pool (default: a share of the memory available)",
    )
    add(
        "--gpu-memory-utilization",
        type=number(0.01, 1),
        metavar="SHARE",
        help="of each GPU, for the weights, the steps and the pool (default: 0.9)",
    )
    add("--block-size", type=int, choices=BLOCK_SIZES, help="tokens in a block")
    add(
        "--max-model-len",
        type=count_or_auto,
        metavar="N",
        help="prompt and output of a request without a window (default: auto)",
    )
    add("--max-num-seqs", type=count(1), metavar="N", help="sequences that run at once")
    add("--max-num-batched-tokens", type=count(1), metavar="N", help="tokens in one step")
    add("--max-num-queued-reqs", type=count(1), metavar="N", help="choices waiting or running")
    add("--scheduling-policy", choices=("fcfs", "priority"), help="the order of a key's requests")
    add("--enable-prefix-caching", help="keep prompts' blocks for reuse (default: off)")
    add("--prefix-cache-ttl", type=number(0), metavar="SECONDS", help="life of an unused prefix")
    add(
        "--speculative-config",
        "-sc",
        type=json_object,
        metavar="JSON",
        help='a draft model, as {"model": NAME, "num_speculative_tokens": 5}, or "method": "ngram"',
    )
    group.add_argument("--spec-method", metavar="METHOD", help="its method: draft_model or ngram")
    group.add_argument("--spec-model", metavar="NAME", help="its draft model")
    group.add_argument("--spec-tokens", type=count(1), metavar="N", help="its longest draft")
    add(
        "--target-token-time-ms",
        type=number(0),
        metavar="MS",
        help="slow new prompts so that running generations keep this pace (default: off)",
    )
    add(
        "--step-timeout",
        type=number(0),
        metavar="SECONDS",
        help="/health fails while one step has taken this long",
    )

    group = parser.add_argument_group("windows and streams")
    add(
        "--window",
        type=count(1),
        metavar="N",
        help="recent tokens that a stream attends to (default: 4096, or what fits)",
    )
    add("--attention-sinks", type=count(0), metavar="N", help="first tokens that always stay")
    add("--roll-context", help="give a window to requests that are too long (default: off)")
    add("--recall", type=count(0), metavar="N", help="tokens of a stream that stay searchable")
    add("--max-recall", type=count(0), metavar="N", help="the most that a stream may ask for")
    add(
        "--recall-memory-bytes",
        type=count(1),
        metavar="N",
        help="for the recall of all streams (default: a tenth of the memory)",
    )
    add("--max-streams", type=count(0), metavar="N", help="streams that may be open")
    add(
        "--stream-idle-timeout",
        type=number(0),
        metavar="SECONDS",
        help="how long a stream outlives its socket",
    )


def engine_config(args: argparse.Namespace) -> EngineConfig:
    values = {field.name: getattr(args, field.name) for field in fields(EngineConfig)}
    given = {key: getattr(args, flag) for flag, key in _SPECULATION_FLAGS.items()}
    if given := {key: value for key, value in given.items() if value is not None}:
        values["speculative_config"] = (args.speculative_config or {}) | given
    return EngineConfig(**values)


def _hf_token(text: str) -> str:
    """The token goes into the environment alone, which the engine's processes inherit."""
    if text.lower() not in ("true", "false"):  # `true` means the token that the user logged in with
        os.environ["HF_TOKEN"] = text.strip()
    return text


def _max_logprobs(text: str) -> int:
    return MOST_LOGPROBS if text.strip() == "-1" else min(count(0)(text), MOST_LOGPROBS)


def _dtype(text: str) -> str:
    return one_of("auto", "bfloat16", "float16", "float32")(_DTYPE_SYNONYMS.get(text, text))


def _quantization(text: str) -> str | None:
    choose = one_of(*AT_LOAD_QUANTIZATIONS, *STORED_QUANTIZATIONS, lacking=("",))
    return None if text.lower() == "none" else choose(text)


def _cache_dtype(text: str) -> str:
    choose = one_of("auto", "int8", "fp8", "bfloat16", "float16", "float32", lacking=("fp8",))
    return choose(_DTYPE_SYNONYMS.get(text, text))
