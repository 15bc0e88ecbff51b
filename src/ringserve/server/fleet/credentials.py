"""The peers' URLs, their shared key and the TLS between them, checked before the model loads."""

import contextlib
import hmac
import ipaddress
import logging
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from ringserve.errors import StartupError
from ringserve.server.fleet.limits import MIN_KEY_LENGTH
from ringserve.server.http.access import Access
from ringserve.server.http.keys import is_sendable
from ringserve.server.http.listener import Listener, cleanse_plaintext

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PeerUrl:
    host: str
    port: int
    is_secure: bool

    @classmethod
    def parse(cls, url: str) -> "PeerUrl":
        try:
            parts = urlsplit(url)
            host, is_secure = parts.hostname or "", parts.scheme == "https"
            host.encode("idna")
            peer = cls(host, parts.port or (443 if is_secure else 80), is_secure)
            is_valid = host and parts.scheme in ("http", "https") and parts.username is None
        except ValueError:
            is_valid = False
        if not is_valid or parts.path not in ("", "/") or parts.query:
            raise StartupError("Each of --peers must look like https://HOST:PORT, with no path.")
        if not (is_secure or host == "localhost" or is_loopback(host)):
            raise StartupError(f"--peers needs TLS beyond loopback. Use https for {host}.")
        return peer


def is_loopback(address: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return False


class Credentials:
    """The key file is read at each use, and the certificates follow the listener's."""

    def __init__(
        self,
        urls: list[str],
        key_file: Path | None,
        listener: Listener,
        access: Access,
        *,
        certfile: str | None,
        keyfile: str | None,
        ca_certs: str | None,
    ) -> None:
        self.urls = [PeerUrl.parse(url) for url in urls]
        if key_file is None:
            raise StartupError("--peers needs --peer-key-file, the secret that replicas share.")
        if listener.tls is None and not listener.loopback:
            raise StartupError("--peers needs TLS beyond loopback. Set --ssl-certfile.")
        self._key_file = key_file
        self._listener = listener
        self._access = access
        self._certfile, self._keyfile, self._ca_certs = certfile, keyfile, ca_certs
        self._keys = self._read_keys()
        self._complaint = ""
        self._tls = self._make_tls()
        self._tls_follows = listener.tls and listener.tls.current

    def sign(self, statement: str) -> list[bytes]:
        """A digest under each key. Two replicas trust each other if they have one in common."""
        try:
            self._keys, self._complaint = self._read_keys(), ""
        except StartupError as error:
            if self._complaint != str(error):
                logger.error("The peer keys stay as they were. %s", error)
            self._complaint = str(error)
        return [hmac.digest(key.encode(), statement.encode(), "sha256") for key in self._keys]

    def tls(self) -> ssl.SSLContext:
        if (tls := self._listener.tls) is not None and tls.current is not self._tls_follows:
            self._tls, self._tls_follows = self._make_tls(), tls.current
        return self._tls

    def _read_keys(self) -> list[str]:
        name = f"--peer-key-file {self._key_file}"
        try:
            keys = self._key_file.read_text("utf-8-sig").split()
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", "it is not UTF-8")
            raise StartupError(f"{name} cannot be read: {reason}.") from None
        if len(keys) not in (1, 2) or not all(
            len(key) >= MIN_KEY_LENGTH and is_sendable(key) for key in keys
        ):
            raise StartupError(
                f"{name} must hold one key, or two while one replaces the other, each of at least "
                f"{MIN_KEY_LENGTH} ASCII characters. Make one with `openssl rand -hex 32`."
            )
        if any(self._access.owner(key) for key in keys):
            raise StartupError(f"{name} holds an API key. Give the peers a secret of their own.")
        return keys

    def _make_tls(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self._ca_certs:
            context.load_verify_locations(self._ca_certs)
        elif any(url.is_secure for url in self.urls):
            context.load_default_certs()
        if self._certfile:
            # Replicas usually share one certificate, and then need no authority for it.
            context.load_verify_locations(self._certfile)
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            context.load_cert_chain(self._certfile, self._keyfile)  # for --ssl-cert-reqs
        cleanse_plaintext(context)
        return context
