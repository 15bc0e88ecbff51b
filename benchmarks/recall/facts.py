"""How many planted facts a stream answers, by their distance, among lines just like them.

    python -m benchmarks.recall.facts {recall,ring,archive}

Every line gives a code, and every word of a question is in thousands of other lines. Half of the
planted codes replace an earlier one. The model reads the feed as far as the last of NEAR; the rest
is `recall_only`, so the ring and the archive are measured only that far.
"""

import argparse
import itertools
import random
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from ringserve import LLM
from ringserve.client import Stream
from ringserve.config import DEFAULT_MODEL

KINDS = ("access", "alarm", "radio", "locker", "delivery", "fuel")
CITIES = (
    *("Pune", "Delhi", "Chennai", "Mumbai", "Jaipur", "Kochi", "Surat", "Indore", "Patna"),
    *("Nagpur", "Agra", "Bhopal", "Mysore", "Shimla", "Ranchi", "Kanpur"),
)
PLACES = ("vault", "depot", "office", "harbour", "factory", "school", "clinic", "market")
LINES_PER_STEP = 4
CHANGED_AFTER = 5  # steps
NEAR = (3, 10, 30)  # steps
FAR = (10_000, 100_000, 1_000_000)  # tokens
SHAPES = {"recall": {"recall": 1_100_000}, "ring": {}, "archive": {"archive": 256}}

Subject = tuple[str, str, str]


@dataclass(frozen=True)
class Fact:
    subject: Subject
    code: int
    old_code: int | None


def name(subject: Subject) -> str:
    return "{} code of the {} {}".format(*subject)


def line(subject: Subject, code: int) -> str:
    return f"The {name(subject)} is {code}.\n"


class Feed:
    def __init__(self, num_facts: int, seed: int) -> None:
        self._rng = rng = random.Random(seed)
        subjects = list(itertools.product(KINDS, CITIES, PLACES))
        rng.shuffle(subjects)
        self._others = subjects[num_facts:]
        self.facts = [
            Fact(subject, self._code(), self._code() if number % 2 else None)
            for number, subject in enumerate(subjects[:num_facts])
        ]

    def filler(self, count: int) -> list[str]:
        return [line(self._rng.choice(self._others), self._code()) for _ in range(count)]

    def step(self, number: int) -> str:
        """Fact n's old code comes in step n, and its code in step n + CHANGED_AFTER."""
        lines = []
        if number < len(self.facts) and (fact := self.facts[number]).old_code:
            lines.append(line(fact.subject, fact.old_code))
        if 0 <= number - CHANGED_AFTER < len(self.facts):
            fact = self.facts[number - CHANGED_AFTER]
            lines.append(line(fact.subject, fact.code))
        return "".join(self.filler(LINES_PER_STEP - len(lines)) + lines)

    def _code(self) -> int:
        return self._rng.randrange(1000, 10_000)


def is_answered(stream: Stream, fact: Fact) -> bool:
    """The first number of the answer must be the code."""
    answer = stream.ask(f"What is the {name(fact.subject)}?", temperature=0, max_tokens=24).text
    return re.findall(r"\d+", answer)[:1] == [str(fact.code)]


def measure(llm: LLM, shape: dict[str, int], feed: Feed) -> dict[int, Counter[bool]]:
    """By distance in tokens, the right answers among the facts that changed and the others."""
    right: dict[int, Counter[bool]] = defaultdict(Counter)
    encode = llm.get_tokenizer().encode
    step_tokens = len(encode("".join(feed.filler(100 * LINES_PER_STEP)))) / 100

    def ask(fact: Fact, distance: float) -> None:
        right[int(round(distance, -2))][fact.old_code is not None] += is_answered(stream, fact)

    with llm.stream(window=512, pin_budget=0, **shape) as stream:
        for number in range(len(feed.facts) + CHANGED_AFTER + max(NEAR)):
            stream.append(feed.step(number))
            for age in NEAR:
                if 0 <= number - CHANGED_AFTER - age < len(feed.facts):
                    ask(feed.facts[number - CHANGED_AFTER - age], age * step_tokens)
        passed = max(NEAR) * step_tokens  # since the newest fact
        for distance in FAR if stream.info.recall else ():
            while passed < distance:
                text = "".join(feed.filler(100))
                stream.feed(text, recall_only=True)
                passed += len(encode(text))
            for fact in feed.facts:
                ask(fact, distance)
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--facts", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    with LLM(args.model, quantization="int8", kv_cache_dtype="int8", threads=args.threads) as llm:
        right = measure(llm, SHAPES[args.shape], Feed(args.facts, args.seed))
    for distance, counts in right.items():
        print(
            f"{distance:>9,} tokens: {counts.total()} of {args.facts}; "
            f"of the {args.facts // 2} that changed, {counts[True]}"
        )


if __name__ == "__main__":
    main()
