"""`ringserve watch`: standing questions about whatever arrives on standard input."""

import argparse
import json
import math
import os
import re
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from ringserve.cli.keyed_pins import KeyedPins
from ringserve.cli.lines import MAX_CHUNK, Line, LineReader
from ringserve.cli.signals import exit_on_termination
from ringserve.cli.streaming import add_stream_flags, check_input, open_stream, sampling
from ringserve.cli.terminal import Terminal
from ringserve.cli.triggers import Silence, SurpriseThreshold, regex, surprise
from ringserve.cli.values import count
from ringserve.client import Reply, Stream, StreamError
from ringserve.errors import StartupError
from ringserve.protocol.limits import DEFAULT_RECALL_TOKENS

Reason = Literal["interval", "window", "end", "match", "surprise"]

RECORD_VERSION = 1  # the format of the records that --json writes
MIN_INPUT_BUDGET = 32  # tokens of input between two rounds of questions
POLL_SECONDS = 0.5  # also how long a partial line waits for its end before it is appended
DEFAULT_EVERY = 30.0
MAX_UNSENT_LINES = 256  # of --recall-only, which are sent together
_QUOTE = "This line has just arrived:\n{}\n\n{}"
_BLANK_LINE = 2  # tokens that come between the input and a question
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ask", action="append", metavar="QUESTION", help="what to ask; may be repeated"
    )
    parser.add_argument(
        "--every",
        type=duration,
        default=DEFAULT_EVERY,
        metavar="TIME",
        help="between rounds of questions, as in 500ms, 30s, 5m or 1h (default: 30s, or no "
        "such rounds with --when or --when-surprised)",
    )
    parser.add_argument(
        "--when",
        type=regex,
        action="append",
        metavar="REGEX",
        help="ask about each line that matches; may be repeated",
    )
    parser.add_argument(
        "--when-surprised", action="store_true", help="ask about lines that surprise the model"
    )
    parser.add_argument(
        "--when-silent", type=duration, metavar="TIME", help="say so when no input comes this long"
    )
    parser.add_argument(
        "--pin-by", type=regex, metavar="REGEX", help="keep the latest line for each captured key"
    )
    parser.add_argument(
        "--pin-budget", type=count(1), metavar="N", help="tokens for --pin-by (default: 256)"
    )
    parser.add_argument(
        "--recall-only",
        action="store_true",
        help="with --recall, the model reads only the lines of --when and --pin-by",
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
    _check_flags(args)
    check_input(args)
    exit_on_termination()  # leaving the `with` block erases the stream
    terminal = Terminal()
    with open_stream(args, terminal.notice, pin_budget=args.pin_budget) as stream:
        watch = Watch(stream, terminal, args)
        if sys.stdin.isatty():
            terminal.notice("Reading from the keyboard; Ctrl-D ends the input.")
        try:
            watch.run(LineReader(sys.stdin.fileno(), args.encoding, terminal.notice))
        finally:
            terminal.clear_status()
    return 0


def _check_flags(args: argparse.Namespace) -> None:
    has_trigger = args.when or args.when_surprised or args.when_silent
    if not (args.ask or has_trigger) or not all(question.strip() for question in args.ask or ()):
        raise StartupError('Say what to look for, as in --ask "Anything unusual?".')
    if args.pin_budget and not args.pin_by:
        raise StartupError("--pin-budget is for --pin-by. Add that, or remove it.")
    if args.recall_only and args.when_surprised:
        raise StartupError(
            "--when-surprised needs the model to read each line; drop --recall-only."
        )
    for_answers = args.schema, args.pin_by, args.recall, args.every is not DEFAULT_EVERY
    if not args.ask and any(for_answers):
        raise StartupError("--every, --schema, --pin-by and --recall need a question. Add --ask.")


class Watch:
    """Feeds lines to a stream, and asks about those that a trigger picks.

    Without such a trigger, it asks before any line could leave the window unexamined.
    """

    def __init__(self, stream: Stream, terminal: Terminal, args: argparse.Namespace) -> None:
        self._stream = stream
        self._terminal = terminal
        self._args = args
        self._questions: list[str] = args.ask or []
        picks_lines = args.when or args.when_surprised
        self._has_rounds = args.ask and (not picks_lines or args.every is not DEFAULT_EVERY)
        self._threshold = SurpriseThreshold() if args.when_surprised else None
        self._silence = Silence(args.when_silent or math.inf, time.monotonic())
        self._pins = KeyedPins(stream, args.pin_by, terminal.notice) if args.pin_by else None
        self._unsent: list[str] = []
        self._line_so_far = ""  # of a line that comes in parts and has not matched yet
        self._picked = 0  # the number of the latest line that a trigger picked
        self._options = sampling(args)
        if stream.info.recall:
            self._options["recall_tokens"] = min(DEFAULT_RECALL_TOKENS, stream.info.window // 3)
        elif args.recall_only:
            raise StartupError("--recall-only needs --recall, as in --recall 1M.")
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
        timeout = min(POLL_SECONDS, self._args.every, self._args.when_silent or math.inf)
        while not reader.ended:
            line = reader.get(timeout)
            if line is not None:
                self._note_silence(self._silence.heard(line.arrived))
                self._note_lag(time.monotonic() - line.arrived)
                self._take(line)
            else:
                self._note_silence(None if reader.ended else self._silence.check(time.monotonic()))
                if not self._stream.pending:
                    self._stream.flush()  # raises if the stream has ended while the input was quiet
                    self._note_lag(0.0)
            if self._lines and time.monotonic() >= self._due:
                self._ask_round("interval")
            if time.monotonic() >= self._next_status:
                self._send_unsent()
                self._refresh_status()
        if self._lines:
            self._ask_round("end")

    def _measure_input_budget(self) -> int:
        """The tokens of input that fit in the window beside a question, its recall and answer."""
        nothing = self._options | {"max_tokens": 0, "recall_tokens": 0}
        costs = [self._stream.ask(each, **nothing).usage.prompt_tokens for each in self._questions]
        reserved = max(costs) + _BLANK_LINE + int(self._args.max_tokens) if costs else 0
        reserved += self._options.get("recall_tokens") or 0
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

    def _take(self, line: Line) -> None:
        whole = self._line_so_far + line.text
        self._line_so_far = "" if whole.endswith("\n") else whole[-MAX_CHUNK:]
        whole = whole.removesuffix("\n")
        is_match = any(pattern.search(whole) for pattern in self._args.when or ())
        pin = self._pins.name(line.text.removesuffix("\n")) if self._pins else None
        if self._args.recall_only and not is_match and pin is None:
            self._unsent.append(line.text)
            self._note_unexamined(line)
            if len(self._unsent) >= MAX_UNSENT_LINES:
                self._send_unsent()
            return
        self._send_unsent()
        # A pin is one append, so its line is cut only if the window could not hold it.
        size = self._input_budget if pin else self._input_budget // 2
        score = 0.0
        for text in _chunks(line.text, size):
            score += surprise(self._append(text, line, pin))
            pin = None
        threshold = self._threshold.exceeded_by(score, whole) if self._threshold else None
        if is_match:
            self._pick(line.number, whole, "match")
        elif threshold is not None:
            scores = {"surprise": round(score, 1), "threshold": round(threshold, 1)}
            self._pick(line.number, whole, "surprise", **scores)

    def _append(self, text: str, line: Line, pin: str | None) -> Sequence[float | None]:
        """Return the tokens' log-probabilities, if surprise is measured."""
        # Bytes are an upper bound on tokens, so the exact count is needed only near the budget.
        size, is_scored = len(text.encode()), self._args.when_surprised
        if self._lines and self._unexamined_tokens + size > self._input_budget:
            self._stream.flush()
            self._unexamined_tokens = self._stream.position - self._round_start
            count_lost = self._stream.rebuilds != self._rebuilds
            if count_lost or self._unexamined_tokens + size > self._input_budget:
                self._ask_round("window")
        self._unexamined_tokens += size
        self._note_unexamined(line)
        if self._pins is not None and pin is not None:
            return self._pins.append(text, pin, is_scored).logprobs or ()
        if is_scored:
            return self._stream.append(text, logprobs=True).logprobs or ()
        self._stream.feed(text)
        return ()

    def _note_unexamined(self, line: Line) -> None:
        if self._has_rounds:
            self._lines = (self._lines[0] if self._lines else line.number, line.number)

    def _send_unsent(self) -> None:
        if self._unsent:
            self._stream.feed("".join(self._unsent), recall_only=True)
            self._unsent.clear()

    def _pick(self, number: int, text: str, reason: Reason, **scores: float) -> None:
        if number == self._picked:
            return
        self._picked = number
        if self._args.json:
            self._emit("trigger", reason=reason, line=number, text=text, **scores)
        else:
            self._terminal.write(f"[{datetime.now():%H:%M:%S}, line {number:,}, {reason}] {text}\n")
        self._ask_all(reason, number, number, next(_chunks(text, self._input_budget // 2)))

    def _ask_round(self, reason: Reason) -> None:
        assert self._lines is not None
        self._send_unsent()
        self._ask_all(reason, *self._lines)
        if not self._args.json and not sys.stderr.isatty():
            self._terminal.notice(f"[{self._terminal.status(self._stream)}]")
        self._begin_round()

    def _ask_all(self, reason: Reason, first: int, last: int, quote: str | None = None) -> None:
        self._stream.flush()
        for question in self._questions:
            if not self._args.json:
                lines = f"line {first:,}" if first == last else f"lines {first:,}-{last:,}"
                self._terminal.write(f"[{datetime.now():%H:%M:%S}, {lines}] {question}\n")
            reply = self._ask(question if quote is None else _QUOTE.format(quote, question))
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
                    recalled=list(map(asdict, reply.recalled)),
                )
                continue
            if reply.finish_reason == "length":
                self._terminal.write("[cut at --max-tokens]\n")
            self._terminal.show_recalled(reply)

    def _ask(self, question: str) -> Reply:
        while True:
            try:
                generation = self._stream.start_ask(question, **self._options)
                return self._terminal.follow(generation, echo=not self._args.json)
            except StreamError as error:
                # A restart interrupts the answer. The client rebuilds the stream, so ask again.
                if error.code != "interrupted":
                    raise

    def _note_silence(self, seconds: float | None) -> None:
        if seconds is not None and self._args.json:
            self._emit("silence", seconds=round(seconds, 3))
        elif seconds is not None:
            self._terminal.write(f"[{datetime.now():%H:%M:%S}] No input for {seconds:.1f} s.\n")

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
