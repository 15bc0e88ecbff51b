"""A socket's hold on a session."""

import asyncio
from collections import deque

from ringserve.protocol import wire


class Attachment:
    """What a session, its socket's reader and its socket's writer tell each other."""

    def __init__(self) -> None:
        self.extra: deque[str] = deque()  # sent before the log's replies, or after a release
        self.close_code = wire.NORMAL_CLOSURE
        self.broken = False  # nothing can be sent, though frames may be left to read
        self.sendable = asyncio.Event()  # wakes the writer
        self.answered = asyncio.Event()  # wakes a reader that waits for room in the queue
        self.sent = asyncio.Event()  # wakes a reader that waits for room in the log
        self.released = asyncio.Event()

    def release(self) -> None:
        self.released.set()
        self._wake_all()

    def mark_broken(self) -> None:
        self.broken = True
        self._wake_all()

    def _wake_all(self) -> None:
        for event in (self.sendable, self.answered, self.sent):
            event.set()
