"""This checkout against another install of ringserve, in alternating rounds.

    python -m benchmarks.host_time OTHER/.venv/bin/python tokens stream batch start

`tokens` is the processor time for each streamed token with a model that costs almost nothing.
The others use SmolLM2-135M-Instruct with int8 weights and cache.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.overheads import CONTEXT, INT8, SHORT_RUN, milliseconds, stream_of
from tests.support.checkpoints import CHAT_TEMPLATE, SMOL
from tests.support.server import Server, launch

REQUESTS, TOKENS = 256, 200


def save_free_model(folder: Path) -> Path:
    """Two layers, 64 wide, over a vocabulary of bytes. Serve it with dummy weights."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    config = {
        **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 256},
        **{"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128},
        **{"num_attention_heads": 2, "max_position_embeddings": 8192},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def serve(python: str, *flags: object) -> AbstractContextManager[Server]:
    return launch([python, "-P", "-m", "ringserve", "serve", *flags, "--port", 0])


async def streamed_chat(server: Server, seed: int) -> None:
    """Over a bare socket, so that the client takes as little of the machine as it can."""
    address = urlsplit(server.url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    fields = {"stream": True, "max_tokens": TOKENS, "ignore_eos": True, "seed": seed}
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], **fields})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close"
    writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    assert b'"finish_reason":"length"' in await reader.read()
    writer.close()


async def tokens(pythons: Sequence[str], rounds: int) -> None:
    with ExitStack() as stack:
        model = save_free_model(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        flags = [model, "--load-format", "dummy", "--threads", 1]
        servers = [stack.enter_context(serve(python, *flags)) for python in pythons]
        results: list[list[list[float]]] = [[] for _ in servers]
        for _ in range(rounds + 1):
            for server, result in zip(servers, results, strict=True):
                before, began = _cpu_seconds(server), time.perf_counter()
                await asyncio.gather(*(streamed_chat(server, seed) for seed in range(REQUESTS)))
                seconds = [b - a for a, b in zip(before, _cpu_seconds(server), strict=True)]
                seconds.append(time.perf_counter() - began)
                result.append([1e6 * each / (REQUESTS * TOKENS) for each in seconds])
                await asyncio.sleep(0.3)  # for its wipe to end
    busiest = []
    for name, result in zip(("this", "other"), results, strict=True):
        *processes, wall = map(statistics.median, zip(*result[1:], strict=True))
        each = " and ".join(f"{microseconds:.1f}" for microseconds in processes)
        print(f"{name}: {each} µs of processor time a token, {1e6 / wall:,.0f} tokens a second")
        busiest.append(max(processes))
    print(f"The busiest process takes {busiest[0] / busiest[1]:.3f} of the other's time")


def _cpu_seconds(server: Server) -> list[float]:
    return [sum(process.cpu_times()[:2]) for process in server.processes()]


async def stream(pythons: Sequence[str], rounds: int) -> None:
    with ExitStack() as stack:
        servers = [stack.enter_context(serve(python, SMOL, *INT8)) for python in pythons]
        subjects = [await stream_of(server, 128) for server in servers]
        times: list[list[float]] = [[] for _ in servers]
        for _ in range(5 * rounds):
            for subject, each in zip(subjects, times, strict=True):
                each += await milliseconds(subject, SHORT_RUN)
        for subject in subjects:
            await subject.close()
    ours, theirs = map(statistics.median, times)
    print(f"One stream: {ours:.2f} ms a token, against the other's {theirs:.2f}")


async def batch(pythons: Sequence[str], rounds: int) -> None:
    """32 requests at once, of 128 tokens in and 64 out."""
    body = {"max_tokens": 64, "ignore_eos": True, "temperature": 0}
    with ExitStack() as stack:
        servers = [stack.enter_context(serve(python, SMOL, *INT8)) for python in pythons]
        times: list[list[float]] = [[] for _ in servers]
        async with httpx.AsyncClient(timeout=None) as http:
            for _ in range(rounds + 1):
                for server, each in zip(servers, times, strict=True):
                    url, began = f"{server.url}/v1/completions", time.perf_counter()
                    bodies = [body | {"prompt": CONTEXT[n : n + 128]} for n in range(32)]
                    for reply in await asyncio.gather(*(http.post(url, json=b) for b in bodies)):
                        reply.raise_for_status()
                    each.append(time.perf_counter() - began)
    ours, theirs = (32 * 64 / statistics.median(each[1:]) for each in times)
    print(f"32 at once: {ours:.0f} output tokens a second, against the other's {theirs:.0f}")


async def start(pythons: Sequence[str], rounds: int) -> None:
    times: list[list[float]] = [[] for _ in pythons]
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    with httpx.Client(timeout=None) as http:
        for _ in range(rounds + 1):
            for python, each in zip(pythons, times, strict=True):
                began = time.perf_counter()
                with serve(python, SMOL, *INT8, "--shutdown-timeout", 0) as server:
                    http.post(f"{server.url}/v1/chat/completions", json=body).raise_for_status()
                    each.append(time.perf_counter() - began)
    ours, theirs = (statistics.median(each[1:]) for each in times)
    print(f"From launch to the first token: {ours:.2f} s, against the other's {theirs:.2f}")


def main() -> None:
    measures = {each.__name__: each for each in (tokens, stream, batch, start)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", metavar="PYTHON", help="the interpreter of the other install")
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--rounds", type=int, default=3, help="after one that warms up")
    args = parser.parse_args()
    for name in args.measures:
        asyncio.run(measures[name]([sys.executable, args.other], args.rounds))


if __name__ == "__main__":
    main()
