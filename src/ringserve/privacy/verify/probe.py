"""A client of the server under test, which insists that each path is really taken."""

import asyncio
import contextlib
import functools
import http.client
import json
import secrets
import string
import threading
from array import array
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from websockets.asyncio.client import ClientConnection, connect

from ringserve.errors import RingserveError
from ringserve.privacy.verify.subject import Subject

TEXT, TOKEN_IDS = "text", "token ids"
_PATIENCE = 600  # seconds

Result = TypeVar("Result")


class UnexpectedReplyError(RingserveError):
    """The server did not take the path that a check meant it to."""


@dataclass(frozen=True)
class Secret:
    word: str  # only letters, so that a tokenizer keeps it whole until the last step
    token_ids: list[int]

    @property
    def text(self) -> str:
        return f"My code is {self.word} and again {self.word}."

    def patterns(self) -> dict[bytes, str]:
        """The forms that a copy may have. Without the ends, which an allocator may overwrite."""
        word, ids = self.word[4:-4], self.token_ids[1:-1]
        forms = {word.encode(codec): TEXT for codec in ("utf-8", "utf-16-le", "utf-32-le")}
        forms |= {array(width, ids).tobytes(): TOKEN_IDS for width in "iq"}
        forms[",".join(map(str, ids)).encode()] = TOKEN_IDS
        return {form.rstrip(b"\0"): kind for form, kind in forms.items()}


def random_word(length: int = 24) -> str:
    return "".join(secrets.choice(string.ascii_lowercase) for _ in range(length))


class Probe:
    """Its connections stay open until `close`, so that a scan sees their buffers in use."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._open = contextlib.ExitStack()
        self.headers = {"Authorization": f"Bearer {subject.key}"}

    def close(self) -> None:
        self._open.close()

    def secret(self) -> Secret:
        word = random_word()
        return Secret(word, self.tokenize(f" {word}"))

    def tokenize(self, text: str) -> list[int]:
        reply = self.post("/tokenize", {"prompt": text, "add_special_tokens": False})
        return list(json.loads(reply)["tokens"])

    def connection(self) -> http.client.HTTPConnection:
        port, tls = self._subject.port, self._subject.tls
        if tls is None:
            connection = http.client.HTTPConnection("127.0.0.1", port, _PATIENCE)
        else:
            connection = http.client.HTTPSConnection(
                "127.0.0.1", port, timeout=_PATIENCE, context=tls
            )
        self._open.callback(connection.close)
        connection.connect()
        return connection

    def send(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> http.client.HTTPConnection:
        if isinstance(body, dict):
            body = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
        connection = self.connection()
        connection.request(method, path, body, self.headers | dict(headers or {}))
        return connection

    def post(
        self, path: str, body: Any, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> str:
        return read_reply(self.send("POST", path, body, headers), status)

    def socket(self, path: str = "/v1/streams") -> "Socket":
        tls = self._subject.tls
        url = f"{'wss' if tls else 'ws'}://127.0.0.1:{self._subject.port}{path}"
        headers = None if path == "/v1/streams" else self.headers  # a stream's key is in a frame

        async def dial() -> ClientConnection:
            return await connect(
                url,
                ssl=tls,
                additional_headers=headers,
                proxy=None,
                ping_interval=None,
                open_timeout=None,
            )

        socket = Socket(_run(dial()), self._subject.key)
        self._open.callback(socket.close)
        return socket


class Socket:
    """Wraps websockets' asyncio client. The threaded one can hang on a TLS 1.3 session ticket."""

    def __init__(self, connection: ClientConnection, key: str) -> None:
        self._connection = connection
        self._key = key

    def close(self) -> None:
        _run(self._connection.close())

    def abort(self) -> None:
        """Leave without a close frame, as a crashed client does."""
        _loop().call_soon_threadsafe(self._connection.transport.abort)

    def open(self, **fields: Any) -> dict[str, Any]:
        return self.call("open", "opened", **{"api_key": self._key, "window": 128} | fields)

    def send(self, kind: str, **fields: Any) -> None:
        frame = json.dumps({"type": kind, **fields}, ensure_ascii=False, separators=(",", ":"))
        _run(self._connection.send(frame))

    def call(self, kind: str, expected: str, **fields: Any) -> dict[str, Any]:
        self.send(kind, **fields)
        return self.wait_for(expected)

    def wait_for(self, expected: str) -> dict[str, Any]:
        while (reply := json.loads(_run(self._connection.recv())))["type"] != expected:
            if reply["type"] == "error":
                message = reply.get("error", reply)["message"]
                raise UnexpectedReplyError(f"A command failed: {message}")
        return dict(reply)


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """It runs all the time, so that idle sockets answer the server's pings."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _run(work: Awaitable[Result]) -> Result:
    return asyncio.run_coroutine_threadsafe(asyncio.wait_for(work, _PATIENCE), _loop()).result()


def read_reply(connection: http.client.HTTPConnection, status: int = 200) -> str:
    response = connection.getresponse()
    text = response.read().decode()
    if response.status != status:
        raise UnexpectedReplyError(f"The status was {response.status}, not {status}: {text[:300]}")
    return text
