"""Full blocks that later prompts with the same beginning can reuse."""

import hashlib
import json
import math
import secrets
import time
from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

Key = tuple[bytes, int]  # the digest of all tokens up to the block's end, and the layer group


@dataclass(frozen=True, slots=True)
class Scope:
    """Whose prefixes a sequence may use. `user` only narrows erasure."""

    owner: str = ""
    salt: str | None = None
    user: str | None = None
    connection: str | None = None  # a socket, whose cache nobody else may use

    def belongs_to(self, owner: str, user: str | None, connection: str | None = None) -> bool:
        is_user = self.owner == owner and user in (None, self.user)
        return is_user and connection in (None, self.connection)


@dataclass(slots=True)
class _Entry:
    key: Key
    scope: Scope
    several_users: bool = False


class PrefixCache:
    """An index of blocks by content. A block that no sequence holds stays for `ttl` seconds."""

    def __init__(self, ttl: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.ttl = ttl
        self.clock = clock
        self._secret = secrets.token_bytes(32)  # nobody can work out a digest, or a collision
        self._blocks: dict[Key, int] = {}
        self._entries: dict[int, _Entry] = {}
        self._idle: OrderedDict[int, float] = OrderedDict()  # block: deadline, earliest first

    def root(self, scope: Scope, long_rope: bool) -> bytes:
        """The digest of an empty prefix."""
        names = json.dumps([scope.owner, scope.salt, scope.connection, long_rope]).encode()
        return hashlib.sha256(self._secret + names).digest()

    @staticmethod
    def extend(digest: bytes, token_ids: "array[int]") -> bytes:
        return hashlib.sha256(digest + token_ids.tobytes()).digest()

    def find(self, key: Key) -> int | None:
        return self._blocks.get(key)

    def offer(self, key: Key, block: int, scope: Scope) -> None:
        """Index a block, or note that this user's text is in the one already indexed."""
        if key in self._blocks:
            entry = self._entries[self._blocks[key]]
            entry.several_users |= entry.scope.user != scope.user
        elif block not in self._entries:
            self._blocks[key] = block
            self._entries[block] = _Entry(key, scope)

    def keep(self, block: int) -> bool:
        """Take over a block that its last sequence let go, if it is indexed."""
        if block in self._entries:
            self._idle[block] = self.clock() + self.ttl
        return block in self._entries

    def claim(self, block: int) -> None:
        del self._idle[block]

    def evict(self) -> int:
        """Give up the block that has been idle longest."""
        block = next(iter(self._idle))
        self._forget(block)
        return block

    def idle_since(self) -> float:
        """When the block that `evict` would give up was last used."""
        return next(iter(self._idle.values()), math.inf) - self.ttl

    def seconds_to_expiry(self) -> float | None:
        if not self._idle:
            return None
        return max(0.0, next(iter(self._idle.values())) - self.clock())

    def expire(self) -> list[int]:
        blocks = []
        while self.seconds_to_expiry() == 0:
            blocks.append(self.evict())
        return blocks

    def erase(
        self, owner: str | None, user: str | None = None, connection: str | None = None
    ) -> list[int]:
        """Forget an owner's blocks, or with None everyone's. Return the idle ones."""
        blocks = [
            block
            for block, entry in self._entries.items()
            if owner is None
            or entry.scope.belongs_to(owner, None if entry.several_users else user, connection)
        ]
        idle = [block for block in blocks if block in self._idle]
        for block in blocks:
            self._forget(block)
        return idle

    def _forget(self, block: int) -> None:
        del self._blocks[self._entries.pop(block).key]
        self._idle.pop(block, None)
