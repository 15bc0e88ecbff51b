"""Compares an archive with a plain ring of the same size, on perplexity and on recall.

    python -m benchmarks.archive BOOK.txt

Facts are planted in the book as it streams. An ask leaves no trace in the stream, so the same
fact can be asked for at every distance.
"""

import argparse
import math
import random
import statistics
from collections import defaultdict
from pathlib import Path

from ringserve import LLM
from ringserve.config import DEFAULT_MODEL

CHUNK = 128  # tokens of the book in one append; facts are planted and asked for between chunks
FACT_EVERY = 4  # chunks
DISTANCES = (1, 3, 5, 8, 16, 32)  # chunks
PLACES = (
    *("cellar", "stable", "chapel", "garden", "library", "kitchen", "harbour", "tower"),
    *("bakery", "mill", "school", "forge", "orchard", "market", "bridge", "granary"),
)


def measure(llm: LLM, book: list[int], window: int, archive: int) -> tuple[float, dict[int, int]]:
    """The book's perplexity past the first thousand tokens, and facts recalled by distance."""
    rng = random.Random(0)
    codes = [str(rng.randrange(1000, 10000)) for _ in PLACES]
    scores: list[float] = []
    recalled: dict[int, int] = defaultdict(int)
    with llm.stream(format="raw", window=window, archive=archive, pin_budget=0) as stream:
        for number in range(FACT_EVERY * len(PLACES) + max(DISTANCES) + 1):
            reply = stream.append(token_ids=book[number * CHUNK :][:CHUNK], logprobs=True)
            if number >= 8:
                scores += reply.logprobs
            for index, (place, code) in enumerate(zip(PLACES, codes, strict=True)):
                age = number - FACT_EVERY * (index + 1)
                opening = f"\nThe secret code of the {place} is"
                if age == 0:
                    stream.append(f"{opening} {code}. Remember it.\n")
                elif age in DISTANCES:
                    recalled[age] += code in stream.ask(opening, temperature=0, max_tokens=5).text
    return math.exp(-statistics.fmean(scores)), recalled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("book", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--archive", type=int, default=256)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    print(f"Facts recalled, of {len(PLACES)}, by the tokens of the book since:")
    print("| window | archive | perplexity |", *(f"{d * CHUNK:,} |" for d in DISTANCES))
    with LLM(args.model, quantization="int8", kv_cache_dtype="int8", threads=args.threads) as llm:
        book = list(llm.get_tokenizer().encode(args.book.read_text(encoding="utf-8")))
        shapes = ((args.window, 0), (args.window + args.archive, 0), (args.window, args.archive))
        for window, archive in shapes:
            perplexity, recalled = measure(llm, book, window, archive)
            counts = (f"{recalled[distance]} |" for distance in DISTANCES)
            print(f"| {window} | {archive} | {perplexity:.2f} |", *counts, flush=True)


if __name__ == "__main__":
    main()
