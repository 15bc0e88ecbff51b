"""Runs the same work through ringserve's server and on its peers, in turn, and prints Markdown.

    python -m benchmarks.compare --peer-models DIR --llama-cpp BIN --ik-llama-cpp BIN --openvino BIN

Peers are not built here. docs/performance.md says what each flag must point at.
"""

import argparse
import asyncio
import math
import re
import statistics
import time
from collections import defaultdict
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from benchmarks.compare.chat import time_chat
from benchmarks.compare.lengths import draw, time_at_lengths
from benchmarks.compare.llama import llama_perplexity, start_llama
from benchmarks.compare.openvino_peer import start_openvino
from benchmarks.compare.ours import start_ringserve
from benchmarks.compare.settings import (
    ALL,
    IK,
    LLAMA,
    OPENVINO,
    OURS,
    PAUSE,
    Setting,
    best_settings,
)
from ringserve.backends.cpu.machine import choose_kernel_set, default_threads
from ringserve.cli.bench import add_work_flags, work_sizes
from ringserve.cli.perplexity import first_tokens, read_text
from ringserve.config import EngineConfig
from ringserve.execution.runner import Runner
from ringserve.measure.floors import Floors
from ringserve.measure.speed import floors_of
from ringserve.measure.workload import WORKS, BenchSubject, Sizes, Work, Workload, percentile
from ringserve.models.checkpoint import resolve_model
from ringserve.models.config import read_model_config
from ringserve.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOL

# Decoding and appends come first, because a prefill evicts their long context from a peer's cache.
ORDER = ("short", "decode", "append", "prefill", "batch")
SHORT_DEPTH = 128  # "short" is "decode" at this depth
SINKS = 4
PASSAGE_TOKENS = 2048


class Comparison:
    def __init__(self, args: argparse.Namespace, sizes: Sizes) -> None:
        self._args = args
        self._sizes = sizes
        self._binaries = {LLAMA: args.llama_cpp, IK: args.ik_llama_cpp, OPENVINO: args.openvino}
        self._folder = resolve_model(args.model)
        self._model = read_model_config(self._folder)
        self._workload = Workload(sizes, self._model.vocab_size)
        self._running: dict[tuple[Setting, bool], BenchSubject] = {}
        self._floors: dict[Setting, Floors] = {}

    def settings(self, work: Work) -> list[Setting]:
        if pattern := self._args.settings:
            chosen = [setting for setting in ALL if re.search(pattern, str(setting))]
        else:
            chosen = best_settings(work, choose_kernel_set(), self._args.bits)
        return [each for each in chosen if each.engine == OURS or self._binaries[each.engine]]

    async def time(self, row: str, stack: AsyncExitStack) -> None:
        work, workload, subjects = _work_of(row), self._workload, {}
        if row == "short":
            workload = Workload(replace(self._sizes, depth=SHORT_DEPTH), self._model.vocab_size)
        for setting in self.settings(work):
            key = (setting, work == "batch" and setting.engine != OURS)
            if key not in self._running:
                self._running[key] = await stack.enter_async_context(self._start(*key))
            subjects[setting] = self._running[key]
            await workload.prepare(subjects[setting], work)
        samples, least, bandwidths = defaultdict(list), defaultdict(list), []
        for number in range(1 if work == "batch" and self._args.one_batch else self._args.rounds):
            for setting, subject in subjects.items():
                time.sleep(PAUSE)
                if setting.engine == OURS:
                    floors = replace(self._floors_of(setting), sizes=workload.sizes)
                    rates = floors.measure_rates()
                    least[setting].append(floors.seconds(work, rates))
                    bandwidths.append(rates.bytes_per_second)
                samples[setting] += await workload.run(subject, work, number)
        _report(work, workload.sizes, samples, least, bandwidths)

    async def score(self, text: Path, passages: int) -> None:
        """Score every token but the first, in passages that each start from an empty cache."""
        args, stride = self._args, PASSAGE_TOKENS - 1
        tokenizer, count = Tokenizer.load(self._folder), passages * stride
        ids = list(first_tokens(tokenizer, read_text(str(text), None), count + 1))
        print(f"\n### Perplexity of {count:,} tokens\n\n| | |\n|---|--:|")
        for setting in dict.fromkeys(each for work in WORKS for each in self.settings(work)):
            if setting.engine in (LLAMA, IK):
                server = self._binaries[setting.engine]
                value = llama_perplexity(
                    server, setting, args.peer_models, args.threads, text, PASSAGE_TOKENS, passages
                )
            else:
                logprobs = []
                async with self._start(setting, batched=False) as subject:
                    for start in range(0, count, stride):
                        logprobs += await subject.logprobs(ids[start : start + PASSAGE_TOKENS])
                value = math.exp(-statistics.fmean(logprobs))
            print(f"| {setting} | {value:.3f} |", flush=True)

    async def plot(self, path: Path, stack: AsyncExitStack) -> None:
        subjects = {
            setting: await stack.enter_async_context(self._start(setting, batched=False))
            for setting in self.settings("decode")
        }
        context = self._model.max_positions
        draw(await time_at_lengths(subjects, self._workload, context), self._sizes.depth, path)

    def _start(self, setting: Setting, batched: bool) -> AbstractAsyncContextManager[Any]:
        args = self._args
        if setting.engine == OURS:
            flags = [*setting.weight_flags, *setting.cache_flags, "--threads", args.threads]
            ring = ["--window", args.window, "--attention-sinks", SINKS]
            return start_ringserve(args.model, [*flags, *ring, "--kv-cache-memory-bytes", "3G"])
        binary = self._binaries[setting.engine]
        if setting.engine == OPENVINO:
            return start_openvino(binary, setting, args.peer_models, args.threads, batched)
        sizes = self._sizes
        longest = sizes.depth + max(sizes.prefill_tokens, sizes.decode_tokens)
        if args.plot:
            longest = self._model.max_positions
        return start_llama(
            binary,
            setting,
            args.peer_models,
            threads=args.threads,
            slots=sizes.batch_size if batched else 1,
            length=sizes.input_len + sizes.output_len if batched else longest,
            # ik_llama.cpp's server can hang on a request to restore a slot.
            contexts=args.contexts if setting.engine == LLAMA and not args.plot else None,
        )

    def _floors_of(self, setting: Setting) -> Floors:
        if setting not in self._floors:
            config = EngineConfig(
                model=self._args.model,
                backend="cpu",
                threads=self._args.threads,
                dtype="bfloat16",
                quantization=None if setting.weights == "bf16" else setting.weights,
                kv_cache_dtype=setting.cache_flags[-1],
            )
            floors = floors_of(Runner(config), config, self._sizes)
            assert floors is not None
            self._floors[setting] = floors
        return self._floors[setting]


