"""Times the engine in this process, in turn with its floors."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from ringserve.client import AsyncStream
from ringserve.config import EngineConfig
from ringserve.execution.runner import Runner
from ringserve.frontend.batch import run_batch
from ringserve.frontend.engine import Engine
from ringserve.frontend.sessions.local import open_stream_async
from ringserve.measure.floors import Floors
from ringserve.measure.workload import Sizes, Work, Workload, percentile
from ringserve.request import Request, SamplingParams


@dataclass(frozen=True, kw_only=True)
class Speed:
    """Times are medians: of one token for `decode`, and of the whole for other work."""

    work: Work
    title: str
    seconds: float
    p99_seconds: float | None
    tokens_per_second: float
    floor_seconds: float | None  # None on a GPU
    read_bytes_per_second: float | None


class RingSubject:
    """The half of a `BenchSubject` that needs a stream, over any transport."""

    def __init__(self, open_stream: Callable[[], Awaitable[AsyncStream]]) -> None:
        self._open_stream = open_stream
        self._stream: AsyncStream | None = None

    async def fill(self, token_ids: list[int], ahead: int) -> None:
        self._stream = self._stream or await self._open_stream()
        if missing := token_ids[self._stream.position :]:  # a ring that is full stays full
            await self._stream.append(token_ids=missing)

    async def decode(self, count: int) -> list[float]:
        assert self._stream is not None
        tokens = await self._stream.start_generate(max_tokens=count, temperature=0, ignore_eos=True)
        return [time.perf_counter() async for _ in tokens]

    async def append(self, token_ids: list[int]) -> None:
        assert self._stream is not None
        await self._stream.append(token_ids=token_ids)

    async def close(self) -> None:
        if self._stream is not None:
            await self._stream.close()


class _EngineSubject(RingSubject):
    def __init__(self, engine: Engine) -> None:
        super().__init__(lambda: open_stream_async(engine, format="raw"))
        self._engine = engine

    async def complete(self, prompts: list[list[int]], max_tokens: int) -> None:
        params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
        requests = [Request(prompt_token_ids=prompt, params=params) for prompt in prompts]
        await asyncio.to_thread(run_batch, self._engine, requests, lambda *_: None)


def floors_of(runner: Runner, config: EngineConfig, sizes: Sizes) -> Floors | None:
    """None where the work is not done by this machine's cores."""
    if runner.on_gpu:
        return None
    return Floors(
        model=runner.model_config,
        layout=runner.layout,
        formats=runner.formats,
        weight_bytes=runner.weight_bytes,
        threads=config.threads,
        sizes=sizes,
    )


async def measure_speed(
    engine: Engine, sizes: Sizes, works: Sequence[Work], rounds: int, advance: Callable[[int], None]
) -> list[Speed]:
    workload, subject = Workload(sizes, engine.vocab_size), _EngineSubject(engine)
    floors = floors_of(engine.runner, engine.config, sizes)
    speeds = []
    try:
        for work in works:
            await workload.prepare(subject, work)
            samples, least, bandwidths = [], [], []
            for number in range(rounds):
                if floors is not None:
                    rates = floors.measure_rates()
                    least.append(floors.seconds(work, rates))
                    bandwidths.append(rates.bytes_per_second)
                samples += await workload.run(subject, work, number)
                advance(1)
            seconds = statistics.median(samples)
            speeds.append(
                Speed(
                    work=work,
                    title=sizes.title(work),
                    seconds=seconds,
                    p99_seconds=percentile(samples, 0.99) if work == "decode" else None,
                    tokens_per_second=sizes.tokens(work) / seconds,
                    floor_seconds=statistics.median(least) if least else None,
                    read_bytes_per_second=statistics.median(bandwidths) if least else None,
                )
            )
    finally:
        await subject.close()
    return speeds
