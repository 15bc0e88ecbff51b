"""How many choices may be queued, and how many streams may be open."""

import threading
from collections import Counter

from ringserve.errors import OverloadedError


class Quota:
    """A key alone may take all of `limit`.

    Accepted work is never dropped, so a key below its fair share is let in above the limit, up to
    `ceiling`. The others are then refused until they are back under theirs.
    """

    def __init__(
        self, limit: int, ceiling: int, name: str, retry_after: float, reason: str
    ) -> None:
        self.limit = limit
        self.taken = 0
        self._ceiling = ceiling
        self._message = f"The server has its limit of {limit} {name}. Retry shortly."
        self._retry_after = retry_after
        self._reason = reason
        self._by_owner: Counter[str] = Counter()
        self._lock = threading.RLock()

    @classmethod
    def of_choices(cls, limit: int) -> "Quota":
        return cls(limit, 2 * limit, "requests (--max-num-queued-reqs)", 1, "queue_full")

    @classmethod
    def of_streams(cls, limit: int) -> "Quota":
        return cls(limit, limit, "streams (--max-streams)", 5, "max_streams")

    def check(self, owner: str = "", count: int = 1) -> None:
        with self._lock:
            share = -(-self.limit // (len(self._by_owner) + (owner not in self._by_owner)))
            is_within_share = self._by_owner[owner] + count <= share
            if self.taken + count > (self._ceiling if is_within_share else self.limit):
                raise OverloadedError(
                    self._message, retry_after=self._retry_after, reason=self._reason
                )

    def take(self, owner: str = "", count: int = 1) -> None:
        with self._lock:
            self.check(owner, count)
            self.taken += count
            self._by_owner[owner] += count

    def give_back(self, owner: str = "", count: int = 1) -> None:
        with self._lock:
            self.taken -= count
            self._by_owner[owner] -= count
            if not self._by_owner[owner]:
                del self._by_owner[owner]
