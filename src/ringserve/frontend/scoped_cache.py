"""What the front end remembers of users' requests, for as long as a cached prefix would stay."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ringserve.scheduling.prefixes import Scope

Value = TypeVar("Value")

MAX_BYTES = 512 << 20  # in one cache
MAX_PER_CONNECTION = 64  # entries; a connection's do not expire
_ENTRY_BYTES = 4096  # the least that an entry counts for, which also bounds their number


@dataclass(slots=True)
class _Cached(Generic[Value]):
    value: Value
    scope: Scope
    size: int
    deadline: float


class ScopedCache(Generic[Value]):
    """Values by key, found only by the owner and the connection that put them in.

    When it is full, the owner who holds the most loses the oldest entry. Any thread may call.
    """

    def __init__(self, ttl: float) -> None:
        self._ttl = ttl
        self._lock = threading.Lock()
        # By owner and connection, then by key, oldest first.
        self._groups: dict[tuple[str, str | None], dict[str, _Cached[Value]]] = {}
        self._held: Counter[tuple[str, str | None]] = Counter()
        self._size = 0

    def get(self, scope: Scope, key: str) -> Value | None:
        with self._lock:
            entry = self._groups.get(_group(scope), {}).get(key)
            return None if entry is None else entry.value

    def items(self, scope: Scope) -> list[tuple[str, Value]]:
        """Those of exactly this scope, newest first."""
        with self._lock:
            entries = reversed(self._groups.get(_group(scope), {}).items())
            return [(key, entry.value) for key, entry in entries if entry.scope == scope]

    def put(self, scope: Scope, key: str, value: Value, size: int, only_over: bool = False) -> None:
        """With `only_over`, an entry that was erased meanwhile does not come back."""
        group, size = _group(scope), max(size, _ENTRY_BYTES)
        with self._lock:
            if not self._remove(group, key) and only_over:
                return
            entries = self._groups.setdefault(group, {})
            entries[key] = _Cached(value, scope, size, time.monotonic() + self._ttl)
            self._held[group] += size
            self._size += size
            if scope.connection is not None and len(entries) > MAX_PER_CONNECTION:
                self._remove(group, next(iter(entries)))
            while self._size > MAX_BYTES:
                largest = self._largest_group()
                self._remove(largest, next(iter(self._groups[largest])))

    def remove(self, scope: Scope, key: str) -> bool:
        with self._lock:
            return self._remove(_group(scope), key)

    def erase(self, matches: Callable[[Scope], bool]) -> None:
        with self._lock:
            for group, entries in list(self._groups.items()):
                for key in [key for key, entry in entries.items() if matches(entry.scope)]:
                    self._remove(group, key)

    def expire(self) -> None:
        """The owner calls this often. A timer's new thread would inherit text in its registers."""
        now = time.monotonic()
        with self._lock:
            for group in [group for group in self._groups if group[1] is None]:
                entries = self._groups[group]
                while entries and entries[key := next(iter(entries))].deadline <= now:
                    self._remove(group, key)

    def _remove(self, group: tuple[str, str | None], key: str) -> bool:
        if (entry := self._groups.get(group, {}).pop(key, None)) is None:
            return False
        self._held[group] -= entry.size
        self._size -= entry.size
        if not self._groups[group]:
            del self._groups[group], self._held[group]
        return True

    def _largest_group(self) -> tuple[str, str | None]:
        by_owner: Counter[str] = Counter()
        for (owner, _), size in self._held.items():
            by_owner[owner] += size
        return max(self._held, key=lambda group: (by_owner[group[0]], self._held[group]))


def _group(scope: Scope) -> tuple[str, str | None]:
    return scope.owner, scope.connection
