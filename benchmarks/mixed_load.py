"""Each kind of client alone and together, on SmolLM2-135M-Instruct with int8 weights and cache.

    python -m benchmarks.mixed_load classes backlog erasure [--seconds 10] [flags of the server]

`classes` is feeds with asks, voice turns, chats, and a batch key that floods. `backlog` is a chat
beside a feed that is always behind. `erasure` erases one of 1,000 streams of a tiny model.
"""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterable, Callable, Coroutine
from itertools import pairwise
from pathlib import Path

import httpx

from benchmarks.host_time import save_free_model
from benchmarks.latency import append_forever
from benchmarks.overheads import CONTEXT, INT8
from ringserve.client import connect_async
from ringserve.measure.workload import percentile
from tests.support.server import Server, serve

GREEDY = {"temperature": 0, "ignore_eos": True}
KEYS = ("feeds", "voice", "chats", "batch")


class Clients:
    """Each client runs until it is cancelled, and notes its times in seconds."""

    def __init__(self, server: Server, http: httpx.AsyncClient) -> None:
        self.times: defaultdict[str, list[float]] = defaultdict(list)
        self._url, self._http = server.url, http

    async def feed(self) -> None:
        """A line of 20 tokens every 200 ms, and a question after every fifth."""
        async with connect_async(self._url, api_key="feeds", format="raw", window=1024) as stream:
            while True:
                for _ in range(5):
                    began = time.perf_counter()
                    await stream.append(token_ids=CONTEXT[:20])
                    self.times["feed: append"].append(time.perf_counter() - began)
                    await asyncio.sleep(0.2)
                began = time.perf_counter()
                tokens = await stream.start_ask("What was the last price?", max_tokens=8, **GREEDY)
                await self._time("feed: ask", began, tokens)

    async def voice(self) -> None:
        async with connect_async(self._url, api_key="voice", window=1024) as stream:
            while True:
                began = time.perf_counter()
                await stream.feed(token_ids=CONTEXT[:15])
                await self._time(
                    "voice", began, await stream.start_generate(max_tokens=16, **GREEDY)
                )
                await asyncio.sleep(0.5)

    async def chat(self, prompt: int = 100, pause: float = 0.5) -> None:
        while True:
            await self._complete("chats", "chat", CONTEXT[:prompt], 32)
            await asyncio.sleep(pause)

    async def batch(self) -> None:
        while True:
            await self._complete("batch", "batch", CONTEXT[:64], 16)

    async def _complete(self, key: str, name: str, prompt: list[int], max_tokens: int) -> None:
        body = {"prompt": prompt, "max_tokens": max_tokens, "stream": True, **GREEDY}
        url, began = f"{self._url}/v1/completions", time.perf_counter()
        headers = {"Authorization": f"Bearer {key}"}
        async with self._http.stream("POST", url, json=body, headers=headers) as reply:
            lines = reply.raise_for_status().aiter_lines()
            await self._time(name, began, (line async for line in lines if "choices" in line))

    async def _time(self, name: str, last: float, tokens: AsyncIterable[object]) -> None:
        kind = "first token"
        async for _ in tokens:
            self.times[f"{name}, {kind}"].append((now := time.perf_counter()) - last)
            kind, last = "later tokens", now


async def run_for(seconds: float, *clients: Coroutine[None, None, None]) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*clients), seconds)
    await asyncio.sleep(0.5)  # for the server to drop what was cancelled


async def classes(seconds: float, flags: list[str]) -> None:
    counts: dict[Callable[[Clients], Coroutine[None, None, None]], int] = {
        **{Clients.feed: 2, Clients.voice: 1, Clients.chat: 1, Clients.batch: 64}
    }
    with serve(*INT8, "--api-key", *KEYS, *flags) as server:
        async with httpx.AsyncClient(timeout=None) as http:
            alone, together = Clients(server, http), Clients(server, http)
            for client, count in counts.items():
                await run_for(seconds, *(client(alone) for _ in range(count)))
            everyone = [client(together) for client, count in counts.items() for _ in range(count)]
            await run_for(3 * seconds, *everyone)
    print("| ms | alone: median | p99 | samples | together: median | p99 | samples |")
    for name in alone.times:
        print(f"| {name} | {_cells(alone.times[name])} | {_cells(together.times[name])} |")


def _cells(times: list[float]) -> str:
    median, p99 = 1e3 * statistics.median(times), 1e3 * percentile(times, 0.99)
    return f"{median:,.0f} | {p99:,.0f} | {len(times):,}"


async def backlog(seconds: float, flags: list[str]) -> None:
    with serve(*flags) as server:
        async with httpx.AsyncClient(timeout=None) as http:
            alone, beside = Clients(server, http), Clients(server, http)
            await run_for(seconds / 2, alone.chat(prompt=8, pause=0))
            feed = await connect_async(server.url, format="raw")
            await feed.append(token_ids=CONTEXT)  # its window is full
            feeding = asyncio.create_task(append_forever(feed))
            rates = []
            for client in (asyncio.sleep(seconds), beside.chat(prompt=8, pause=0)):
                before = server.metrics()["ringserve:evicted_tokens_total"]
                await run_for(seconds, client)
                rates.append(server.metrics()["ringserve:evicted_tokens_total"] - before)
            feeding.cancel()
            await feed.abort()
    quick, slow = (
        1e3 * statistics.median(each.times["chat, later tokens"]) for each in (alone, beside)
    )
    print(f"A chat takes {quick:.1f} ms a token alone and {slow:.1f} beside a backlogged feed,")
    print(
        f"  {slow / quick:.1f} times as long. The feed keeps {rates[1] / rates[0]:.0%} of its rate."
    )


async def erasure(_seconds: float, flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = save_free_model(Path(folder))
        with serve("--load-format", "dummy", "--threads", 1, *flags, model=model) as server:
            streams = [await connect_async(server.url, window=64) for _ in range(1000)]
            arrivals, erasures = [], []

            async def probe() -> None:
                while True:
                    await streams[0].append(token_ids=[5])
                    arrivals.append(time.perf_counter())

            probing = asyncio.create_task(probe())
            async with httpx.AsyncClient(timeout=None) as http:
                for stream in streams[-20:]:
                    began = time.perf_counter()
                    (
                        await http.delete(f"{server.url}/v1/streams/{stream.info.stream_id}")
                    ).raise_for_status()
                    erasures.append(time.perf_counter() - began)
                    await asyncio.sleep(0.1)
            probing.cancel()
            await asyncio.gather(*(stream.abort() for stream in streams))
    stall = max(later - earlier for earlier, later in pairwise(arrivals))
    print(
        f"With 1,000 streams open, the slowest of 20 erasures takes {1e3 * max(erasures):.0f} ms,"
    )
    print(f"  and another stream's slowest append meanwhile {1e3 * stall:.0f} ms.")


def main() -> None:
    measures = {each.__name__: each for each in (classes, backlog, erasure)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--seconds", type=float, default=10)
    args, flags = parser.parse_known_args()
    for name in args.measures:
        asyncio.run(measures[name](args.seconds, flags))


if __name__ == "__main__":
    main()
