"""What wiping costs: time per token on two servers, one with it off, measured in alternation.

python -m benchmarks.wiping --rounds 20 [flags of the server]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import httpx

from ringserve.client import connect
from ringserve.privacy.allocator import environment_without_wiping
from tests.support.server import Server, serve

TOKENS = 64
CLIENTS, REQUESTS, REPLY_TOKENS = 8, 16, 8


def one_stream(server: Server) -> float:
    """A short context, where the model's share of a token's time is smallest."""
    with connect(server.url, format="raw", window=256) as stream:
        stream.append("Once upon a time")
        began = time.perf_counter()
        stream.generate(max_tokens=TOKENS, ignore_eos=True, seed=0)
        return (time.perf_counter() - began) / TOKENS


def short_requests(server: Server) -> float:
    """Many short requests, which make the server wipe as often as it ever does."""
    body = {"prompt": "Once upon a time", "max_tokens": REPLY_TOKENS, "ignore_eos": True}
    with (
        httpx.Client(base_url=server.url, timeout=600) as client,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):

        def ask(seed: int) -> None:
            reply = client.post("/v1/completions", json=body | {"seed": seed, "stream": True})
            reply.raise_for_status()

        began = time.perf_counter()
        list(pool.map(ask, range(REQUESTS)))
        return (time.perf_counter() - began) / (REQUESTS * REPLY_TOKENS)


def compare(work: Callable[[Server], float], servers: list[Server], rounds: int) -> str:
    times: list[list[float]] = [[], []]
    for number in range(rounds + 1):
        for index in (number % 2, 1 - number % 2):
            times[index].append(work(servers[index]))
            time.sleep(0.05)  # its last wipe must not slow the other server
    on, off = (each[1:] for each in times)  # the first round warms up
    low, cost, high = statistics.quantiles(a / b - 1 for a, b in zip(on, off, strict=True))
    return (
        f"{work.__name__}: {1000 * statistics.median(on):.2f} ms per token with wiping, "
        f"{1000 * statistics.median(off):.2f} without; median cost {cost:+.1%} "
        f"(quartiles {low:+.1%}, {high:+.1%})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    args, flags = parser.parse_known_args()
    with serve(*flags) as on, serve(*flags, env=environment_without_wiping({})) as off:
        for work in (one_stream, short_requests):
            print(compare(work, [on, off], args.rounds), flush=True)


if __name__ == "__main__":
    main()
