"""Inter-token latency against prefill throughput, for several values of --target-token-time-ms.

python -m benchmarks.latency --streams 4 --targets 0 100 50 25 [flags of the server]
"""

import argparse
import asyncio
import itertools
import statistics
import time
from contextlib import AsyncExitStack

from ringserve.client import AsyncStream, connect_async
from tests.support.server import Server, serve

WINDOW = 1024


async def listen(stream: AsyncStream, arrivals: list[float]) -> None:
    async with await stream.start_generate(max_tokens=None, ignore_eos=True, seed=0) as generation:
        async for _ in generation:
            arrivals.append(time.perf_counter())


async def append_forever(stream: AsyncStream) -> None:
    while True:
        for _ in range(32):  # the server batches small appends, and each reply updates `position`
            await stream.feed(token_ids=list(range(1000, 1064)))
        while stream.pending > 16:
            await asyncio.sleep(0.05)


async def measure(server: Server, streams: int, seconds: float) -> str:
    async with AsyncExitStack() as stack:
        arrivals: list[list[float]] = [[] for _ in range(streams)]
        listeners = []
        for times in arrivals:
            stream = connect_async(server.url, format="raw", window=WINDOW)
            stream = await stack.enter_async_context(stream)
            await stream.append("Once upon a time")
            listeners.append(asyncio.create_task(listen(stream, times)))
        bulk = await connect_async(server.url, format="raw", window=WINDOW)
        listeners.append(asyncio.create_task(append_forever(bulk)))
        await asyncio.sleep(1)
        began, first = time.perf_counter(), bulk.position
        await asyncio.sleep(seconds)
        rate = (bulk.position - first) / seconds
        gaps = [b - a for times in arrivals for a, b in itertools.pairwise(times) if a > began]
        for listener in listeners:
            listener.cancel()
        await asyncio.gather(*listeners, return_exceptions=True)
        await bulk.abort()
    cuts = statistics.quantiles(gaps, n=100, method="inclusive")
    return f"{cuts[49] * 1000:.0f} | {cuts[98] * 1000:.0f} | {rate:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--targets", type=float, nargs="+", default=[0, 100, 50, 25], help="0: off")
    parser.add_argument("--seconds", type=float, default=4)
    args, flags = parser.parse_known_args()
    print("| target, ms | median ms per token | 99th percentile | appended tokens a second |")
    for target in args.targets:
        pacing = ["--target-token-time-ms", target] if target else []
        with serve("--quantization", "int8", "--kv-cache-dtype", "int8", *pacing, *flags) as server:
            row = asyncio.run(measure(server, args.streams, args.seconds))
        print(f"| {f'{target:g}' if target else 'off'} | {row} |", flush=True)


if __name__ == "__main__":
    main()
