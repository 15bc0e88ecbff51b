"""How many choices may be queued, and how many streams may be open."""

import threading
from collections import Counter
from dataclasses import dataclass

from ringserve.errors import OverloadedError


@dataclass
class Quota:
    """A key alone may take all of `limit`.

    Accepted work is never dropped, so a key below its fair share is let in above the limit, up to
    `ceiling`. The others are then refused until they are back under theirs.
    """

    name: str  # of what is counted, for the error
    limit: int
    ceiling: int
    retry_after: float
    reason: str
    taken: int = 0

    def __post_init__(self) -> None:
        self._by_owner: Counter[str] = Counter()
        self._lock = threading.RLock()

    def check(self, owner: str = "", count: int = 1) -> None:
        with self._lock:
            share = -(-self.limit // (len(self._by_owner) + (owner not in self._by_owner)))
            is_within_share = self._by_owner[owner] + count <= share
            if self.taken + count > (self.ceiling if is_within_share else self.limit):
                message = f"The server has its limit of {self.limit} {self.name}. Retry shortly."
                raise OverloadedError(message, retry_after=self.retry_after, reason=self.reason)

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
