"""A stream's latest replies, numbered and encoded: both its output queue and its resume buffer."""

from collections import deque

from ringserve.frontend.sessions.saved import SavedReplyLog
from ringserve.protocol import wire
from ringserve.protocol.limits import MAX_REPLAY_BYTES, MAX_UNSENT_BYTES


class ReplyLog:
    """Never drops a reply that was not sent, nor, with `acks`, one that was not acknowledged.

    Instead it says that it is `full`, and the stream pauses.
    """

    def __init__(self, acks: bool) -> None:
        self.acks = acks
        self.next_seq = 0
        self._sent: deque[tuple[str, int]] = deque()  # text and size
        self._unsent: deque[tuple[str, int]] = deque()
        self._bytes = 0
        self._unsent_bytes = 0

    @property
    def last_sent(self) -> int:
        return self.next_seq - len(self._unsent) - 1

    @property
    def first_seq(self) -> int:
        """Of the oldest reply that is still here."""
        return self.last_sent - len(self._sent) + 1

    @property
    def needs_reader(self) -> bool:
        return self._unsent_bytes >= MAX_UNSENT_BYTES

    @property
    def needs_ack(self) -> bool:
        return self.acks and self._bytes >= MAX_REPLAY_BYTES

    @property
    def full(self) -> bool:
        return self.needs_reader or self.needs_ack

    @property
    def overrun(self) -> bool:
        """Whether even the errors that jump the queue must stop."""
        return self.acks and self._bytes >= 2 * MAX_REPLAY_BYTES

    def add(self, reply: wire.Frame) -> None:
        self._add(wire.encode(reply | {"seq": self.next_seq}))

    def take(self) -> str | None:
        """The next reply to send."""
        if not self._unsent:
            return None
        text = self._mark_sent()
        while not self.acks and self._bytes > MAX_REPLAY_BYTES and len(self._sent) > 1:
            self._drop_oldest()
        return text

    def acknowledge(self, seq: int) -> None:
        while self._sent and self.first_seq <= seq:
            self._drop_oldest()

    def seek(self, after: int) -> None:
        """Go on from the reply after `after`, which is in `first_seq - 1 .. next_seq - 1`."""
        while self.last_sent < after:
            self.take()
        while self.last_sent > after:
            self._unsent.appendleft(self._sent.pop())
            self._unsent_bytes += self._unsent[0][1]
        if self.acks:
            self.acknowledge(after)

    def forget(self) -> None:
        """Drop every reply. One added later follows the last that was sent."""
        self.next_seq = self.last_sent + 1
        self._sent.clear()
        self._unsent.clear()
        self._bytes = self._unsent_bytes = 0

    def save(self) -> SavedReplyLog:
        replies = [text for text, _ in (*self._sent, *self._unsent)]
        return SavedReplyLog(self.next_seq, replies, len(self._unsent))

    def restore(self, saved: SavedReplyLog) -> None:
        self.next_seq = saved.next_seq - len(saved.replies)
        for text in saved.replies:
            self._add(text)
        while len(self._unsent) > saved.num_unsent:
            self._mark_sent()

    def _add(self, text: str) -> None:
        size = wire.utf8_size(text)
        self.next_seq += 1
        self._unsent.append((text, size))
        self._bytes += size
        self._unsent_bytes += size

    def _mark_sent(self) -> str:
        text, size = entry = self._unsent.popleft()
        self._unsent_bytes -= size
        self._sent.append(entry)
        return text

    def _drop_oldest(self) -> None:
        self._bytes -= self._sent.popleft()[1]
