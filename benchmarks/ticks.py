"""How many ticks a second one stream takes in while it answers a question every second.

python -m benchmarks.ticks [flags of the server]
"""

import argparse
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from ringserve.client import Stream, connect
from tests.support.server import serve

SYMBOLS = ("INFY", "TCS", "WIPRO", "HDFC", "SBIN")
BATCH = 8  # ticks in flight; a question waits for those sent before it
ANSWER_TOKENS = 16


def ticks() -> Iterator[str]:
    rng = random.Random(0)
    while True:
        yield f"09:{rng.randrange(15, 60)} {rng.choice(SYMBOLS)} {rng.uniform(1000, 2000):.2f}\n"


def ask_every_second(stream: Stream, seconds: int) -> list[float]:
    """Return each answer's latency, counted from when its question was due to be sent."""
    began, waits = time.monotonic(), []
    for second in range(seconds):
        time.sleep(max(0.0, began + second - time.monotonic()))
        stream.ask("What did INFY last trade at?", max_tokens=ANSWER_TOKENS, ignore_eos=True)
        waits.append(time.monotonic() - began - second)
    time.sleep(max(0.0, began + seconds - time.monotonic()))
    return waits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=int, default=20)
    args, flags = parser.parse_known_args()
    source, count = ticks(), 0
    with (
        serve("--quantization", "int8", "--kv-cache-dtype", "int8", *flags) as server,
        connect(server.url, system="You watch a trade feed.") as stream,
        ThreadPoolExecutor(1) as pool,
    ):
        while not stream.evicted:
            stream.append("".join(next(source) for _ in range(32)))
        began, first = time.monotonic(), stream.position
        asking = pool.submit(ask_every_second, stream, args.seconds)
        while not asking.done():
            for _ in range(BATCH - 1):
                stream.feed(next(source))
            stream.append(next(source))
            count += BATCH
        seconds, waits = time.monotonic() - began, asking.result()
        print(
            f"window {stream.info.window}: {count / seconds:.0f} ticks a second "
            f"({(stream.position - first) / seconds:.0f} tokens); answers of {ANSWER_TOKENS} "
            f"tokens after {statistics.median(waits):.2f} s, the slowest after {max(waits):.2f} s"
        )


if __name__ == "__main__":
    main()
