"""The flags of `ringserve plan`. Each is None unless given, so that a stray one can be refused."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ringserve.cli.flags import add_engine_flags
from ringserve.cli.values import count, number, one_of
from ringserve.errors import RequestError, StartupError
from ringserve.planner.hardware import PRESETS, THIS_MACHINE
from ringserve.planner.money import parse_amount, parse_currency
from ringserve.planner.plan import MAX_STREAM_LENGTH, MAX_STREAMS
from ringserve.planner.shape import BUILT_IN
from ringserve.planner.simulator import MAX_NODES
from ringserve.planner.workload import MAX_REQUESTS, MAX_TOKENS

# The flags of `serve` that affect memory or speed.
ENGINE_FLAGS = (
    *("revision", "threads", "dtype", "quantization", "kv_cache_dtype", "kv_cache_memory_bytes"),
    *("block_size", "max_model_len", "max_num_seqs", "max_num_batched_tokens"),
    *("max_num_queued_reqs", "window", "attention_sinks", "max_streams"),
    *("recall", "recall_memory_bytes"),
)
_STREAMS = (
    *("streams", "stream_length", "stream_rate", "pin_budget", "system_prompt_tokens"),
    *("max_streams", "node_price", "running_cost", "switching_cost", "lifetime_years", "currency"),
    *("ingest_rate", "reply_tokens", "recall", "recall_memory_bytes"),
)
_SYNTHETIC = ("request_rate", "input_len", "output_len", "seed")
_SIMULATION = ("nodes", "num_prompts", "max_num_queued_reqs", *_SYNTHETIC)
_WEB = ("host", "port")


def add_plan_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help=f"a Hugging Face name, a folder, or a built-in shape: {', '.join(BUILT_IN)}",
    )
    parser.add_argument("--json", action="store_true", default=None, help="print JSON")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--simulate", action="store_true", help="play synthetic requests")
    modes.add_argument("--trace", type=Path, metavar="CSV", help="play the requests of this file")
    modes.add_argument("--web", action="store_true", help="serve the web page, without a model")

    def add(names: str, kind: Callable[[str], Any], metavar: str, help: str) -> None:
        group.add_argument(*names.split(), type=kind, metavar=metavar, help=help)

    group = parser.add_argument_group("hardware")
    choices = (THIS_MACHINE, *PRESETS)
    add(
        "--hardware",
        one_of(*choices),
        "{" + ",".join(choices) + "}",
        "(default: this machine if the weights fit it, or else h100)",
    )
    add("--memory-bandwidth", number(0.001, 1e6), "GB/s", "of one device, in place of its own")
    add("--gpus-per-node", count(1, 128), "N", "(default: 8)")
    add("--tensor-parallel-size -tp", count(1, 128), "N", "(default: chosen for its room)")
    add("--pipeline-parallel-size -pp", count(1, 128), "N", "(default: 1)")
    add("--gpu-memory-utilization", number(0.01, 1), "SHARE", "(default: 0.9)")

    group = parser.add_argument_group("as for `ringserve serve`")
    engine = argparse.ArgumentParser()
    add_engine_flags(engine)
    for action in engine._actions:
        if action.dest in ENGINE_FLAGS:
            action.help = (action.help or "") % {"default": action.default}
            action.default = None
            group._add_action(action)

    group = parser.add_argument_group("streams")
    add("--streams", count(1, MAX_STREAMS), "N", "open at once (default: one full node)")
    add("--stream-length", count(1, MAX_STREAM_LENGTH), "N", "tokens in each (default: 51250)")
    add("--stream-rate", number(0, 1e6), "N", "tokens that each generates a second (default: 5)")
    add("--ingest-rate", number(0, 1e9), "N", "tokens that each takes in a second (default: 0)")
    add("--reply-tokens", count(1, MAX_TOKENS), "N", "in one reply (default: 100)")
    add("--pin-budget", count(0), "N", "as in a stream's `open` (default: 256)")
    add("--system-prompt-tokens", count(0), "N", "a chat's opening, which is pinned (default: 0)")

    group = parser.add_argument_group("cost (as in '2.5 crore', '18 lakh/year' or '25 USD/hour')")
    add("--node-price", _amount, "AMOUNT", "to buy a node or, with a period, to rent one")
    add("--running-cost", _amount, "AMOUNT", "of a node, with a period: power, space, staff")
    add("--switching-cost", _amount, "AMOUNT", "paid once, to move to rings")
    add("--lifetime-years", number(0.1, 100), "N", "of a node that is bought (default: 3)")
    add("--currency", _explained(parse_currency), "CODE", "of bare numbers (default: INR)")

    group = parser.add_argument_group("with --simulate or --trace")
    add("--nodes", count(1, MAX_NODES), "N", "in the fleet (default: 1)")
    add(
        "--num-prompts", count(1, MAX_REQUESTS), "N", "requests (default: 200 or more, or all rows)"
    )
    add("--request-rate", number(1e-6, 1e9), "N", "a second, in all (default: 2 for each node)")
    add("--input-len", count(1, MAX_TOKENS), "N", "the mean prompt (default: 2000)")
    add("--output-len", count(1, MAX_TOKENS), "N", "the mean output (default: 200)")
    add("--seed", count(0), "N", "(default: 0)")

    group = parser.add_argument_group("with --web")
    add("--host", str, "HOST", "(default: 127.0.0.1)")
    add("--port", count(0, 65535), "PORT", "(default: 8000)")


def check_mode(args: argparse.Namespace) -> str:
    """Return "plan", "simulate" or "web", and refuse a flag that would do nothing in it."""
    idle: tuple[str, ...]
    mode, where, idle = "plan", "without --simulate, --trace or --web", (*_SIMULATION, *_WEB)
    if args.web:
        mode, where, idle = "web", "with --web", (*_SIMULATION, "json")
    elif args.trace is not None:
        mode, where, idle = "simulate", "with --trace", (*_STREAMS, *_WEB, *_SYNTHETIC)
    elif args.simulate:
        mode, where, idle = "simulate", "with --simulate", (*_STREAMS, *_WEB)
    for name in idle:
        if getattr(args, name) is not None:
            raise StartupError(f"--{name.replace('_', '-')} has no effect {where}. Leave it out.")
    return mode


def _explained(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        try:
            return parse(text)
        except RequestError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def _amount(text: str) -> str:
    """Check an amount but keep it as text, since the web page's fields take text."""
    _explained(parse_amount)(text)
    return " ".join(text.split())
