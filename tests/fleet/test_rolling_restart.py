"""Three replicas behind nginx are restarted in turn, three times over, under load."""

import asyncio
import itertools
import random
from collections import Counter

import httpx
import pytest

from ringserve.client import connect_async
from tests.fleet.replicas import Fleet, streams_open
from tests.support.balancers import nginx
from tests.support.server import serve, wait_until

pytestmark = pytest.mark.slow

STREAMS, RESTARTS = 100, 3
FLAGS = ("--kv-cache-memory-bytes", "128M", "--shutdown-delay", 0.5)


async def talk(url, number, goes_on, rest):
    """One stream's transcript. Its commands depend on its number alone."""
    rng, transcript = random.Random(number), []
    async with connect_async(url, window=96, recall=1000 * (number % 5 == 0)) as stream:
        await stream.append(f"I am number {number}.", pin=True)
        while goes_on(len(transcript)):
            await stream.feed(f"The price is {rng.random()}.")
            options = {"seed": rng.randrange(1000), "max_tokens": 40, "ignore_eos": True}
            if rng.random() < 0.2:
                options["structured_outputs"] = {"regex": "[a-z]{30}"}
            begin = stream.start_ask("Why?", **options) if rng.random() < 0.3 else None
            reply = await (begin or stream.start_generate(**options))
            await stream.feed("Go on.")
            transcript.append(([token.token_id async for token in reply], stream.rebuilds))
            await rest(stream)
        await stream.flush()
        return transcript, stream.position, stream.reconnects


async def complete(url, done, statuses):
    async with httpx.AsyncClient(base_url=url, timeout=120) as client:
        for stream in itertools.cycle([False, True]):
            if done.is_set():
                return
            body = {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True, "stream": stream}
            answer = await client.post("/v1/completions", json=body)
            is_whole = answer.text.endswith("[DONE]\n\n" if stream else "}")
            statuses[answer.status_code, is_whole] += 1
            await asyncio.sleep(0.1)


@pytest.mark.timeout(1800)
def test_no_token_and_no_request_is_lost(tiny_model, tmp_path):
    statuses, spread = Counter(), []

    def restart_all(fleet, servers):
        for number in [0, 1, 2] * RESTARTS:
            servers[number].process.terminate()
            assert servers[number].process.wait(90) == 0
            assert not any(word in servers[number].log() for word in ("Traceback", "No peer"))
            servers[number] = fleet.start(number)

        def is_even():
            spread[:] = map(streams_open, servers)
            return sum(spread) == STREAMS and max(spread) <= STREAMS / 2

        wait_until(is_even, 60)

    async def disturbed(fleet, servers, url):
        done, opened = asyncio.Event(), set()

        async def rest(stream):
            opened.add(stream.info.stream_id)
            await asyncio.sleep(random.uniform(0, 2))

        talks = [talk(url, n, lambda _: not done.is_set(), rest) for n in range(STREAMS)]
        work = asyncio.gather(*talks, *(complete(url, done, statuses) for _ in range(2)))
        while len(opened) < STREAMS and not work.done():
            await asyncio.sleep(0.1)
        try:
            await asyncio.to_thread(restart_all, fleet, servers)
        finally:
            done.set()
        return (await work)[:STREAMS]

    async def undisturbed(url, turns):
        async def rest(stream):
            pass

        return await asyncio.gather(
            *(talk(url, n, end.__gt__, rest) for n, end in enumerate(turns))
        )

    with Fleet(tmp_path, tiny_model, 3, *FLAGS) as fleet:
        servers = [fleet.start(number) for number in range(3)]
        with nginx(fleet.urls, round_robin=True) as balancer:
            results = asyncio.run(disturbed(fleet, servers, balancer.url))
        moves = [each for n in range(3) for each in fleet.audit(n, "stream_move")]
    with serve("--threads", 1, *FLAGS[:2], "--max-model-len", 512, model=tiny_model) as server:
        expected = asyncio.run(undisturbed(server.url, [len(each[0]) for each in results]))

    tokens = sum(len(reply) for each in results for reply, _ in each[0])
    print(f"{tokens} tokens, {len(moves) // 2} moves, requests {statuses}, spread {spread}")
    assert [each[:2] for each in results] == [each[:2] for each in expected]
    assert min(reconnects for _, _, reconnects in results) >= RESTARTS
    assert statuses.keys() == {(200, True)}
