"""Time per token with and without prompt lookup, on two servers in alternation.

python -m benchmarks.speculation BOOK.txt [flags of the servers]
"""

import argparse
import itertools
import json
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.ticks import ticks
from ringserve.client import Stream, connect
from tests.support.server import serve

NGRAM = json.dumps({"method": "ngram", "num_speculative_tokens": 8})
ROUNDS, TOKENS = 10, 96


def workloads(book: str) -> dict[str, tuple[str, dict[str, Any]]]:
    """Texts to continue. Prose is sampled, since a small model's greedy prose loops."""
    lines = list(itertools.islice(ticks(), 300))
    records = [
        json.dumps({"time": time, "symbol": symbol, "price": price, "currency": "INR"}) + "\n"
        for time, symbol, price in map(str.split, lines[:140])
    ]
    greedy, sampled = {"temperature": 0}, {"temperature": 0.8}
    return {
        "feed, greedy": ("".join(lines), greedy),
        "JSON, greedy": ("".join(records), greedy),
        "JSON, sampled": ("".join(records), sampled),
        "prose, sampled": (book[40_000:58_000], sampled),
    }


def timed(stream: Stream, seed: int, params: dict[str, Any]) -> tuple[float, list[int]]:
    began = time.perf_counter()
    reply = stream.generate(max_tokens=TOKENS, ignore_eos=True, seed=seed, **params)
    return (time.perf_counter() - began) * 1000 / TOKENS, reply.token_ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("book", type=Path)
    args, flags = parser.parse_known_args()
    flags = ["--quantization", "int8", "--kv-cache-dtype", "int8", *flags]
    print("| text | plain, ms per token | with lookup | speed-up |")
    with serve(*flags) as plain, serve(*flags, "--speculative-config", NGRAM) as guessing:
        for name, (text, params) in workloads(args.book.read_text(encoding="utf-8")).items():
            with (
                connect(plain.url, format="raw") as one,
                connect(guessing.url, format="raw") as two,
            ):
                one.append(text)
                two.append(text)
                rounds = [[timed(s, seed, params) for s in (one, two)] for seed in range(ROUNDS)]
            if any(left[1] != right[1] for left, right in rounds):
                raise SystemExit(f"The tokens differ on {name}.")
            slow, fast = (statistics.fmean(each[side][0] for each in rounds) for side in (0, 1))
            print(f"| {name} | {slow:.2f} | {fast:.2f} | {slow / fast:.2f} |", flush=True)


if __name__ == "__main__":
    main()
