"""What the streams of one engine share for recall: a memory budget, threads and the splitter."""

import sqlite3
import threading
from contextlib import closing
from functools import cache, cached_property

from ringserve.config import EngineConfig
from ringserve.errors import OverloadedError, RequestError, StartupError
from ringserve.execution.memory import memory_limit
from ringserve.frontend.recall.index import recall_bytes
from ringserve.frontend.recall.passages import Splitter
from ringserve.privacy.residue import WipingExecutor
from ringserve.text.codec import Codec

DEFAULT_MEMORY_SHARE = 0.1
# They share the GIL with the event loop, so more of them would only make it wait longer.
_THREADS = 2


def recall_memory(config: EngineConfig) -> int:
    """The bytes that the streams of a server on this machine may reserve together."""
    return config.recall_memory_bytes or int(DEFAULT_MEMORY_SHARE * memory_limit())


def check_recall_flags(config: EngineConfig) -> None:
    try:
        _check(config.recall, config)
    except RequestError as error:
        raise StartupError(f"--{error}") from None


class RecallService:
    def __init__(self, config: EngineConfig, tokenizer: Codec, vocab_size: int) -> None:
        self.threads = WipingExecutor(_THREADS, "recall")
        self.tokenizer = tokenizer
        self.free_bytes = recall_memory(config)
        self._config = config
        self._vocab_size = vocab_size
        self._lock = threading.Lock()

    @cached_property
    def splitter(self) -> Splitter:
        return Splitter(self.tokenizer, self._vocab_size)

    def reserve(self, num_tokens: int) -> None:
        _check(num_tokens, self._config)
        with self._lock:
            if recall_bytes(num_tokens) > self.free_bytes:
                raise OverloadedError(
                    "Open streams hold the memory that this recall needs (--recall-memory-bytes). "
                    "Close one, ask for a smaller recall, or retry later.",
                    retry_after=5,
                    reason="recall",
                )
            self.free_bytes -= recall_bytes(num_tokens)

    def release(self, num_tokens: int) -> None:
        with self._lock:
            self.free_bytes += recall_bytes(num_tokens)


def _check(num_tokens: int, config: EngineConfig) -> None:
    if not num_tokens:
        return
    if num_tokens > config.max_recall:
        problem = f"may be at most {config.max_recall} (--max-recall). Ask for less."
    elif (needed := recall_bytes(num_tokens)) > (limit := recall_memory(config)):
        problem = (
            f"of {num_tokens} tokens needs {needed} bytes, and all streams together may have "
            f"{limit}. Ask for less, or raise --recall-memory-bytes."
        )
    elif not _has_fts5():
        problem = "needs an SQLite with FTS5 and JSON, and this Python's lacks them. Use another."
    else:
        return
    raise RequestError(f"recall {problem}", param="recall")


@cache
def _has_fts5() -> bool:
    with closing(sqlite3.connect(":memory:")) as db:
        try:
            db.executescript("CREATE VIRTUAL TABLE t USING fts5(x); SELECT * FROM json_each('[]')")
        except sqlite3.OperationalError:
            return False
    return True
