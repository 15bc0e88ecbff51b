"""llama.cpp and ik_llama.cpp, through their llama-server."""

import asyncio
import hashlib
import json
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import httpx

from benchmarks.compare.settings import Setting

_GREEDY = {"temperature": 0, "top_k": 1, "samplers": ["top_k"], "ignore_eos": True}
# Both servers answer with an error if a finished output is not UTF-8. Its timing is still valid.
_NOT_TEXT = "does not match the expected|UTF-8"


class LlamaServer:
    """llama-server has no ring, so each round restarts from a context in its prompt cache."""

    def __init__(self, http: httpx.AsyncClient, saved_as: str | None) -> None:
        self.http = http
        self._saved_as = saved_as
        self._context: list[int] = []

    async def fill(self, token_ids: list[int], ahead: int) -> None:
        name = hashlib.sha256(repr((self._saved_as, token_ids)).encode()).hexdigest()[:16]
        is_new = len(token_ids) > 2 * len(self._context)
        if is_new and self._saved_as and not await self._slot("restore", name):
            await self._complete(token_ids, 1)
            await self._slot("save", name)
        self._context = token_ids[: max(1, len(token_ids) - ahead // 2)]
        await self._complete(self._context, 1)

    async def decode(self, count: int) -> list[float]:
        body = {"prompt": self._context, "n_predict": count, "stream": True, "cache_prompt": True}
        async with self.http.stream("POST", "/completion", json=_GREEDY | body) as reply:
            events = [
                (time.perf_counter(), line.removeprefix("data: "))
                async for line in reply.raise_for_status().aiter_lines()
                if line.startswith("data: {")
            ]
        assert json.loads(events[-1][1])["tokens_predicted"] == count, "the peer stopped early"
        # A token that ends within a character is sent with the next, and would count double.
        assert len(events) > 0.9 * count, "the peer sent its tokens in groups"
        return [arrival for arrival, _ in events[:-1]]

    async def append(self, token_ids: list[int]) -> None:
        reply = await self._complete(self._context + token_ids, 1)
        read = reply["timings"]["prompt_n"] if reply else 0
        assert read <= len(token_ids), "the peer read its context again"

    async def complete(self, prompts: list[list[int]], max_tokens: int) -> None:
        await asyncio.gather(*(self._complete(prompt, max_tokens) for prompt in prompts))

    async def _complete(self, prompt: list[int], max_tokens: int) -> dict[str, Any] | None:
        body = {"prompt": prompt, "n_predict": max_tokens, "cache_prompt": True}
        reply = await self.http.post("/completion", json=_GREEDY | body)
        if reply.is_server_error and re.search(_NOT_TEXT, reply.text):
            return None
        assert reply.is_success, reply.text
        result = reply.json()
        assert result["tokens_predicted"] == max_tokens, "the peer stopped early"
        return result

    async def _slot(self, action: str, name: str) -> bool:
        reply = await self.http.post(f"/slots/0?action={action}", json={"filename": name})
        return reply.is_success


def _model_flags(setting: Setting, models: Path, threads: int) -> list[object]:
    file, *flags = setting.weight_flags
    return ["-m", models / file, "-t", threads, "-tb", threads, *flags, *setting.cache_flags]


@asynccontextmanager
async def start_llama(
    binary: Path,
    setting: Setting,
    models: Path,
    *,
    threads: int,
    slots: int,
    length: int,
    contexts: Path | None,
    flags: Sequence[object] = (),
) -> AsyncIterator[LlamaServer]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        *(binary, *_model_flags(setting, models, threads), "--host", "127.0.0.1", "--port", port),
        # No prompt is repeated, so the server need not copy finished ones to main memory.
        *(
            "-np",
            slots,
            "-c",
            slots * (length + 8),
            "--cache-ram",
            0,
        ),
        *("--threads-http", slots + 2, *flags),
        *(("--slot-save-path", contexts) if contexts else ()),
    ]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        try:
            async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=1800) as http:
                while not await _is_ready(http):
                    if process.poll() is not None:
                        log.seek(0)
                        raise RuntimeError(f"{setting} did not start:\n{log.read()[-2000:]}")
                    await asyncio.sleep(0.05)
                # The cache's shape and format, not the weights, decide what a context costs.
                saved_as = f"{setting.engine} {models.resolve()} {setting.cache}"
                yield LlamaServer(http, saved_as if contexts else None)
        finally:
            process.kill()
            process.wait()


async def _is_ready(http: httpx.AsyncClient) -> bool:
    try:
        return (await http.get("/health")).is_success
    except httpx.TransportError:
        return False


def llama_perplexity(
    server: Path,
    setting: Setting,
    models: Path,
    threads: int,
    text: Path,
    length: int,
    passages: int,
) -> float:
    """Run the llama-perplexity beside the server over passages that overlap by one token."""
    stride = length - 1
    command = [
        *(server.with_name("llama-perplexity"), *_model_flags(setting, models, threads)),
        # The program adds half the stride to the context.
        *("-f", text, "-c", length - stride // 2, "--ppl-stride", stride, "--chunks", passages),
    ]
    output = subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, text=True)
    return float(re.findall(rf"\[{passages}\]([\d.]+)", output)[-1])
