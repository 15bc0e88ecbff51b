"""What top-k and top-p cost beside greedy decoding, on flat logits over a large vocabulary.

    python -m benchmarks.sampling [--hidden-size 64] [--quantization int8]

The model is a random embedding and its head, with no layers, so a step is as short as it can be.
Flat logits are the worst case, since top-p then keeps most of the vocabulary.
"""

import argparse
import random
import statistics
import time
from array import array

import numpy as np

from ringserve.backends.cpu import CpuBackend
from ringserve.backends.protocol import BackendOptions, Batch, Operators
from ringserve.step import LogitsRequest, SamplingMetadata
from tests.support.layouts import uniform_layout

SETTINGS = {
    "greedy": {},
    "temperature 1": {"temperature": 1},
    "top-k 50": {"temperature": 1, "top_k": 50},
    "top-p 0.9": {"temperature": 1, "top_p": 0.9},
    "top-k 50 and top-p 0.9": {"temperature": 1, "top_k": 50, "top_p": 0.9},
}


class Head:
    def __init__(self, args: argparse.Namespace) -> None:
        options = BackendOptions(
            dtype="bfloat16",
            quantization=args.quantization,
            threads=args.threads,
            max_tokens=1,
            max_logits_requests=1,
        )
        self.backend = CpuBackend(options)
        shape = (args.vocab_size, args.hidden_size)
        weights = np.random.default_rng(0).standard_normal(shape, np.float32) * 0.02
        self._table = self.backend.load_linear([weights])
        self._logits_ready = 0.0
        self.backend.allocate_cache(uniform_layout((None,), 1, 1, 16, 16, "float32"), 1)
        self.backend.compile(self._forward)

    def step(self, token_id: int, sampling: SamplingMetadata) -> tuple[float, float]:
        """The seconds of the whole step, and of its sampling alone."""
        batch = Batch(array("i", [token_id]), [], [LogitsRequest(0, sampling)])
        began = time.perf_counter()
        self.backend.run(batch)
        ended = time.perf_counter()
        return ended - began, ended - self._logits_ready

    def _forward(self, ops: Operators) -> None:
        logits = ops.linear(ops.select_rows(ops.embed(self._table, 50.0)), self._table)
        ops.sample(ops.exchange(self._note_time, logits), None)

    def _note_time(self, _source: object, _target: object) -> None:
        self._logits_ready = time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vocab-size", type=int, default=262_144)
    parser.add_argument("--hidden-size", type=int, default=64)
    parser.add_argument("--quantization", choices=["int8"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=200)
    args = parser.parse_args()
    head, rng = Head(args), random.Random(0)
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in SETTINGS}
    for _ in range(args.rounds):
        token_id = rng.randrange(args.vocab_size)
        for name, fields in SETTINGS.items():
            sampling = SamplingMetadata(**fields, uniform=rng.random())
            times[name].append(head.step(token_id, sampling))
    medians = {
        name: [statistics.median(column) * 1e3 for column in zip(*each, strict=True)]
        for name, each in times.items()
    }
    print(f"{args.vocab_size:,} tokens by {args.hidden_size} on {head.backend.description}\n")
    print("| | step, ms | over greedy | sampling alone, ms | over greedy |\n|---|--:|--:|--:|--:|")
    for name, each in medians.items():
        pairs = zip(each, medians["greedy"], strict=True)
        print(f"| {name} | {' | '.join(f'{ms:.3f} | {ms / least:.2f}' for ms, least in pairs)} |")


if __name__ == "__main__":
    main()
