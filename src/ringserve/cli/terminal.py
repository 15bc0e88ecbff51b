"""What `chat` and `watch` show: answers on standard output, all else on standard error."""

import io
import shutil
import sys
import time
from datetime import datetime

from ringserve.cli.lines import printable
from ringserve.client import Generation, Reply, Stream


class Terminal:
    def __init__(self) -> None:
        self.ms_per_token: float | None = None  # of the latest answer that was long enough to time
        self._status_shown = False
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # a locale may lack the model's characters

    def write(self, text: str) -> None:
        self.clear_status()
        print(printable(text), end="", flush=True)

    def notice(self, text: str) -> None:
        self.clear_status()
        print(text, file=sys.stderr, flush=True)

    def show_recalled(self, reply: Reply) -> None:
        for passage in reply.recalled:
            arrived = datetime.fromtimestamp(passage.time)
            self.notice(f"[recalled from {arrived:%H:%M:%S}] {printable(passage.text)}")

    def status(self, stream: Stream) -> str:
        speed = "" if self.ms_per_token is None else f" | {self.ms_per_token:.1f} ms/token"
        return f"position {stream.position:,} | evicted {stream.evicted:,}{speed}"

    def show_status(self, text: str) -> None:
        """Redraw the status line in place, if standard error is a terminal."""
        if sys.stderr.isatty():
            width = shutil.get_terminal_size().columns - 1
            print(f"\r{text[:width]}\x1b[K", end="", file=sys.stderr, flush=True)
            self._status_shown = True

    def clear_status(self) -> None:
        if self._status_shown:
            self._status_shown = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def follow(self, generation: Generation, *, echo: bool = True) -> Reply:
        """Wait for an answer and time it, printing it as it comes."""
        first = 0.0
        try:
            for count, token in enumerate(generation):
                if count:
                    self.ms_per_token = 1000 * (time.monotonic() - first) / count
                else:
                    first = time.monotonic()
                if echo:
                    self.write(token.text)
        finally:
            if echo:
                self.write("\n")
        return generation.result()
