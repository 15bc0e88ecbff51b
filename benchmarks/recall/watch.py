"""The planted incidents that `ringserve watch --when-surprised` finds, and its false alarms.

    python -m benchmarks.recall.watch

No question is asked, so this measures which lines are picked and not what a model says of them.
"""

import argparse
import json
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Callable

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALM_LINES = 100  # before the first incident
PRICES = {"INFY": 1502.3, "TCS": 3870.5, "HDFC": 1644.1, "ITC": 431.8, "SBIN": 822.4}
MESSAGES = (
    "WARN feed from NSE disconnected, retrying",
    "ERROR order gateway rejected session: certificate expired",
    "risk limit breached on desk 4, trading halted",
    "Traceback (most recent call last): KeyError in settle()",
    "disk /var/ledger is 97% full",
    "operator admin signed in from an unknown terminal",
)


class Feed:
    """Trades whose prices drift, with orders and heartbeats among them."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self._prices = dict(PRICES)
        self._seconds = 9 * 3600 + 15 * 60
        self._order = 48_000

    def stamped(self, text: str, offset: int = 0) -> str:
        self._seconds += self.rng.randrange(3)
        minutes, seconds = divmod(self._seconds + offset, 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02} {text}\n"

    def trade(self, factor: float = 1, lots: int = 1, symbol: str | None = None) -> str:
        known = self.rng.choice(list(self._prices))
        self._prices[known] *= 1 + self.rng.gauss(0, 0.0005)
        quantity = 10 * self.rng.randrange(1, 20) * lots
        return f"{symbol or known} {self._prices[known] * factor:.2f} x {quantity}"

    def ordinary(self) -> str:
        if (draw := self.rng.random()) < 0.8:
            return self.stamped(self.trade())
        if draw < 0.95:
            self._order += 1
            return self.stamped(f"order {self._order} {self.rng.choice(['filled', 'placed'])}")
        return self.stamped("heartbeat ok")


INCIDENTS: dict[str, Callable[[Feed], str]] = {
    "a new message": lambda feed: feed.stamped(feed.rng.choice(MESSAGES)),
    "a garbled line": lambda feed: feed.stamped("".join(feed.rng.sample(feed.trade(), 14))),
    "an unknown symbol": lambda feed: feed.stamped(
        feed.trade(symbol=feed.rng.choice(["ZOMATO", "XYZQ", "PAYTM", "ADANI"]))
    ),
    "a price ten times too high": lambda feed: feed.stamped(feed.trade(factor=10)),
    "a price 5% off": lambda feed: feed.stamped(feed.trade(factor=0.95)),
    "a quantity 1,000 times too high": lambda feed: feed.stamped(feed.trade(lots=1000)),
    "a time an hour early": lambda feed: feed.stamped(feed.trade(), offset=-3600),
}


def generate(each: int, seed: int) -> tuple[list[str], dict[int, str]]:
    """The lines, and the kind of incident by line number."""
    feed, planted = Feed(seed), {}
    lines = [feed.ordinary() for _ in range(CALM_LINES)]
    for kind in feed.rng.sample(list(INCIDENTS) * each, each * len(INCIDENTS)):
        lines.append(INCIDENTS[kind](feed))
        planted[len(lines)] = kind
        lines += [feed.ordinary() for _ in range(feed.rng.randrange(20, 50))]
    return lines, planted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--each", type=int, default=5, help="incidents of each kind")
    parser.add_argument("--seed", type=int, default=1)
    args, flags = parser.parse_known_args()
    lines, planted = generate(args.each, args.seed)
    command = [sys.executable, "-m", "ringserve", "watch", args.model, "--when-surprised", "--json"]
    command += ["--window", "1024", "--quantization", "int8", "--kv-cache-dtype", "int8", *flags]
    out = subprocess.run(
        command, input="".join(lines), stdout=subprocess.PIPE, text=True, check=True
    )
    records = map(json.loads, out.stdout.splitlines())
    picked = Counter(planted.get(each["line"]) for each in records if each["type"] == "trigger")
    for kind in INCIDENTS:
        print(f"{kind}: {picked[kind]} of {args.each}")
    print(f"false alarms: {picked[None]} in {len(lines) - len(planted):,} ordinary lines")


if __name__ == "__main__":
    main()
