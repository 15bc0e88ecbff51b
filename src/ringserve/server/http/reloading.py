"""Read the keys and the certificates again on SIGHUP."""

import logging
import os
import signal
import ssl
from collections.abc import Callable
from types import FrameType

from ringserve.errors import StartupError
from ringserve.server.http.access import Access
from ringserve.server.http.keys import Key
from ringserve.server.http.listener import Listener

logger = logging.getLogger(__name__)


class Reloader:
    """Takes over SIGHUP at once, so that one which comes while the model loads is not fatal."""

    def __init__(
        self,
        access: Access,
        read_keys: Callable[[], list[Key]],
        listener: Listener,
        read_tls: Callable[[], ssl.SSLContext | None],
    ) -> None:
        self.is_wanted = False
        self._access = access
        self._read_keys = read_keys
        self._listener = listener
        self._read_tls = read_tls
        self._had_terminal = os.isatty(2)
        signal.signal(signal.SIGHUP, self._on_signal)

    def reload(self) -> set[str] | None:
        """Returns the names of the keys that are gone, or None if nothing could be changed."""
        self.is_wanted = False
        try:
            keys, tls = self._read_keys(), self._read_tls()
        except StartupError as error:
            logger.error("Nothing was reloaded. %s", error)
            return None
        if self._listener.tls is not None and tls is not None:
            self._listener.tls.current = tls
        removed = self._access.replace_keys(keys)
        logger.warning("Reloaded %d keys%s.", len(keys), " and the certificates" if tls else "")
        return removed

    def _on_signal(self, _number: int, _frame: FrameType | None) -> None:
        if self._had_terminal and not os.isatty(2):  # a true hang-up: nobody could stop us now
            signal.raise_signal(signal.SIGTERM)
        else:
            self.is_wanted = True
