"""Recall's speed and memory: searches of a million tokens, and a feed through a server's socket.

python -m benchmarks.recall.speed [flags of the server]
"""

import argparse
import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.recall.facts import Feed, name
from benchmarks.ticks import ticks
from ringserve.client import connect
from ringserve.frontend.recall.index import Passage, PassageIndex
from ringserve.frontend.recall.search import search
from ringserve.frontend.recall.selection import View, select
from ringserve.models.checkpoint import resolve_model
from ringserve.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOL
from tests.support.server import serve

RECALL = 1_000_000
BATCH = 500  # lines
TICK_QUESTIONS = (
    *("What did INFY last trade at?", "TCS at 09:45?", "Who paid 1502.30?"),
    "Compare INFY, TCS and WIPRO at 09:31.",
)


def summary(seconds: list[float]) -> str:
    return (
        f"median {1000 * statistics.median(seconds):.1f} ms, slowest {1000 * max(seconds):.1f} ms"
    )


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def time_searches(tokenizer: Tokenizer, lines: Iterator[str], questions: list[str]) -> str:
    """From a question's text to the tokens of its passages."""
    index = PassageIndex(RECALL)
    while not index.num_expired:
        batch = itertools.islice(lines, BATCH)
        index.add(Passage(line.strip(), len(tokenizer.encode(line))) for line in batch)

    def recall(question: str) -> None:
        select(search(index, question), View(0, 0, set(), {}), 1024, tokenizer.encode)

    seconds = [timed(partial(recall, question)) for question in questions]
    return f"{len(index):,} lines in {index.bytes_in_use() / 1e6:.1f} MB; {summary(seconds)}"


def repeat(action: Callable[[], object], pause: float, stop: threading.Event) -> list[float]:
    seconds = [timed(action)]
    while not stop.wait(pause):
        seconds.append(timed(action))
    return seconds


def time_feed(flags: list[str], tokenizer: Tokenizer, passes: int) -> None:
    source, stop = ticks(), threading.Event()
    batches, tokens = [], 0
    while tokens < RECALL:
        batches.append("".join(itertools.islice(source, BATCH)))
        tokens += len(tokenizer.encode(batches[-1]))
    with (
        serve("--quantization", "int8", "--kv-cache-dtype", "int8", *flags) as server,
        connect(server.url, recall=RECALL, window=512) as stream,
        connect(server.url, window=512) as other,
        ThreadPoolExecutor(2) as pool,
    ):
        ask = partial(stream.ask, TICK_QUESTIONS[1], max_tokens=16, ignore_eos=True)
        ping = partial(other.append, "")  # through the event loop and the core, and back
        print("another stream's round trip, idle:", summary([timed(ping) for _ in range(200)]))
        front_end = server.processes()[0]
        memory, began = [front_end.memory_info().rss], time.perf_counter()
        asking, pinging = pool.submit(repeat, ask, 1, stop), pool.submit(repeat, ping, 0.02, stop)
        for _ in range(passes):
            for number, batch in enumerate(batches):
                # Waiting now and then keeps the queue short, and so a question's wait in it.
                (stream.feed if number % 8 else stream.append)(batch, recall_only=True)
            stream.ask("INFY", max_tokens=0, recall_tokens=1)  # it waits for the index
            memory.append(front_end.memory_info().rss)
        rate = passes * len(batches) * BATCH / (time.perf_counter() - began)
        stop.set()
        print(f"{rate:,.0f} lines a second, {rate * tokens / len(batches) / BATCH:,.0f} tokens")
        print(f"{len(asking.result())} answers of 16 tokens:", summary(asking.result()))
        print("another stream's round trip:", summary(pinging.result()))
        print("the front end's MB after each million tokens:", *(each // 10**6 for each in memory))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--passes", type=int, default=10, help="millions of tokens to feed")
    args, flags = parser.parse_known_args()
    tokenizer, feed = Tokenizer.load(resolve_model(SMOL, weights=False)), Feed(20, 0)
    print("ticks:", time_searches(tokenizer, ticks(), [*TICK_QUESTIONS] * 5))
    codes = itertools.chain.from_iterable(feed.filler(BATCH) for _ in itertools.count())
    questions = [f"What is the {name(fact.subject)}?" for fact in feed.facts]
    print("look-alike codes:", time_searches(tokenizer, codes, questions), flush=True)
    time_feed(flags, tokenizer, args.passes)


if __name__ == "__main__":
    main()
