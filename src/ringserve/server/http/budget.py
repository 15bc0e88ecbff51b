"""A limit on the bytes that all clients together may have the server hold."""

from collections.abc import Iterator
from contextlib import contextmanager

from ringserve.errors import OverloadedError
from ringserve.server.http import limits


class ByteBudget:
    """Used on the event loop only."""

    def __init__(self) -> None:
        self.held = 0

    @contextmanager
    def share(self) -> Iterator["Share"]:
        share = Share(self)
        try:
            yield share
        finally:
            share.resize(0)


class Share:
    """What one request's body, or one socket's unfinished frame, holds of the budget."""

    def __init__(self, budget: ByteBudget) -> None:
        self.size = 0
        self._budget = budget

    def check(self, size: int) -> None:
        """Large inputs get half of the budget, so that they cannot crowd small ones out."""
        most = limits.MAX_HELD_BYTES // (2 if size > limits.LARGE_BODY_BYTES else 1)
        if size > self.size and self._budget.held - self.size + size > most:
            raise OverloadedError(
                "The server holds as much input as it may. Retry shortly.",
                retry_after=5,
                reason="input_bytes",
            )

    def resize(self, size: int) -> None:
        self.check(size)
        self._budget.held += size - self.size
        self.size = size
