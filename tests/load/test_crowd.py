"""1,000 clients against a pool sized for 20, for 15 minutes under a memory cap.

The clients come in waves, all within a second, so that one core can play both sides.
RINGSERVE_LOAD_SECONDS shortens the run.
"""

import asyncio
import os
import random
import resource
import sys
import time
from statistics import median

import pytest
from websockets.exceptions import WebSocketException

from ringserve.client import connect_async
from tests.load.crowd import Crowd
from tests.support.server import serve, wait_until
from tests.support.streams import assert_empty

SECONDS = float(os.environ.get("RINGSERVE_LOAD_SECONDS", 900))
CLIENTS = 1000
WAVE_SECONDS = 10
MEMORY_CAP = 1 << 30
LENGTH, TOKEN_BYTES = 512, 512
FLAGS = {
    "--max-model-len": LENGTH,
    "--kv-cache-memory-bytes": 20 * LENGTH * TOKEN_BYTES,
    "--max-num-queued-reqs": 200,
    "--max-streams": 16,
    "--stream-idle-timeout": 60,
    "--threads": 1,
}


class Run:
    def __init__(self, server):
        self.crowd = Crowd(server)
        self.resident_bytes = []
        self._server = server
        self._woke = self._began = 0.0

    async def play(self):
        await self.crowd.warm_up()
        self._began = time.monotonic()
        self._noticing = asyncio.create_task(self._notice_suspensions())  # it ends with the loop
        async with (
            connect_async(self._server.url, format="raw", window=64) as resident,
            asyncio.TaskGroup() as group,
        ):
            group.create_task(self._watch())
            for seed in range(CLIENTS):
                group.create_task(self._client(random.Random(seed)))
            appends = 0
            while self._is_on():
                await resident.append(token_ids=[7] * 20)
                appends += 1
                await asyncio.sleep(1)
            assert resident.position == 20 * appends

    async def _client(self, rng):
        while self._is_on():
            await asyncio.sleep(rng.random())
            began = time.monotonic()
            try:
                await self.crowd.act(rng)
            except (ConnectionError, EOFError, WebSocketException):
                # The server's timeouts rightly fire if the whole machine was suspended.
                await asyncio.sleep(2)
                if self._woke < began:
                    raise
                self.crowd.counts["cut by a suspension"] += 1
            await asyncio.sleep((self._began - time.monotonic()) % WAVE_SECONDS)

    async def _watch(self):
        while self._is_on():
            await asyncio.sleep(1)
            self.resident_bytes.append(self._server.resident_bytes())

    async def _notice_suspensions(self):
        while True:
            before = time.monotonic()
            await asyncio.sleep(1)
            if time.monotonic() - before > 8:
                self._woke = time.monotonic()

    def _is_on(self):
        return time.monotonic() - self._began < SECONDS


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 600)  # a client that is never answered ends here
@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_crowd_breaks_nothing(tiny_model):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with serve(*(word for pair in FLAGS.items() for word in pair), model=tiny_model) as server:
        assert f" {20 * LENGTH:,} tokens" in server.log()
        for process in server.processes():
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        run = Run(server)
        try:
            asyncio.run(run.play())
        finally:
            print(server.log()[-4000:])
        wait_until(lambda: server.metrics()["ringserve:streams_open"] == 0)  # the abandoned expire
        assert_empty(server)
        metrics, log = server.metrics(), server.log()

    samples, counts = run.resident_bytes, run.crowd.counts
    size = len(samples) // 5
    fifths = [median(samples[index * size :][:size]) / 2**20 for index in range(5)]
    print(f"{dict(counts)}, {metrics['vllm:num_preemptions_total']:.0f} preemptions")
    print(f"MiB resident in each fifth of {len(samples)} samples: {fifths}")
    assert "Traceback" not in log and "Fault" not in log
    assert metrics["vllm:num_requests_waiting"] == metrics["vllm:num_requests_running"] == 0
    assert counts.keys() >= {"completed", "503", "read slowly", "streams resumed", "malformed"}
    assert fifths[-1] < 1.05 * fifths[1]  # the first fifth warms up
