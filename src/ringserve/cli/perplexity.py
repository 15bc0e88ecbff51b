"""`ringserve perplexity`: how well the model, in the chosen formats, predicts a text."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING

from ringserve.cli.flags import add_engine_flags, engine_config
from ringserve.cli.lines import LineDecoder, encoding_name
from ringserve.cli.values import count
from ringserve.errors import StartupError
from ringserve.progress import progress_bar

if TYPE_CHECKING:
    from ringserve.text.tokenizer import Tokenizer

MAX_TEXT_BYTES = 16 << 20
_SPARE_TOKENS = 64  # where a text is cut, its last few tokens may not be those of the whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--file", "-f", metavar="FILE", help="the text, or - for standard input")
    add("--tokens", type=count(2), metavar="N", help="read only the first N tokens")
    add("--last", type=count(1), metavar="N", help="average only the last N of those read")
    add("--encoding", type=encoding_name, metavar="NAME", help="(default: UTF-8, UTF-16 or UTF-32)")
    add("--json", action="store_true", help="write JSON")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.file is None:
        raise StartupError("Name the text with --file, as in --file book.txt.")
    text = read_text(args.file, args.encoding)

    # Imported late, so that --help and a wrong flag or file are answered at once.
    from ringserve.frontend.engine import Engine
    from ringserve.measure.perplexity import measure_perplexity

    with closing(Engine(engine_config(args))) as engine:
        ids = first_tokens(engine.tokenizer, text, args.tokens)
        with progress_bar("Scoring", len(ids) - 1, args.use_tqdm_on_load) as advance:
            result = measure_perplexity(engine, ids, args.last, advance)
    if args.json:
        setup = {"version": 1, "model": args.model, "engine": engine.runner.description}
        print(json.dumps(setup | asdict(result)))
        return 0
    ring = f"{result.attention_sinks} sinks, window {result.window}" if result.window else "no ring"
    print(f"{args.model}, {engine.runner.description}")
    print(f"{result.tokens:,} tokens read ({ring}), {result.evicted_tokens:,} evicted")
    print(f"Perplexity of the last {result.scored_tokens:,}: {result.perplexity:.3f}")
    return 0


def read_text(path: str, encoding: str | None) -> str:
    """The same text whichever way it was saved: in NFC, with a line feed after every line."""
    name = "Standard input" if path == "-" else path
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise StartupError(f"{name} cannot be read: {error.strerror}. Check --file.") from None
    if len(data) > MAX_TEXT_BYTES:
        raise StartupError(
            f"{name} is larger than {MAX_TEXT_BYTES >> 20} MiB. Give a part of it, as `head` does."
        )
    decoder = LineDecoder(encoding)
    text = "".join(decoder.push(data, final=True))
    if (damage := text.find("\ufffd")) >= 0:
        line = text.count("\n", 0, damage) + 1
        fault = f"{name}, line {line}, has bytes that are not {decoder.encoding} text."
        if encoding is None:
            raise StartupError(f"{fault} Name its encoding, as in --encoding cp1252.")
        print(f"Note: {fault} They are scored as U+FFFD.", file=sys.stderr)
    if not text.strip():
        raise StartupError(f"{name} holds no text. Check --file.")
    return text


def first_tokens(tokenizer: "Tokenizer", text: str, limit: int | None) -> Sequence[int]:
    """Tokenise no more of a long text than `limit` tokens need."""
    end = len(text) if limit is None else 8 * (limit + _SPARE_TOKENS)
    while True:
        ids = tokenizer.encode(text[:end], add_special_tokens=True)
        if limit is None or end >= len(text) or len(ids) >= limit + _SPARE_TOKENS:
            return ids[:limit]
        end *= 2
