"""What the server adds to its kernels: jitter, Python's time, start-up, memory, and sharing a core.

    python -m benchmarks.overheads wrap share start neighbour
    python -m benchmarks.overheads memory --model HuggingFaceTB/SmolLM2-1.7B-Instruct

The server has int8 weights and cache. Other flags are passed on to it.
"""

import argparse
import asyncio
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import httpx

from benchmarks.timed_core import REPLAYS
from ringserve.cli.flags import add_engine_flags, engine_config
from ringserve.client import connect_async
from ringserve.execution.runner import Runner
from ringserve.measure.speed import RingSubject
from ringserve.measure.workload import Sizes, Workload, percentile
from tests.support.checkpoints import SMOL
from tests.support.server import Server, patched, serve, wait_until

INT8 = ["--quantization", "int8", "--kv-cache-dtype", "int8"]
DEPTH = Sizes.depth
CONTEXT = Workload(Sizes(), vocab_size=32000).ids(DEPTH, "context")
POOL_BYTES = 256 << 20
SHORT_RUN = 30  # tokens; the two sides of a comparison alternate this often, as host load drifts


async def stream_of(server: Server, length: int) -> RingSubject:
    subject = RingSubject(lambda: connect_async(server.url, format="raw"))
    await subject.fill(CONTEXT[:length], 0)
    return subject


async def milliseconds(subject: RingSubject, tokens: int) -> list[float]:
    return [1e3 * (b - a) for a, b in pairwise(await subject.decode(tokens + 1))]


async def wrap(model: str, flags: list[str]) -> None:
    """Look for a latency spike at the first eviction, and at the first reuse of a slot.

    Host noise hits random tokens, but a spike at the ring's wrap would hit the same token in every
    run. So each token counts with its least time over several runs, relative to its neighbours.
    """
    before, slack, reach = 50, 256 + 16, 20
    runs = []
    with serve(*flags, model=model) as server:
        for _ in range(5):
            subject = await stream_of(server, DEPTH - before)
            runs.append(await milliseconds(subject, 2 * before + slack))
            await subject.close()
    times = [each for run in runs for each in run]
    median, p99 = statistics.median(times), percentile(times, 0.99)
    print(
        f"{len(times):,} tokens near a wrap: median {median:.2f} ms, 99th percentile {p99:.2f} ms"
    )
    for event, index in (("the first eviction", before), ("the first reused slot", before + slack)):
        near = [run[index - reach : index + reach] for run in runs]
        relative = ([each / statistics.median(run) for each in run] for run in near)
        spike = max(map(min, zip(*relative, strict=True)))
        print(f"  slowest within {reach} tokens of {event}: {spike:.2f} times their median")


async def share(model: str, flags: list[str]) -> None:
    """A token through the server, in turn with the same step on the server's kernels alone.

    The client reads its tokens late, so that its own Python takes no core from the server.
    """
    rounds = []
    stopwatch = "import benchmarks.timed_core as timed; timed.install()"
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(
            *flags,
            model=model,
            env=patched(folder, f"import sys; sys.path.append({os.getcwd()!r})\n{stopwatch}"),
        ) as server,
    ):
        stream = await connect_async(server.url, format="raw")
        await stream.append(token_ids=CONTEXT)
        schedstat = Path(f"/proc/{server.pid}/task/{server.pid}/schedstat")

        def reports() -> list[str]:
            return re.findall(r"^timed (.*)\n", server.log(), re.MULTILINE)

        token = 0.0
        while len(rounds) <= 80:
            tokens = await stream.start_generate(
                max_tokens=SHORT_RUN + 1, temperature=0, ignore_eos=True
            )
            await anext(tokens)
            start = int(schedstat.read_text().split()[0])
            time.sleep(SHORT_RUN * token / 1e3)
            async for _ in tokens:
                pass
            sockets = (int(schedstat.read_text().split()[0]) - start) / 1e6 / SHORT_RUN
            server.processes()[1].send_signal(signal.SIGUSR2)
            time.sleep(REPLAYS * token / 1e3)  # polling would disturb it
            report = wait_until(lambda: reports()[len(rounds) :])[0]
            token, engine, kernels = map(float, report.split())
            rounds.append((token, token - kernels, engine, sockets))
        await stream.close()
    del rounds[0]  # it only told the client how long to wait
    token, added, engine, sockets = map(statistics.median, zip(*rounds, strict=True))
    low, _, high = statistics.quantiles(each[1] for each in rounds)
    print(f"Of a token's {token:.2f} ms, Python and the server add {added:.2f} ms to the kernels")
    print(f"  (quartiles {low:.2f} and {high:.2f}). Their processor time is {engine:.2f} ms in the")
    print(f"  core and {sockets:.2f} ms in the front end")


async def start(model: str, flags: list[str]) -> None:
    seconds = []
    with tempfile.TemporaryDirectory() as bytecode, httpx.Client(timeout=None) as http:
        # The first start is not counted: it compiles the bytecode, as pip does at install time.
        env = {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        for _ in range(6):
            begun = time.perf_counter()
            with serve(*flags, model=model, env=env) as server:
                body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
                http.post(f"{server.url}/v1/chat/completions", json=body).raise_for_status()
                seconds.append(time.perf_counter() - begun)
    median, slowest = statistics.median(seconds[1:]), max(seconds[1:])
    print(f"From launch to the first token: median {median:.2f} s, slowest of 5 {slowest:.2f} s")


async def memory(model: str, flags: list[str]) -> None:
    with serve(*flags, "--kv-cache-memory-bytes", POOL_BYTES, model=model) as server:
        body = {"prompt": "Hello", "max_tokens": 1}
        httpx.post(f"{server.url}/v1/completions", json=body, timeout=None).raise_for_status()
        status = "".join(Path(f"/proc/{p.pid}/status").read_text() for p in server.processes())
    peak = 1024 * sum(map(int, re.findall(r"VmHWM:\s+(\d+)", status)))
    parser = argparse.ArgumentParser()
    add_engine_flags(parser)
    weights = Runner(engine_config(parser.parse_known_args([model, *flags])[0])).weight_bytes
    print(
        f"Peak resident memory {peak / 1e6:,.0f} MB: {peak / (weights + POOL_BYTES):.2f} times "
        f"{weights / 1e6:,.0f} MB of weights and {POOL_BYTES / 1e6:,.0f} MB of pool"
    )


async def neighbour(model: str, flags: list[str]) -> None:
    """Compare means, since a median would hide the tokens that wait for the other process."""
    quiet, busy = [], []
    with serve(*flags, model=model) as server:
        subject = await stream_of(server, DEPTH)
        for _ in range(20):
            quiet += await milliseconds(subject, SHORT_RUN)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
                try:
                    os.sched_setaffinity(spinner.pid, [max(os.sched_getaffinity(0))])
                    busy += await milliseconds(subject, SHORT_RUN)
                finally:
                    spinner.kill()
        await subject.close()
    alone, shared = statistics.fmean(quiet), statistics.fmean(busy)
    print(f"Beside a busy process on one core: {shared:.2f} ms a token against {alone:.2f} ms,")
    print(f"  {shared / alone:.2f} times as long; 99th percentile {percentile(busy, 0.99):.2f} ms")


def main() -> None:
    measures = {each.__name__: each for each in (wrap, share, start, memory, neighbour)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--model", default=SMOL)
    args, server_flags = parser.parse_known_args()
    for name in args.measures:
        asyncio.run(measures[name](args.model, [*INT8, *server_flags]))


if __name__ == "__main__":
    main()
