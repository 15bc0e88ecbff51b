"""Feeds one stream the same book repeatedly, and reports any drift in quality, memory or speed.

    python -m benchmarks.soak BOOK.txt --tokens 4000000 --plot docs/images/soak.png

Time per token is the server's CPU time. It is measured in alternation with a new stream on the
same server, so that a change in the machine's load is not mistaken for a trend.
"""

import argparse
import json
import math
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path

import httpx

from ringserve.client import Stream, connect
from tests.support.server import Server, serve

CHUNK = 2048  # tokens in one append
GENERATE_EVERY = 16  # chunks
SAMPLE_EVERY = 8  # every pass scores one chunk in this many; the second and the last score all
ROUNDS, ROUND_TOKENS = 3, 16


@dataclass
class Pass:
    position: int
    sample_perplexity: float
    perplexity: float | None
    resident_mb: float
    ms_per_token: float
    new_stream_ms_per_token: float


def cpu_ms_per_token(server: Server, stream: Stream) -> float:
    def cpu_nanoseconds() -> int:
        threads = [t for p in server.processes() for t in Path(f"/proc/{p.pid}/task").iterdir()]
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads)

    before = cpu_nanoseconds()
    stream.generate(max_tokens=ROUND_TOKENS, temperature=0, ignore_eos=True)
    return (cpu_nanoseconds() - before) / 1e6 / ROUND_TOKENS


def perplexity(logprobs: list[float]) -> float:
    return math.exp(-statistics.fmean(logprobs))


def run_pass(server: Server, stream: Stream, book: list[int], score_all: bool) -> Pass:
    window = stream.info.window
    sample, everything, old, new = [], [], [], []
    for number, start in enumerate(range(0, len(book), CHUNK)):
        sampled = number % SAMPLE_EVERY == 0
        reply = stream.append(token_ids=book[start : start + CHUNK], logprobs=sampled or score_all)
        scores = [score for score in reply.logprobs or () if score is not None]
        everything += scores
        sample += scores if sampled else []
        if number % GENERATE_EVERY == 1:
            with connect(server.url, format="raw", window=window) as control:
                control.append(token_ids=book[: window + 4])
                for _ in range(ROUNDS):
                    old.append(cpu_ms_per_token(server, stream))
                    new.append(cpu_ms_per_token(server, control))
    return Pass(
        position=stream.position,
        sample_perplexity=perplexity(sample),
        perplexity=perplexity(everything) if score_all else None,
        resident_mb=server.resident_bytes() / 1e6,
        ms_per_token=statistics.median(old),
        new_stream_ms_per_token=statistics.median(new),
    )


def soak(server: Server, text: str, tokens: int, window: int, cut: int | None) -> list[Pass]:
    book = httpx.post(f"{server.url}/tokenize", json={"prompt": text}, timeout=600).json()["tokens"]
    book = book[:cut]
    count = max(3, math.ceil(tokens / len(book)))
    passes = []
    with connect(server.url, format="raw", window=window, reconnect_timeout=600) as stream:
        for number in range(1, count + 1):
            passes.append(run_pass(server, stream, book, score_all=number in (2, count)))
            print(json.dumps(asdict(passes[-1])), flush=True)
    return passes


def plot(passes: list[Pass], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 6), layout="constrained")
    panels = {
        "Perplexity": {"sample_perplexity": "the same eighth of each pass"},
        "Resident MB": {"resident_mb": "the server"},
        "CPU ms per token": {"ms_per_token": "this stream", "new_stream_ms_per_token": "a new one"},
    }
    millions = [each.position / 1e6 for each in passes]
    for axes, (title, lines) in zip(figure.subplots(3, sharex=True), panels.items(), strict=True):
        for field, label in lines.items():
            axes.plot(millions, [getattr(each, field) for each in passes], ".-", label=label)
        axes.set(ylabel=title, ylim=(0, 1.25 * axes.get_ylim()[1]))
        axes.legend(loc="lower right", frameon=False)
    axes.set_xlabel("Position in the stream, millions of tokens")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("book", type=Path)
    parser.add_argument("--tokens", type=int, default=4_000_000)
    parser.add_argument("--window", type=int, default=256)
    parser.add_argument("--book-tokens", type=int, help="use only the start of the book")
    parser.add_argument("--plot", type=Path)
    args, server_flags = parser.parse_known_args()
    with serve("--quantization", "int8", "--kv-cache-dtype", "int8", *server_flags) as server:
        text = args.book.read_text(encoding="utf-8")
        passes = soak(server, text, args.tokens, args.window, args.book_tokens)
    second, last = passes[1], passes[-1]
    assert second.perplexity and last.perplexity
    print(f"From the second pass to position {last.position:,}:")
    print(f"  perplexity {second.perplexity:.3f} to {last.perplexity:.3f}")
    print(f"  resident memory {second.resident_mb:.1f} to {last.resident_mb:.1f} MB")
    ratios = [each.ms_per_token / each.new_stream_ms_per_token for each in passes]
    print(f"  time per token {min(ratios):.2f} to {max(ratios):.2f} times a new stream's")
    if args.plot:
        plot(passes, args.plot)


if __name__ == "__main__":
    main()
