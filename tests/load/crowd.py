"""Clients of every temper. Each checks its answer against the one that an idle server gave."""

import asyncio
import json
import random
from collections import Counter
from contextlib import asynccontextmanager

import h11
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from tests.load.wire import address, head, narrow_socket, post
from tests.server.api import CHAT, COMPLETIONS

CLOSE = "Connection: close\r\n"
WORDS = "The user asks and the assistant answers while prices rise through the morning नमस्ते"
MALFORMED = [
    b"\x16\x03\x01\x02\x00 not HTTP\r\n\r\n",
    head(1 << 30, headers=CLOSE),
    b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nz\r\n",
    *(
        post(body, path, CLOSE)
        for path in (COMPLETIONS, CHAT)
        for body in (b'{"prompt": "a', b"\xff\xfe\xfd", b"[" * 5000, b"null", {"messages": [{}]})
    ),
    *(
        post({"prompt": "a"} | fields, headers=CLOSE)
        for fields in (
            {"n": 10**9},
            {"prompt": [10**6]},
            {"prompt": "\ud800"},
            {"prompt": "too long " * 2000},
            {"temperature": float("nan")},
            {"max_tokens": -1},
            {"structured_outputs": {"regex": "("}},
        )
    ),
]
BAD_FRAMES = ["{", "[]", b"\x00", '{"type": "append", "text": 1}', '{"type": "open", "window": -1}']


def _text(rng, words):
    return " ".join(rng.choices(WORDS.split(), k=words))


def _request(rng):
    body = {"seed": rng.randrange(99), "max_tokens": rng.randint(5, 80), "ignore_eos": True}
    body |= rng.choice(
        [{}, {}, {"n": 3}, {"window": 48}, {"structured_outputs": {"regex": "[a-z ]{30}"}}]
    )
    body["stream"] = rng.random() < 0.5
    text = _text(rng, rng.randint(5, 100))
    if rng.random() < 0.5:
        return post(body | {"prompt": text}, headers=CLOSE)
    return post(body | {"messages": [{"role": "user", "content": text}]}, CHAT, CLOSE)


def _choices(body):
    """Each choice's text and how it ended, from a whole reply or from events."""
    if body.startswith(b"data: "):
        *events, last = body.removesuffix(b"\n\n").split(b"\n\n")
        assert last == b"data: [DONE]", "the events were cut short"
        replies = [json.loads(event.removeprefix(b"data: ")) for event in events]
    else:
        replies = [json.loads(body)]
    choices = {}
    for reply in replies:
        assert "error" not in reply, reply
        for choice in reply["choices"]:
            message = choice.get("delta") or choice.get("message") or {}
            text = choice.get("text") or message.get("content") or ""
            so_far, _ = choices.get(choice["index"], ("", None))
            choices[choice["index"]] = so_far + text, choice["finish_reason"]
    return choices