def _work_of(row: str) -> Work:
    return "decode" if row == "short" else cast(Work, row)


def _report(
    work: Work,
    sizes: Sizes,
    samples: dict[Setting, list[float]],
    least: dict[Setting, list[float]],
    bandwidths: list[float],
) -> None:
    medians = {setting: statistics.median(each) for setting, each in samples.items()}
    peers = [seconds for setting, seconds in medians.items() if setting.engine != OURS]
    spread = "99th percentile" if work == "decode" else "slowest"
    print(f"\n### {sizes.title(work)}\n")
    print(f"| | tokens/s | ms | {spread} | floor | over the floor | speed over best peer's |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for setting, seconds in medians.items():
        floor = statistics.median(least[setting]) if setting in least else None
        cells = [
            str(setting),
            f"{sizes.tokens(work) / seconds:,.1f}",
            f"{seconds * 1e3:,.2f}",
            f"{percentile(samples[setting], 0.99) * 1e3:,.2f}",
            f"{floor * 1e3:,.2f}" if floor else "",
            f"{seconds / floor:.2f}" if floor else "",
            f"{min(peers) / seconds:.2f}" if peers else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    if bandwidths:
        print(f"\nMemory read at {min(bandwidths) / 1e9:.0f}-{max(bandwidths) / 1e9:.0f} GB/s.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default=SMOL)
    add("--peer-models", type=Path, metavar="DIR", help="the same model, converted for the peers")
    add("--llama-cpp", type=Path, metavar="BIN", help="its llama-server")
    add("--ik-llama-cpp", type=Path, metavar="BIN", help="its llama-server")
    add("--openvino", type=Path, metavar="BIN", help="a Python that has openvino-genai")
    add("--only", action="append", choices=(*ORDER, "chat"), help="may be repeated")
    add("--draft-model", default=SMOL, help="for `chat`, which runs only when it is named")
    add("--peer-draft", type=Path, metavar="GGUF", help="the same draft model, for llama.cpp")
    add("--one-batch", action="store_true", help="time the slow `batch` for one round only")
    add("--bits", type=int, choices=(4, 8), default=8, help="the fewest that a weight may have")
    add("--settings", metavar="REGEX", help="run the settings that match, not the best known")
    add("--perplexity", type=Path, metavar="TEXT", help="score this text instead of timing")
    add("--passages", type=int, default=4, help="of 2,048 tokens, that --perplexity scores")
    add("--plot", type=Path, metavar="PNG", help="draw time per token against length instead")
    add("--contexts", type=Path, metavar="DIR", help="keep llama.cpp's long contexts here")
    add("--threads", type=int, default=default_threads())
    add("--window", type=int, default=4096)
    add_work_flags(parser)
    args = parser.parse_args()
    peers = [path for path in (args.llama_cpp, args.ik_llama_cpp, args.openvino) if path]
    if peers and not args.peer_models:
        parser.error("a peer needs --peer-models")
    for path in (*peers, args.peer_models, args.peer_draft, args.perplexity, args.contexts):
        if path and not path.exists():
            parser.error(f"{path} does not exist")
    return args


async def main(args: argparse.Namespace) -> None:
    comparison = Comparison(args, work_sizes(args, args.window + SINKS))
    print(f"## {args.model}, {args.threads} threads, {choose_kernel_set()} kernels")
    if args.perplexity:
        await comparison.score(args.perplexity, args.passages)
        return
    async with AsyncExitStack() as stack:
        if args.plot:
            await comparison.plot(args.plot, stack)
            return
        for row in ORDER:
            if row in (args.only or ORDER):
                await comparison.time(row, stack)
    if "chat" in (args.only or ()):
        await time_chat(args)


if __name__ == "__main__":
    asyncio.run(main(parse_arguments()))
