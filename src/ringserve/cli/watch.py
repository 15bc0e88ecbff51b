"""`ringserve watch`: standing questions about whatever arrives on standard input."""

import argparse
import json
import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from ringserve.cli.lines import Line, LineReader
from ringserve.cli.signals import exit_on_termination
from ringserve.cli.streaming import add_stream_flags, check_input, open_stream, sampling
from ringserve.cli.terminal import Terminal
from ringserve.client import Reply, Stream, StreamError
from ringserve.errors import StartupError

Reason = Literal["interval", "window", "end"]

RECORD_VERSION = 1  # the format of the records that --json writes
MIN_INPUT_BUDGET = 32  # tokens of input between two rounds of questions
POLL_SECONDS = 0.5  # also how long a partial line waits for its end before it is appended
_BLANK_LINE = 2  # tokens that come between the input and a question
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ask", action="append", metavar="QUESTION", help="what to ask; may be repeated"
    )
    parser.add_argument(
        "--every",
        type=duration,
        default=30.0,
        metavar="TIME",
        help="between rounds of questions, as in 500ms, 30s, 5m or 1h (default: 30s)",
    )
    parser.add_argument(
        "--max-lag",
        type=duration,
        default=10.0,
        metavar="TIME",
        help="say so when a line has waited longer than this (default: 10s)",
    )
    parser.add_argument("--json", "--jsonl", action="store_true", help="write JSON Lines")
    parser.add_argument(
        "--schema", type=_schema, metavar="FILE", help="a JSON schema that answers must follow"
    )
    add_stream_flags(parser, max_tokens=128, temperature=0.0)


def run(args: argparse.Namespace) -> int:
    if not args.ask or not all(question.strip() for question in args.ask):
        raise StartupError('Say what to look for, as in --ask "Anything unusual?".')
    check_input(args)
    exit_on_termination()  # leaving the `with` block erases the stream
    terminal = Terminal()
    with open_stream(args, terminal.notice) as stream:
        watch = Watch(stream, terminal, args)
        if sys.stdin.isatty():
            terminal.notice("Reading from the keyboard; Ctrl-D ends the input.")
        try:
            watch.run(LineReader(sys.stdin.fileno(), args.encoding, terminal.notice))
        finally:
            terminal.clear_status()
    return 0


