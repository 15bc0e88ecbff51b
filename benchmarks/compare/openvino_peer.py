"""OpenVINO GenAI. It is a library, so it runs in a worker process, without HTTP overhead."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from benchmarks.compare.settings import Setting

_WORKER = Path(__file__).with_name("openvino_worker.py")


class OpenVino:
    """OpenVINO has no ring, so each round restarts from a context in its prefix cache."""

    def __init__(self, worker: asyncio.subprocess.Process) -> None:
        self._worker = worker
        self._context: list[int] = []

    async def fill(self, token_ids: list[int], ahead: int) -> None:
        self._context = token_ids[: max(1, len(token_ids) - ahead // 2)]
        await self.complete([self._context], 1)

    async def decode(self, count: int) -> list[float]:
        return await self._call("decode", self._context, count)

    async def append(self, token_ids: list[int]) -> None:
        await self.complete([self._context + token_ids], 1)

    async def complete(self, prompts: list[list[int]], max_tokens: int) -> None:
        await self._call("complete", prompts, max_tokens)

    async def logprobs(self, token_ids: list[int]) -> list[float]:
        return await self._call("logprobs", token_ids)

    async def _call(self, *call: object) -> Any:
        assert self._worker.stdin and self._worker.stdout
        self._worker.stdin.write(json.dumps(call).encode() + b"\n")
        if not (line := await self._worker.stdout.readline()):
            raise RuntimeError("OpenVINO's worker ended; its error is above.")
        return json.loads(line)


@asynccontextmanager
async def start_openvino(
    python: Path, setting: Setting, models: Path, threads: int, batched: bool
) -> AsyncIterator[OpenVino]:
    folder, *properties = setting.weight_flags
    properties += [*setting.cache_flags, f"INFERENCE_NUM_THREADS={threads}", f"BATCHED={batched}"]
    pipe = asyncio.subprocess.PIPE
    worker = await asyncio.create_subprocess_exec(
        python, _WORKER, models / folder, *properties, stdin=pipe, stdout=pipe, limit=1 << 24
    )
    try:
        yield OpenVino(worker)
    finally:
        if worker.returncode is None:
            worker.kill()
        await worker.wait()