class Crowd:
    def __init__(self, server):
        rng = random.Random(0)
        self.counts = Counter()
        self._server = server
        self._requests = [_request(rng) for _ in range(40)]
        wordy = {"prompt": "a", "seed": 1, "max_tokens": 400, "ignore_eos": True, "logprobs": 5}
        self._wordy = post(wordy | {"stream": True}, headers=CLOSE)  # more than the buffers take
        self._feeds = [_text(rng, rng.randint(20, 200)) for _ in range(8)]
        self._expected = {}

    async def warm_up(self):
        for data in (*self._requests, self._wordy):
            self._expected[data] = _choices(await self._exchange(data))
        for feed in self._feeds:
            self._expected[feed] = await self._converse(feed, random.Random(0), mishaps=0)

    async def act(self, rng):
        """Be one client, once."""
        tempers = {
            self._complete: 66,
            self._leave: 12,
            self._read_slowly: 2,
            self._stream: 10,
            self._send_malformed: 8,
            self._send_bad_frame: 2,
        }
        [temper] = rng.choices(list(tempers), list(tempers.values()))
        await temper(rng)

    async def _complete(self, rng):
        data = rng.choice(self._requests)
        self._check("completed", data, await self._exchange(data))

    async def _read_slowly(self, rng):
        body = await self._exchange(self._wordy, stall=rng.uniform(2, 12))
        self._check("read slowly", self._wordy, body)

    async def _leave(self, rng):
        data = rng.choice(self._requests)
        async with self._connection() as (_, writer):
            writer.write(data if rng.random() < 0.7 else data[: rng.randrange(len(data))])
            await asyncio.sleep(rng.uniform(0, 2))
        self.counts["left"] += 1

    async def _send_malformed(self, rng):
        await self._exchange(rng.choice(MALFORMED), statuses=(400, 413))
        self.counts["malformed"] += 1

    async def _send_bad_frame(self, rng):
        async with self._socket() as socket:
            await socket.send(rng.choice(BAD_FRAMES))
            assert (await _receive(socket))["code"] in ("invalid_frame", "invalid_request")
        self.counts["malformed"] += 1

    async def _stream(self, rng):
        feed = rng.choice(self._feeds)
        if (tokens := await self._converse(feed, rng, mishaps=0.03)) is not None:
            assert tokens == self._expected[feed], "a stream's reply differs"
            self.counts["streams completed"] += 1

    def _check(self, name, data, body):
        if body is not None:
            assert _choices(body) == self._expected[data], "an answer differs"
            self.counts[name] += 1

    async def _exchange(self, data, statuses=(200,), stall=0):
        """The body of the reply, or None for a 503. h11 raises if the body is cut short."""
        async with self._connection(narrow_socket() if stall else None) as (reader, writer):
            writer.write(data)
            raw = await reader.readuntil(b"\r\n\r\n")
            if stall and raw.startswith(b"HTTP/1.1 200"):
                writer.transport.pause_reading()
                await asyncio.sleep(stall)
                writer.transport.resume_reading()
            raw += await reader.read()
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method="POST", target="/", headers=[("Host", "localhost")]))
        parser.receive_data(raw)
        parser.receive_data(b"")
        response, body = parser.next_event(), []
        while isinstance(event := parser.next_event(), h11.Data):
            body.append(event.data)
        if response.status_code == 503:
            assert b"retry-after" in dict(response.headers)
            self.counts["503"] += 1
            return None
        assert response.status_code in statuses, (response.status_code, body)
        return b"".join(body)

    async def _converse(self, feed, rng, mishaps):
        """The tokens of one reply, through cuts and stalls. None if refused or abandoned."""
        socket = await self._socket()
        try:
            await _send(socket, type="open", window=64, pin_budget=0, max_rewind=0, acks=True)
            opened = await _receive(socket)
            if opened.get("code") == "overloaded":
                self.counts["streams refused"] += 1
                return None
            commands = [
                {"type": "append", "text": feed},
                {"type": "generate", "seed": 1, "max_tokens": 60, "ignore_eos": True},
            ]
            for command in commands:
                await _send(socket, **command)
            frames = [opened]
            while frames[-1]["type"] != "done":
                if rng.random() < mishaps:
                    socket.transport.abort()
                    await asyncio.sleep(rng.uniform(0, 1))
                    if rng.random() < 0.02:
                        self.counts["streams abandoned"] += 1
                        return None
                elif rng.random() < mishaps:
                    await asyncio.sleep(rng.uniform(0, 1))
                try:
                    if socket.transport.is_closing():
                        socket = await self._resume(frames, commands)
                    frames.append(await _receive(socket))
                except ConnectionClosed:
                    socket = await self._resume(frames, commands)
                assert frames[-1]["type"] != "error", frames[-1]
                assert frames[-1]["seq"] == len(frames) - 1
            await _send(socket, type="close")
            assert (await _receive(socket))["type"] == "closed"
            return [frame["token_id"] for frame in frames if frame["type"] == "token"]
        finally:
            socket.transport.abort()

    async def _resume(self, frames, commands):
        socket = await self._socket()
        await _send(socket, type="resume", stream_id=frames[0]["stream_id"], after=len(frames) - 1)
        resumed = await _receive(socket)
        assert resumed["type"] == "resumed", resumed
        for command in commands[resumed["commands_accepted"] :]:
            await _send(socket, **command)
        self.counts["streams resumed"] += 1
        return socket

    def _socket(self):
        url = f"{self._server.ws_url}/v1/streams"
        return connect(url, proxy=None, open_timeout=None, ping_interval=None, compression=None)

    @asynccontextmanager
    async def _connection(self, sock=None):
        if sock is None:
            reader, writer = await asyncio.open_connection(*address(self._server))
        else:
            sock.setblocking(False)
            await asyncio.get_running_loop().sock_connect(sock, address(self._server))
            reader, writer = await asyncio.open_connection(sock=sock)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()


async def _send(socket, **frame):
    await socket.send(json.dumps(frame))


async def _receive(socket):
    frame = json.loads(await socket.recv())
    if frame.get("code") in ("open_timeout", "expired"):
        raise ConnectionAbortedError(frame["message"])
    return frame
