"""The work that is timed, the same for this engine, its server and any other."""

import random
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, Protocol, get_args

Work = Literal["decode", "prefill", "append", "batch"]
WORKS: tuple[Work, ...] = get_args(Work)
RING_WORKS: tuple[Work, ...] = ("decode", "append")


@dataclass(frozen=True, kw_only=True)
class Sizes:
    depth: int = 4100  # the tokens that a full ring attends to: its sinks and its window
    decode_tokens: int = 128
    prefill_tokens: int = 512  # in a new prompt, and in an append
    batch_size: int = 32
    input_len: int = 128
    output_len: int = 64

    def tokens(self, work: Work) -> int:
        """The tokens that count toward the work's rate. Of a batch, those generated."""
        if work == "batch":
            return self.batch_size * self.output_len
        return 1 if work == "decode" else self.prefill_tokens

    def title(self, work: Work) -> str:
        return {
            "decode": f"one stream, depth {self.depth:,}",
            "prefill": f"prefill of {self.prefill_tokens:,}",
            "append": f"append of {self.prefill_tokens:,}, depth {self.depth:,}",
            "batch": f"{self.batch_size} at once, {self.input_len} in, {self.output_len} out",
        }[work]


class BenchSubject(Protocol):
    """What is timed. It decodes greedily, and ignores stop tokens."""

    async def fill(self, token_ids: list[int], ahead: int) -> None:
        """Hold a context. Without a ring, hold less, so that the next `ahead` tokens average it."""

    async def decode(self, count: int) -> list[float]:
        """Generate after that context, and return when each token arrived."""

    async def append(self, token_ids: list[int]) -> None:
        """Take in tokens after that context."""

    async def complete(self, prompts: list[list[int]], max_tokens: int) -> None:
        """Continue new prompts, all at once."""


class Workload:
    """Seeded random tokens. Each round has its own, so that no cache of prompts helps."""

    def __init__(self, sizes: Sizes, vocab_size: int) -> None:
        self.sizes = sizes
        self._vocab_size = vocab_size

    async def prepare(self, subject: BenchSubject, work: Work) -> None:
        """Fill the context, and warm up, since a first call of each shape is often slow."""
        sizes = self.sizes
        if work in RING_WORKS:
            ahead = sizes.decode_tokens if work == "decode" else sizes.prefill_tokens
            await subject.fill(self.ids(sizes.depth, "context"), ahead)
        if work in ("prefill", "append"):
            await self.run(subject, work, round_number=-1)
        elif work == "batch":
            prompts = [self.ids(1, f"warm {n}") for n in range(sizes.batch_size)]
            await subject.complete(prompts, min(2, sizes.output_len))

    async def run(self, subject: BenchSubject, work: Work, round_number: int) -> list[float]:
        """Seconds between tokens for `decode`; otherwise one number, for the whole work."""
        sizes, name = self.sizes, f"{work} {round_number}"
        if work == "decode":
            arrivals = await subject.decode(sizes.decode_tokens + 1)
            return [later - earlier for earlier, later in pairwise(arrivals)]
        if work == "batch":
            prompts = [self.ids(sizes.input_len, f"{name} {n}") for n in range(sizes.batch_size)]
            running = subject.complete(prompts, sizes.output_len)
        elif work == "prefill":
            running = subject.complete([self.ids(sizes.prefill_tokens, name)], 1)
        else:
            running = subject.append(self.ids(sizes.prefill_tokens, name))
        start = time.perf_counter()
        await running
        return [time.perf_counter() - start]

    def ids(self, count: int, seed: str) -> list[int]:
        # The ends of a vocabulary hold its markers and its padding.
        plain = range(self._vocab_size // 4, self._vocab_size // 2)
        return random.Random(seed).choices(plain, k=count)


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]
