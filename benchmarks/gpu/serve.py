"""The real `ringserve serve`, with its hardening, under one stream and then a full batch."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.gpu.common import SINKS, Sizes, verdict
from benchmarks.gpu.decode import TARGET_MS
from benchmarks.gpu.models import model_folder
from ringserve.client import Stream, connect
from tests.support.server import serve


def save_tokenizer(folder: Path, vocab_size: int) -> None:
    """Every id has a text, so that the server detokenises as it would for a real model."""
    words = sorted(pre_tokenizers.ByteLevel.alphabet())
    words += [f"Ġw{number}" for number in range(vocab_size - len(words))]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")


def main(sizes: Sizes, count: int = 1024) -> None:
    """`count` tokens are more than a ring's slack, so each round crosses a wrap or follows one."""
    settings = sizes.shapes["8B"]
    flags = ["--backend", "cuda", "--load-format", "dummy", "--quantization", "fp8"]
    flags += ["--dtype", sizes.dtype, "--gpu-memory-utilization", sizes.utilization]
    flags += ["--max-num-seqs", sizes.max_sequences, "--max-num-batched-tokens", sizes.max_tokens]
    with model_folder(settings) as folder:
        save_tokenizer(folder, settings["vocab_size"])
        with serve(*flags, "--max-model-len", 2 * sizes.window, model=folder) as server:
            try:
                stream_past_the_wrap(server.ws_url, sizes.window, count)
                fill_the_batch(server.url, sizes.max_sequences, sizes.window // 8, count // 2)
            finally:
                print(f"The server's log:\n{server.log()}")


def stream_past_the_wrap(url: str, window: int, count: int) -> None:
    with connect(url, window=window, attention_sinks=SINKS, format="raw") as stream:
        append(stream, SINKS + window, 1)
        generate(stream, count, "greedy", temperature=0)
        generate(stream, count, "top-p 0.9", top_p=0.9)
        append(stream, window, count // 4)  # a million tokens, at the full size
        generate(stream, count, "greedy", temperature=0)


def append(stream: Stream, tokens: int, times: int) -> None:
    began = time.perf_counter()
    for _ in range(times):
        stream.append(token_ids=[i % 256 for i in range(tokens)])
    rate = times * tokens / (time.perf_counter() - began)
    print(f"{times * tokens:,} tokens appended, {rate:,.0f} a second")


def generate(stream: Stream, count: int, name: str, **sampling: float) -> None:
    with stream.start_generate(max_tokens=count, ignore_eos=True, **sampling) as tokens:
        times = [time.perf_counter() * 1e3 for _ in tokens]
    assert len(times) == count and stream.evicted > 0
    gaps = [later - earlier for earlier, later in pairwise(times)]
    mean, p99 = statistics.mean(gaps), sorted(gaps)[len(gaps) * 99 // 100]
    print(
        f"{name}: {mean:.2f} ms a token at the client (p99 {p99:.2f}), {stream.evicted:,} "
        f"evicted; the H100 target of {TARGET_MS} ms: {verdict(mean <= TARGET_MS)}"
    )


def fill_the_batch(url: str, requests: int, prompt_tokens: int, count: int) -> None:
    def complete(number: int) -> int:
        prompt = [(number + i) % 256 for i in range(prompt_tokens)]
        body = {"prompt": prompt, "max_tokens": count, "top_p": 0.9, "ignore_eos": True}
        answer = client.post("/v1/completions", json=body).raise_for_status()
        return answer.json()["usage"]["completion_tokens"]

    limits = httpx.Limits(max_connections=requests)
    with httpx.Client(base_url=url, limits=limits, timeout=None) as client:
        began = time.perf_counter()
        with ThreadPoolExecutor(requests) as pool:
            assert sum(pool.map(complete, range(requests))) == requests * count
    rate = requests * count / (time.perf_counter() - began)
    print(f"{requests} requests of {prompt_tokens} + {count} tokens: {rate:,.0f} new tokens/s")


if __name__ == "__main__":
    main(Sizes())
