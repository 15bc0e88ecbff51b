"""The overhead of parallelism: one process of two threads against two ranks of one thread each.

    python -m benchmarks.parallel HuggingFaceTB/SmolLM2-360M-Instruct

The three servers take turns within each round. Other flags are passed on to them.
"""

import argparse
import asyncio
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack

from ringserve.client import connect_async
from ringserve.measure.speed import RingSubject
from ringserve.measure.workload import Sizes, Workload
from tests.support.server import Server, serve

LAYOUTS = {"one process": (), "tensor 2": ("-tp", 2), "pipeline 2": ("-pp", 2)}
FLAGS = ("--threads", 2, "--kv-cache-memory-bytes", "1G", "--max-model-len", 512)
WINDOW, STREAMS, DECODED, APPENDED = 128, 8, 16, 256
TOKENS = Workload(Sizes(), vocab_size=32000).ids(APPENDED, "parallel")
WORKS = {
    "one stream": lambda streams: streams[0].decode(DECODED),
    f"{STREAMS} streams": lambda streams: asyncio.gather(*(s.decode(DECODED) for s in streams)),
    f"append of {APPENDED}": lambda streams: streams[0].append(TOKENS),
}
COUNTS = dict(zip(WORKS, (DECODED, STREAMS * DECODED, APPENDED), strict=True))


async def open_streams(server: Server) -> list[RingSubject]:
    streams = [
        RingSubject(lambda: connect_async(server.url, format="raw", window=WINDOW, pin_budget=0))
        for _ in range(STREAMS)
    ]
    await asyncio.gather(*(stream.fill(TOKENS[:8], 0) for stream in streams))
    return streams


async def compare(servers: dict[str, Server], rounds: int) -> None:
    streams = {layout: await open_streams(server) for layout, server in servers.items()}
    for work, run in WORKS.items():
        rates = defaultdict(list)
        for _ in range(rounds):
            for layout in LAYOUTS:
                began = time.perf_counter()
                await run(streams[layout])
                rates[layout].append(COUNTS[work] / (time.perf_counter() - began))
        medians = {layout: statistics.median(each) for layout, each in rates.items()}
        cells = (f"{k}: {v:.1f} ({v / medians['one process']:.2f})" for k, v in medians.items())
        print(f"{work}, tokens/s: {', '.join(cells)}", flush=True)
    await asyncio.gather(*(stream.close() for each in streams.values() for stream in each))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()
    with ExitStack() as stack:
        servers = {
            layout: stack.enter_context(serve(*FLAGS, *sizes, *flags, model=args.model))
            for layout, sizes in LAYOUTS.items()
        }
        asyncio.run(compare(servers, args.rounds))


if __name__ == "__main__":
    main()
