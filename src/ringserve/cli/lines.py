"""Reads lines of text from a pipe or a file, as people and their programs really write them."""

import argparse
import codecs
import io
import json
import os
import queue
import re
import threading
import time
import unicodedata
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ringserve.errors import RingserveError

MAX_CHUNK = 1024  # characters; a longer line is delivered in chunks
READ_BYTES = 16 * 1024
MAX_WAITING_READS = 64  # when this many reads are queued, the pipe blocks its writer

# Colours and cursor moves, other control characters, and the BOMs of files that were joined.
_NOT_TEXT = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff]")


def printable(text: str) -> str:
    """Remove escape sequences and control characters, so that text cannot steer a terminal."""
    return _NOT_TEXT.sub("", text)


def encoding_name(name: str) -> str:
    """The argparse type of --encoding."""
    try:
        "a".encode(name)  # unlike `codecs.lookup`, this also refuses codecs such as base64
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding, as cp1252 is") from None
    return codecs.lookup(name).name


class LineDecoder:
    """Decodes bytes into lines. The result does not depend on how the bytes were split."""

    def __init__(self, encoding: str | None = None) -> None:
        self.encoding = encoding
        self._head = b""  # the first bytes, held until there are enough to detect the encoding
        self._decoder: io.IncrementalNewlineDecoder | None = None
        self._text = ""
        self._in_line = False

    def push(self, data: bytes, final: bool = False) -> list[str]:
        if self._decoder is None:
            data = self._head = self._head + data
            if self.encoding is None and self._head.startswith(bytes(4)):
                # A log that was truncated under its writer starts with a run of zero bytes.
                data = self._head.lstrip(b"\0")
                self._head = bytes(4) + data  # the run may go on in the next read
            if not (final or _is_enough_to_detect(data)):
                return []
            self.encoding = self.encoding or json.detect_encoding(data)
            decoder = codecs.getincrementaldecoder(self.encoding)(errors="replace")
            self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
            self._head = b""
        try:
            text = self._text + self._decoder.decode(data, final)
        except UnicodeError:  # "utf-16" raises without a BOM, whatever it is told about errors
            raise RingserveError(
                f"The input cannot be read as {self.encoding}. Leave --encoding out, or name the "
                "byte order, as in utf-16-le."
            ) from None
        chunks, start = [], 0
        while (end := _chunk_end(text, start)) > start:
            chunks.append(text[start:end])
            start = end
        self._text = text[start:]
        lines = self._cleaned(chunks)
        if final and (self._in_line or printable(self._text)):
            lines += self._cleaned([self._text + "\n"])
        return lines

    def unfinished(self) -> list[str]:
        """Return the start of a line whose end has not arrived yet."""
        text, self._text = self._text, ""
        return self._cleaned([text])

    def _cleaned(self, chunks: list[str]) -> list[str]:
        lines = [unicodedata.normalize("NFC", text) for text in map(printable, chunks) if text]
        if lines:
            self._in_line = not lines[-1].endswith("\n")
        return lines


def _is_enough_to_detect(head: bytes) -> bool:
    """A short first line such as "y\\n" must not wait for a fourth byte that may never come."""
    return len(head) >= 4 or (len(head) >= 2 and head.isascii() and 0 not in head)


def _chunk_end(text: str, start: int) -> int:
    """The end of the line, or of a long line's next chunk; `start` if neither has arrived."""
    limit = start + MAX_CHUNK
    if (newline := text.find("\n", start, limit)) >= 0:
        return newline + 1
    if len(text) < limit:
        return start
    space = text.rfind(" ", start + 1, limit)
    return space if space > 0 else limit


@dataclass(frozen=True, slots=True)
class Line:
    text: str  # if it has no final line feed, the next `Line` continues it
    number: int
    arrived: float  # on the monotonic clock


class LineReader:
    """Reads on its own thread, so that each line is timestamped even while the model is busy."""

    def __init__(
        self, descriptor: int, encoding: str | None, notice: Callable[[str], None]
    ) -> None:
        self._decoder = LineDecoder(encoding)
        self._notice = notice
        self._reads: queue.Queue[tuple[bytes | OSError, float]] = queue.Queue(MAX_WAITING_READS)
        self._lines: deque[Line] = deque()
        self._number = 1
        self._arrived = 0.0
        self._at_end = False
        self._noticed = False
        threading.Thread(target=self._read, args=(descriptor,), daemon=True).start()

    @property
    def ended(self) -> bool:
        return self._at_end and not self._lines

    def get(self, timeout: float | None = None) -> Line | None:
        """Return the next line, waiting for one read at most. A timeout yields a partial line."""
        if not self._lines and not self._at_end:
            try:
                data, self._arrived = self._reads.get(timeout=timeout)
            except queue.Empty:
                self._add(self._decoder.unfinished())
            else:
                if isinstance(data, OSError):
                    raise RingserveError(f"Cannot read the input: {data.strerror}.")
                self._at_end = not data
                self._add(self._decoder.push(data, final=self._at_end))
        return self._lines.popleft() if self._lines else None

    def _add(self, texts: list[str]) -> None:
        for text in texts:
            if "\ufffd" in text and not self._noticed:
                self._noticed = True
                self._notice(
                    f"Line {self._number} has bytes that are not {self._decoder.encoding}; such "
                    "bytes are read as \ufffd. Name the input's encoding, as in --encoding cp1252."
                )
            self._lines.append(Line(text, self._number, self._arrived))
            self._number += text.endswith("\n")

    def _read(self, descriptor: int) -> None:
        # A thread blocked in `sys.stdin.read` would hold stdin's lock while Python exits.
        try:
            while data := os.read(descriptor, READ_BYTES):
                self._reads.put((data, time.monotonic()))
            self._reads.put((b"", time.monotonic()))
        except OSError as error:
            self._reads.put((error, time.monotonic()))