class Watch:
    """Feeds lines to a stream, and asks before any line could leave the window unexamined."""

    def __init__(self, stream: Stream, terminal: Terminal, args: argparse.Namespace) -> None:
        self._stream = stream
        self._terminal = terminal
        self._args = args
        self._options = sampling(args)
        if args.schema is not None:
            self._options["structured_outputs"] = {"json": args.schema}
        self._input_budget = self._measure_input_budget()
        # A regular file is all there at once, so lag means nothing for it.
        self._is_live = not stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode)
        self._lag = 0.0
        self._behind = False
        self._next_status = 0.0
        self._begin_round()

    def run(self, reader: LineReader) -> None:
        while not reader.ended:
            line = reader.get(timeout=min(POLL_SECONDS, self._args.every))
            if line is not None:
                self._note_lag(time.monotonic() - line.arrived)
                for text in _chunks(line.text, self._input_budget // 2):
                    self._append(text, line)
            elif not self._stream.pending:
                self._stream.flush()  # raises if the stream has ended while the input was quiet
                self._note_lag(0.0)
            if self._lines and time.monotonic() >= self._due:
                self._ask_round("interval")
            self._refresh_status()
        if self._lines:
            self._ask_round("end")

    def _measure_input_budget(self) -> int:
        """The tokens of input that fit in the window beside the longest question and its answer."""
        nothing = self._options | {"max_tokens": 0}
        costs = [self._stream.ask(each, **nothing).usage.prompt_tokens for each in self._args.ask]
        reserved = max(costs) + _BLANK_LINE + int(self._args.max_tokens)
        if self._stream.info.window < reserved + MIN_INPUT_BUDGET:
            raise StartupError(
                f"A question and its answer take up to {reserved} of the window's "
                f"{self._stream.info.window} tokens. Use a --window of at least "
                f"{reserved + MIN_INPUT_BUDGET}, or a smaller --max-tokens."
            )
        return self._stream.info.window - reserved

    def _begin_round(self) -> None:
        self._lines: tuple[int, int] | None = None  # the first and last unexamined line
        self._round_start = self._stream.position
        self._rebuilds = self._stream.rebuilds
        self._unexamined_tokens = 0  # an upper bound
        self._due = time.monotonic() + self._args.every

    def _append(self, text: str, line: Line) -> None:
        # Bytes are an upper bound on tokens, so the exact count is needed only near the budget.
        size = len(text.encode())
        if self._unexamined_tokens + size > self._input_budget:
            self._stream.flush()
            self._unexamined_tokens = self._stream.position - self._round_start
            count_lost = self._stream.rebuilds != self._rebuilds
            if count_lost or self._unexamined_tokens + size > self._input_budget:
                self._ask_round("window")
        self._stream.feed(text)
        self._unexamined_tokens += size
        self._lines = (self._lines[0] if self._lines else line.number, line.number)

    def _ask_round(self, reason: Reason) -> None:
        assert self._lines is not None
        self._stream.flush()
        first, last = self._lines
        for question in self._args.ask:
            if not self._args.json:
                lines = f"line {first:,}" if first == last else f"lines {first:,}-{last:,}"
                self._terminal.write(f"[{datetime.now():%H:%M:%S}, {lines}] {question}\n")
            reply = self._ask(question)
            if self._args.json:
                speed = self._terminal.ms_per_token
                self._emit(
                    "answer",
                    question=question,
                    answer=reply.text,
                    finish_reason=reply.finish_reason,
                    reason=reason,
                    first_line=first,
                    last_line=last,
                    position=reply.position,
                    evicted=reply.evicted,
                    ms_per_token=speed and round(speed, 2),
                )
            elif reply.finish_reason == "length":
                self._terminal.write("[cut at --max-tokens]\n")
        if not self._args.json and not sys.stderr.isatty():
            self._terminal.notice(f"[{self._terminal.status(self._stream)}]")
        self._begin_round()

    def _ask(self, question: str) -> Reply:
        while True:
            try:
                generation = self._stream.start_ask(question, **self._options)
                return self._terminal.follow(generation, echo=not self._args.json)
            except StreamError as error:
                # A restart interrupts the answer. The client rebuilds the stream, so ask again.
                if error.code != "interrupted":
                    raise

    def _note_lag(self, lag: float) -> None:
        self._lag = lag
        # Hysteresis: a lag that hovers around the limit is reported only once.
        limit = self._args.max_lag / 2 if self._behind else self._args.max_lag
        if not self._is_live or (lag > limit) == self._behind:
            return
        self._behind = not self._behind
        if self._args.json:
            self._emit("behind" if self._behind else "caught_up", lag_seconds=round(lag, 3))
        self._terminal.notice(
            f"Falling behind: input has waited {lag:.1f} s. Nothing is dropped. To keep up, filter "
            "the input, lower --max-tokens or use a faster model."
            if self._behind
            else "Caught up with the input."
        )

    def _refresh_status(self) -> None:
        if time.monotonic() >= self._next_status:
            self._next_status = time.monotonic() + POLL_SECONDS / 2
            behind = f" | {self._lag:.0f} s behind" if self._behind else ""
            self._terminal.show_status(self._terminal.status(self._stream) + behind)

    def _emit(self, kind: str, **fields: Any) -> None:
        now = datetime.now().astimezone().isoformat(timespec="milliseconds")
        record = {"version": RECORD_VERSION, "type": kind, "time": now, **fields}
        self._terminal.write(json.dumps(record) + "\n")


def _chunks(text: str, size: int) -> Iterator[str]:
    """Cut text into chunks of at most `size` bytes, before a space where there is one."""
    while len(chunk := text.encode()[:size].decode(errors="ignore")) < len(text):
        space = chunk.rfind(" ")
        end = space if space > 0 else len(chunk)
        yield text[:end]
        text = text[end:]
    yield text


def duration(text: str) -> float:
    match = re.fullmatch(r"(\d{0,9}\.?\d{1,9}) *(ms|s|m|h)?", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 500ms, 30s, 5m or 1h")
    return float(match[1]) * _SECONDS[match[2] or "s"]


def _schema(path: str) -> dict[str, Any]:
    try:
        schema = json.loads(Path(path).read_bytes())  # from bytes, it detects a BOM and UTF-16
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"{path} is not JSON at line {error.lineno}") from None
    except UnicodeDecodeError:
        raise argparse.ArgumentTypeError(f"{path} is not UTF-8 or UTF-16 text") from None
    if not isinstance(schema, dict):
        raise argparse.ArgumentTypeError(f"{path} must hold a JSON object")
    return schema
