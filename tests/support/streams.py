"""A bare socket that speaks the stream protocol, and a loopback proxy that cuts connections."""

import asyncio
import json
import random
import socket
import ssl
import threading
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

import httpx
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.server import serve, wait_until

PATIENCE = 120
ENDLESS = {"ignore_eos": True, "seed": 1}


class Socket:
    """Sends frames as they are given, and checks that no `seq` is skipped or repeated."""

    def __init__(self, server, key=None, **options):
        headers = {"Authorization": f"Bearer {key}"} if key else None
        if context := options.get("ssl"):
            # This client reads on one thread and writes on another. In TLS 1.3 a session ticket
            # can arrive as the request is written, and the connection then hangs.
            context.maximum_version = ssl.TLSVersion.TLSv1_2
        self._stack = ExitStack()
        self.raw = self._stack.enter_context(
            connect(
                f"{server.ws_url}/v1/streams",
                additional_headers=headers,
                proxy=None,
                max_size=None,
                ping_interval=None,
                close_timeout=1,
                **options,
            )
        )
        self.seq = -1

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.raw.close(4000)
        self._stack.close()

    def send(self, type, **fields):
        self.raw.send(json.dumps({"type": type, **fields}))

    def receive(self):
        frame = json.loads(self.raw.recv(PATIENCE), parse_constant=pytest.fail)
        if "seq" in frame:
            assert frame["seq"] == self.seq + 1
            self.seq += 1
        return frame

    def until(self, *types):
        frames = [self.receive()]
        while frames[-1]["type"] not in (*types, "error"):
            frames.append(self.receive())
        return frames

    def call(self, type, **fields):
        self.send(type, **fields)
        return self.receive()

    def open(self, **fields):
        self.opened = self.call("open", **{"format": "raw", "window": 64} | fields)
        assert self.opened["type"] == "opened", self.opened
        self.id = self.opened["stream_id"]
        return self

    def resume(self, stream_id, after):
        self.id, self.seq = stream_id, after
        return self.call("resume", stream_id=stream_id, after=after)

    def generate(self, type="generate", **fields):
        """The token ids and the `done` of one generate or ask."""
        self.send(type, **ENDLESS | fields)
        *tokens, done = self.until("done")
        assert done["type"] == "done", done
        return [token["token_id"] for token in tokens], done

    def cut(self):
        """Go away without a closing handshake."""
        self.raw.socket.shutdown(socket.SHUT_RDWR)

    def close_code(self):
        with pytest.raises(ConnectionClosed) as closed:
            self.raw.recv(PATIENCE)
        return closed.value.rcvd.code


def rest(server, method, path="", key=None, **params):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    url = f"{server.url}/v1/streams{path and '/'}{path}"
    return httpx.request(method, url, headers=headers, params=params, timeout=PATIENCE)


def inspect(server, stream_id, key=None):
    return rest(server, "GET", stream_id, key).json()


def assert_empty(server):
    def empty():
        metrics = server.metrics()
        return metrics["ringserve:streams_open"] == metrics["vllm:kv_cache_usage_perc"] == 0

    wait_until(empty, 30)


@pytest.fixture(scope="session")
def shared_tiny_server(tiny_model):
    with serve("--threads", 1, "--kv-cache-memory-bytes", 64 << 20, model=tiny_model) as server:
        yield server


@pytest.fixture
def tiny(shared_tiny_server):
    """A server of the tiny model. No test may leave a block in use or a fault in its log."""
    logged = len(shared_tiny_server.log())
    yield shared_tiny_server
    rest(shared_tiny_server, "DELETE")
    assert_empty(shared_tiny_server)
    assert "Traceback" not in shared_tiny_server.log()[logged:]


class Proxy:
    """Forwards to a test's server. While `cutting`, each connection ends at a random byte."""

    def __init__(self, server, seed):
        self.server = server  # None refuses connections
        self.cutting = False
        self.cuts = 0
        self._random = random.Random(seed)
        self._writers = set()

    def cut_all(self):
        async def cut():
            for writer in self._writers:
                writer.transport.abort()

        asyncio.run_coroutine_threadsafe(cut(), self.loop).result()

    async def run(self, ready):
        self.loop, self.stop = asyncio.get_running_loop(), asyncio.Event()
        listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"ws://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        ready.set()
        await self.stop.wait()
        listener.close()

    async def _serve(self, from_client, to_client):
        writers, pumps = [to_client], []
        try:
            if self.server is None:
                return
            port = urlsplit(self.server.url).port
            from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
            writers.append(to_server)
            self._writers.update(writers)
            pairs = (from_client, to_server), (from_server, to_client)
            pumps = [asyncio.create_task(self._pump(*pair)) for pair in pairs]
            done, _ = await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            for pump in pumps:
                pump.cancel()
            if any(pump.result() for pump in done):
                self.cuts += 1
                if self._random.random() < 0.2:  # only the client learns of this one
                    to_client.close()
                    await asyncio.sleep(0.5)
        except (OSError, asyncio.CancelledError):
            pass
        finally:
            for writer in writers:
                writer.close()
            self._writers.difference_update(writers)

    async def _pump(self, reader, writer):
        """Returns whether it cut. The shortest budgets end within the handshake."""
        budget = self._random.randrange(200, 3000)
        with suppress(OSError):
            while data := await reader.read(65536):
                if self.cutting and (budget := budget - len(data)) < 0:
                    writer.write(data[:budget])
                    return True
                writer.write(data)
                await writer.drain()
        return False


@contextmanager
def proxy_to(server, seed=0):
    proxy, ready = Proxy(server, seed), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=[proxy.run(ready)])
    thread.start()
    ready.wait()
    try:
        yield proxy
    finally:
        proxy.loop.call_soon_threadsafe(proxy.stop.set)
        thread.join()
