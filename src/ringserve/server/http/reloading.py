"""Read the keys and the certificates again when their files change, and on SIGHUP."""

import logging
import os
import signal
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Generic, TypeVar

from ringserve.errors import StartupError
from ringserve.server.http.access import Access
from ringserve.server.http.file_watch import POLL_SECONDS, FileWatch
from ringserve.server.http.keys import Key
from ringserve.server.http.listener import Listener

logger = logging.getLogger(__name__)


Value = TypeVar("Value")


class Source(Generic[Value]):
    """A value that is read from files."""

    def __init__(self, read: Callable[[], Value], *paths: str | Path | None) -> None:
        self.files = FileWatch(paths)
        self.value = read()
        self.is_due = False
        self._read = read

    def read(self, is_forced: bool) -> Value:
        """Whoever forces a reload vouches that the files are whole."""
        if not (is_forced or self.is_due):
            return self.value
        self.is_due = False
        self.files.take()
        value = self._read()
        if not is_forced:
            self.files.check_whole()
        return value


class Reloader:
    """Takes over SIGHUP at once, so that one which comes while the model loads is not fatal."""

    def __init__(
        self,
        access: Access,
        keys: Source[list[Key]],
        listener: Listener,
        tls: Source[ssl.SSLContext | None],
    ) -> None:
        self._access = access
        self._keys = keys
        self._listener = listener
        self._tls = tls
        self._is_signalled = False
        self._next_poll = 0.0
        self._had_terminal = os.isatty(2)
        signal.signal(signal.SIGHUP, self._on_signal)

    def poll(self) -> bool:
        """Whether to `reload` now. Call it several times a second."""
        if time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + POLL_SECONDS
            # One at a time, so that a bad certificate does not hold up the removal of a key.
            self._keys.is_due, tls_has_changed = self._keys.files.poll(), self._tls.files.poll()
            self._tls.is_due = tls_has_changed and not self._keys.is_due
        return self._is_signalled or self._keys.is_due or self._tls.is_due

    def reload(self) -> set[str] | None:
        """Returns the names of the keys that are gone, or None if nothing could be changed."""
        is_forced, self._is_signalled = self._is_signalled, False
        try:
            keys, tls = self._keys.read(is_forced), self._tls.read(is_forced)
        except StartupError as error:
            logger.error("Nothing was reloaded. %s", error)
            return None
        has_new_tls = tls is not self._tls.value
        self._keys.value, self._tls.value = keys, tls
        if self._listener.tls is not None and tls is not None:
            self._listener.tls.current = tls
        removed = self._access.replace_keys(keys)
        logger.warning("Reloaded %d keys%s.", len(keys), " and the certificates" * has_new_tls)
        return removed

    def _on_signal(self, _number: int, _frame: FrameType | None) -> None:
        if self._had_terminal and not os.isatty(2):  # a true hang-up: nobody could stop us now
            signal.raise_signal(signal.SIGTERM)
        else:
            self._is_signalled = True
