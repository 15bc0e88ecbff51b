"""API keys: their names, their limits, and the digests by which they are known."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Key:
    """The name owns streams and cached prefixes, so they outlive a change of the secret."""

    name: str
    digests: tuple[bytes, ...]  # several while a secret is being replaced
    max_streams: int | None = None
    max_concurrent_requests: int | None = None


def digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="surrogatepass")).digest()


def is_sendable(secret: str) -> bool:
    """Whether a client can put it in a header."""
    return bool(secret) and secret.isascii() and secret.isprintable()


def numbered_keys(secrets: Iterable[str]) -> list[Key]:
    return [Key(f"key-{number}", (digest(secret),)) for number, secret in enumerate(secrets, 1)]
