"""Dropped connections lose nothing."""

import asyncio
import itertools
import random

from ringserve.client import connect_async
from tests.support.server import wait_until
from tests.support.streams import ENDLESS, Socket, inspect, proxy_to


def test_resume_replays_what_was_missed_and_counts_commands(tiny):
    with Socket(tiny) as first, Socket(tiny) as second:
        first.open().call("append", text="Hello")
        first.call("append", nonsense=1)
        first.send("cancel", target="nothing")
        first.send("ack", seq=0)
        first.send("generate", max_tokens=40, **ENDLESS)
        replies = first.until("done")
        first.cut()
        resumed = second.resume(first.id, replies[9]["seq"])
        assert resumed == {
            "type": "resumed",
            "commands_accepted": 3,
            "server_id": first.opened["server_id"],
        }
        assert second.until("done") == replies[10:]


def test_a_resume_displaces_the_old_socket(tiny):
    with Socket(tiny) as first, Socket(tiny) as second:
        assert second.resume(first.open().id, -1)["type"] == "resumed"
        assert second.receive() == first.opened
        assert first.receive()["code"] == "displaced"
        assert first.close_code() == 1008
        assert second.call("append", text="mine")["type"] == "appended"


def test_a_failed_resume_harms_nothing(tiny):
    with Socket(tiny) as first, Socket(tiny) as second:
        first.open().call("append", text="Hello")
        first.generate(id="x" * 250, max_tokens=1200)
        assert second.resume(first.id, 0)["code"] == "resume_gap"
        assert second.resume(first.id, first.seq + 1)["code"] == "invalid_request"
        unknown = second.resume("stream-0", 0)
        assert unknown["code"] == "unknown_stream"
        assert unknown["server_id"] == first.opened["server_id"]
        assert first.call("append", text="still here")["type"] == "appended"
        assert second.resume(first.id, first.seq - 500)["type"] == "resumed"


def test_a_detached_stream_pauses_rather_than_drop_a_reply(tiny):
    with Socket(tiny) as first, Socket(tiny) as second:
        first.open().call("append", text="Hello")
        first.send("generate", max_tokens=1500, **ENDLESS)
        first.receive()
        first.cut()
        wait_until(lambda: inspect(tiny, first.id)["paused"])
        assert 0 < inspect(tiny, first.id)["expires_in"] <= 300
        second.resume(first.id, first.seq)
        assert second.until("done")[-1]["usage"]["completion_tokens"] == 1500
        assert inspect(tiny, first.id)["expires_in"] is None


async def one_round(stream, number):
    """A few commands in flight at once. Returns all that they brought."""
    rng = random.Random(number)
    for line in range(rng.randrange(6)):
        await stream.feed(f"tick {number}.{line} नमस्ते\n", pin="latest" if line == 0 else None)
    sampling = {"max_tokens": rng.randrange(2, 30), "seed": number, "ignore_eos": True}
    ask = await stream.start_ask("What now?", **sampling)
    await stream.feed("meanwhile\n")
    generation = await stream.start_generate(**sampling)
    tokens = [token async for token in generation]
    position = await stream.rewind(keep_tokens=rng.randrange(sampling["max_tokens"]))
    return (await ask.result()).tokens, tokens, position


def test_a_thousand_cuts_give_the_transcript_of_an_unbroken_run(tiny):
    async def run(proxy):
        broken = []
        async with connect_async(proxy.url, window=64) as stream:
            proxy.cutting = True
            for number in itertools.takewhile(lambda _: proxy.cuts < 1000, itertools.count()):
                broken.append(await one_round(stream, number))
        assert stream.reconnects > 800
        async with connect_async(tiny.url, window=64) as stream:
            assert [await one_round(stream, number) for number in range(len(broken))] == broken

    with proxy_to(tiny) as proxy:
        asyncio.run(run(proxy))
