"""`ringserve chat`: a conversation without end."""

import argparse
import contextlib
import importlib
import signal
import sys
from collections.abc import Iterator

from ringserve.cli.lines import LineReader, printable
from ringserve.cli.signals import exit_on_termination
from ringserve.cli.streaming import add_stream_flags, check_input, open_stream, sampling
from ringserve.cli.terminal import Terminal
from ringserve.client import GenerateOptions, Generation, Stream, StreamEndedError, StreamError
from ringserve.errors import RingserveError

MAX_MESSAGE = 256 * 1024  # characters
FENCE = '"""'
HELP = f"""\
/pin TEXT   keep TEXT in view however long the chat goes on
/unpin N    release pin N
/ask TEXT   ask on the side; neither question nor answer stays in the chat
/quit       leave, as Ctrl-D does
{FENCE}         on a line of its own, starts and ends a message of several lines
//TEXT      a message that starts with a slash
Ctrl-C stops an answer."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_stream_flags(parser, max_tokens=1024, temperature=None)


def run(args: argparse.Namespace) -> int:
    check_input(args)
    exit_on_termination()  # leaving the `with` block erases the stream
    terminal = Terminal()
    interactive = sys.stdin.isatty()
    lines = _typed_lines() if interactive else _piped_lines(args.encoding, terminal)
    with open_stream(args, terminal.notice, format="chat") as stream:
        if interactive:
            terminal.notice(f"The model sees the last {stream.info.window:,} tokens. Try /help.")
        chat = Chat(stream, terminal, sampling(args))
        for message in _messages(lines):
            if message.strip() in ("/quit", "/exit"):
                break
            try:
                chat.handle(message)
            except StreamEndedError:
                raise
            except StreamError as error:
                terminal.notice(str(error))
    return 0


class Chat:
    def __init__(self, stream: Stream, terminal: Terminal, options: GenerateOptions) -> None:
        self._stream = stream
        self._terminal = terminal
        self._options = options
        self._pins = 0

    def handle(self, message: str) -> None:
        if not message.startswith("/") or message.startswith("//") or "\n" in message:
            self._stream.append(message[1:] if message.startswith("//") else message)
            self._answer(self._stream.start_generate(**self._options))
            return
        command, _, text = message.partition(" ")
        match command, text.strip():
            case "/ask", question if question:
                self._answer(self._stream.start_ask(question, **self._options))
            case "/pin", fact if fact:
                self._stream.append(fact + "\n", pin=str(self._pins + 1))
                self._pins += 1
                self._terminal.notice(f"Pinned as {self._pins}.")
            case "/unpin", name if name:
                self._stream.unpin(name)
                self._terminal.notice("Unpinned.")
            case _:
                self._terminal.notice(HELP)

    def _answer(self, generation: Generation) -> None:
        previous = signal.signal(signal.SIGINT, lambda *_: generation.cancel())
        try:
            reply = self._terminal.follow(generation)
        finally:
            signal.signal(signal.SIGINT, previous)
        self._terminal.show_recalled(reply)
        ending = {"length": " | cut at --max-tokens", "cancelled": " | stopped"}
        status = self._terminal.status(self._stream) + ending.get(reply.finish_reason, "")
        self._terminal.notice(f"[{status}]")


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` line editing
    while True:
        try:
            line = input("> ")
        except EOFError:
            return
        yield printable(line.encode(errors="replace").decode())


def _piped_lines(encoding: str | None, terminal: Terminal) -> Iterator[str]:
    reader = LineReader(sys.stdin.fileno(), encoding, terminal.notice)
    text = ""
    while not reader.ended:
        if line := reader.get():
            text = _bounded(text + line.text)
            if text.endswith("\n"):
                yield text[:-1]
                text = ""


def _messages(lines: Iterator[str]) -> Iterator[str]:
    for message in lines:
        if message.strip() == FENCE:
            message = ""
            for line in lines:
                if line.strip() == FENCE:
                    break
                message = _bounded(f"{message}{line}\n")
        if message.strip():
            yield message


def _bounded(message: str) -> str:
    if len(message) > MAX_MESSAGE:
        raise RingserveError(
            f"A message may have {MAX_MESSAGE:,} characters. Use `ringserve watch` for long texts."
        )
    return message
