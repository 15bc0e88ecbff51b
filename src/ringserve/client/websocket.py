"""The link to a server."""

import ipaddress
import logging
import ssl as tls
from typing import Literal
from urllib.parse import urlsplit, urlunsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from ringserve.client.connection import Dial
from ringserve.client.errors import ConnectionFailedError
from ringserve.protocol import wire
from ringserve.protocol.wire import Disconnected, Link

_SCHEMES = {"ws": "ws", "http": "ws", "wss": "wss", "https": "wss"}

# At DEBUG, websockets logs frames and headers: the user's text and key.
_socket_logger = logging.getLogger("ringserve.client.socket")
_socket_logger.setLevel(logging.INFO)


def stream_url(url: str) -> str:
    """The socket's URL, from a server's address, its OpenAI base URL or the socket's own."""
    try:
        parts = urlsplit(url if "://" in url else f"ws://{url}")
        valid = parts.scheme in _SCHEMES and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConnectionFailedError(
            "The URL must look like ws://HOST:PORT, with ws, wss, http or https.", "invalid_url"
        )
    root = parts.path.rstrip("/").removesuffix(wire.PATH).removesuffix("/v1")
    return urlunsplit((_SCHEMES[parts.scheme], parts.netloc, root + wire.PATH, parts.query, ""))


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def dialer(
    url: str,
    *,
    api_key: str | None = None,
    ssl: tls.SSLContext | None = None,
    proxy: str | bool = True,
) -> Dial:
    url = stream_url(url)
    parts = urlsplit(url)
    if ssl is not None and parts.scheme != "wss":
        raise ConnectionFailedError("With ssl, the URL must be wss or https.", "invalid_url")
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise ConnectionFailedError(
            "The API key must be printable ASCII; check for a trailing newline.", "unauthorized"
        )
    if ssl is None and parts.scheme == "wss":
        ssl = tls.create_default_context()
    direct = not proxy or (proxy is True and _is_local(parts.hostname or ""))
    route: str | Literal[True] | None = None if direct else proxy or None

    async def dial() -> Link:
        try:
            socket = await connect(
                url,
                additional_headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
                ssl=ssl,
                proxy=route,
                compression=None,  # zlib's window would keep the text
                max_size=None,  # the scores of a long append are one frame
                open_timeout=None,  # the Connection has its own
                close_timeout=2,
                logger=_socket_logger,
            )
        except tls.SSLCertVerificationError as error:
            raise ConnectionFailedError(
                f"The server's certificate is not trusted: {error.verify_message}. "
                "Pass ssl=, or set SSL_CERT_FILE."
            ) from None
        except InvalidStatus as error:
            status = error.response.status_code
            if status in (401, 403):
                raise ConnectionFailedError(
                    f"The server refused the socket with HTTP {status}; check key and host.",
                    "unauthorized",
                ) from None
            raise Disconnected(f"HTTP {status}") from None
        except (OSError, EOFError, WebSocketException) as error:
            raise Disconnected(str(error) or type(error).__name__) from None
        return _SocketLink(socket)

    return dial


class _SocketLink:
    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket

    async def send(self, text: str) -> None:
        try:
            await self._socket.send(text)
        except ConnectionClosed:
            raise Disconnected from None

    async def receive(self) -> str | bytes:
        try:
            return await self._socket.recv()
        except ConnectionClosed:
            raise Disconnected from None

    async def close(self, code: int) -> None:
        await self._socket.close(code)
