"""`ringserve bench`: speed on this machine, beside what the machine allows."""

import argparse
import json
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING

from ringserve.cli.flags import add_engine_flags, engine_config
from ringserve.cli.values import count
from ringserve.errors import StartupError
from ringserve.measure.workload import RING_WORKS, WORKS, Sizes, Work
from ringserve.progress import progress_bar

if TYPE_CHECKING:
    from ringserve.measure.speed import Speed

_SIZES = {
    "decode_tokens": (1 << 16, "generated on a full ring in a round"),
    "prefill_tokens": (1 << 16, "in a new prompt, and in an append to a full ring"),
    "batch_size": (4096, "requests at once"),
    "input_len": (1 << 16, "prompt tokens of each"),
    "output_len": (1 << 16, "output tokens of each"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", action="append", choices=WORKS, help="time this work; may be repeated"
    )
    add_work_flags(parser)
    parser.add_argument("--json", action="store_true", help="write JSON")
    add_engine_flags(parser)


def add_work_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rounds", type=count(1, 1000), default=3, metavar="N", help="of each work (default: 3)"
    )
    for name, (most, summary) in _SIZES.items():
        parser.add_argument(
            "--" + name.replace("_", "-"),
            type=count(1, most),
            default=getattr(Sizes, name),
            metavar="N",
            help=f"{summary} (default: %(default)s)",
        )


def work_sizes(args: argparse.Namespace, depth: int) -> Sizes:
    return Sizes(depth=depth, **{name: getattr(args, name) for name in _SIZES})


def run(args: argparse.Namespace) -> int:
    # Imported late, so that --help and a wrong flag are answered at once.
    import asyncio

    from ringserve.frontend.engine import Engine
    from ringserve.measure.speed import measure_speed

    with closing(Engine(engine_config(args))) as engine:
        sizes = work_sizes(args, engine.default_window + args.attention_sinks)
        works = [work for work in WORKS if work in (args.only or WORKS)]
        _check(works, sizes, engine.default_window, engine.max_model_len)
        with progress_bar("Timing", len(works) * args.rounds, args.use_tqdm_on_load) as advance:
            speeds = asyncio.run(measure_speed(engine, sizes, works, args.rounds, advance))
    if args.json:
        setup = {"version": 1, "model": args.model, "engine": engine.runner.description}
        print(json.dumps({**setup, **asdict(sizes), "results": list(map(asdict, speeds))}))
    else:
        print(f"{args.model}, {engine.runner.description}\n")
        print(_table(speeds))
    return 0


def _check(works: list[Work], sizes: Sizes, window: int, max_model_len: int) -> None:
    """Before any timing, so that a long run does not fail at its end."""
    if not window and set(works) & set(RING_WORKS):
        raise StartupError(
            "No stream fits this model and cache. Raise --kv-cache-memory-bytes, or pass "
            "--only prefill --only batch."
        )
    for work, length, flags in (
        ("prefill", sizes.prefill_tokens + 1, "--prefill-tokens"),
        ("batch", sizes.input_len + sizes.output_len, "--input-len or --output-len"),
    ):
        if work in works and length > max_model_len:
            raise StartupError(
                f"The {work} needs {length} tokens in a request, and --max-model-len is "
                f"{max_model_len}. Lower {flags}."
            )


def _table(speeds: "list[Speed]") -> str:
    rows, notes = [("", "tokens/s", "ms", "floor, ms", "over the floor")], []
    for speed in speeds:
        floor = speed.floor_seconds
        rows.append(
            (
                speed.title,
                f"{speed.tokens_per_second:,.1f}",
                f"{speed.seconds * 1e3:,.2f}",
                f"{floor * 1e3:,.2f}" if floor else "-",
                f"{speed.seconds / floor:.2f}x" if floor else "-",
            )
        )
        if speed.p99_seconds is not None:
            notes.append(
                f"99% of the stream's tokens took at most {speed.p99_seconds * 1e3:.2f} ms."
            )
    if bandwidth := speeds[0].read_bytes_per_second:
        notes.append(f"Memory is read at {bandwidth / 1e9:.1f} GB/s.")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
    return "\n".join([*lines, "", *notes]).rstrip()
