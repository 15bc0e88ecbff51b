"""Who may talk to the server: keys, and the origins and hosts that browsers may use."""

import hmac
import ipaddress
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ringserve.server.http.errors import HttpError
from ringserve.server.http.keys import Key, digest


class Access:
    def __init__(
        self,
        keys: Iterable[Key] = (),
        *,
        allowed_origins: Iterable[str] = (),
        allowed_hosts: Iterable[str] = (),
        loopback: bool = True,
    ) -> None:
        self._keys = {key.name: key for key in keys}
        self._under_way: Counter[str] = Counter()
        self.allowed_origins = [origin.lower().rstrip("/") for origin in allowed_origins]
        self._allowed_hosts = {_host_name(host) for host in allowed_hosts}
        # A server on a network goes by names that it cannot know, and a key stops other sites.
        self._checks_host = bool(self._allowed_hosts) or (loopback and not self._keys)

    def owner(self, key: str | None) -> str | None:
        """The name of a key: None to refuse it, and "" where the server has no keys."""
        if not self._keys:
            return ""
        if key is None:
            return None
        offered = digest(key)
        matches = [
            name
            for name, known in self._keys.items()
            for each in known.digests
            if hmac.compare_digest(offered, each)
        ]
        return matches[0] if matches else None

    def key_named(self, name: str) -> Key:
        """A name that was removed meanwhile may begin nothing more."""
        limit = 0 if self._keys else None
        return self._keys.get(name) or Key(name, (), limit, limit)

    @contextmanager
    def request_of(self, owner: str) -> Iterator[None]:
        """Count a request against its key's limit while it lasts."""
        limit = self.key_named(owner).max_concurrent_requests
        if limit is not None and self._under_way[owner] >= limit:
            message = f"This key has its limit of {limit} requests at once. Retry shortly."
            raise HttpError(429, message, code="key_limit")
        self._under_way[owner] += 1
        try:
            yield
        finally:
            self._under_way[owner] -= 1

    def replace_keys(self, keys: Iterable[Key]) -> set[str]:
        """Returns the names that are gone."""
        before, self._keys = self._keys, {key.name: key for key in keys}
        return before.keys() - self._keys.keys()

    def allows_host(self, host: str) -> bool:
        return not self._checks_host or self._is_own(host)

    def allows_origin(self, origin: str, host: str) -> bool:
        origin = origin.lower()
        if "*" in self.allowed_origins or origin in self.allowed_origins:
            return True
        same_origin = origin.partition("://")[2] == host.lower() != ""
        return same_origin and (bool(self._keys) or self._is_own(host))

    def _is_own(self, host: str) -> bool:
        """False for any name that another site could point at this machine (DNS rebinding)."""
        name = _host_name(host)
        if name in ("", "localhost") or self._allowed_hosts & {name, "*"}:
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def bearer_key(authorization: str | None) -> str | None:
    """The key in an Authorization header."""
    scheme, _, key = (authorization or "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else None


def _host_name(host: str) -> str:
    if host.startswith("["):
        return host[1:].partition("]")[0].lower()
    return host.partition(":")[0].lower()
