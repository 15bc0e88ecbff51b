"""Slow readers and fast writers hold up only themselves."""

import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from ringserve.protocol.limits import MAX_QUEUED_COMMANDS, MAX_REPLAY_BYTES
from tests.support.server import wait_until
from tests.support.streams import ENDLESS, Socket, inspect

LONG_ID = "x" * 250  # makes replies large, so that buffers fill sooner
FLOOD = MAX_QUEUED_COMMANDS + 500


def others_run(server):
    with Socket(server) as other:
        other.open().call("append", text="Hello")
        return len(other.generate(max_tokens=100)[0]) == 100


def assert_stands_still(server, stream_id):
    def still():
        before = inspect(server, stream_id)
        return before["paused"] and others_run(server) and inspect(server, stream_id) == before

    wait_until(still)


def flood(stream, count):
    for number in range(count):
        stream.send("append", id=number, token_ids=[5])


def test_a_slow_reader_pauses_only_its_own_stream(tiny):
    narrow = socket.socket()
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    narrow.connect(("127.0.0.1", urlsplit(tiny.url).port))
    with Socket(tiny, sock=narrow) as slow:
        slow.open().call("append", text="Hello")
        slow.send("generate", id=LONG_ID, logprobs=20, **ENDLESS)
        assert_stands_still(tiny, slow.id)
        slow.send("cancel", target=LONG_ID)
        assert slow.until("done")[-1]["finish_reason"] == "cancelled"


def test_with_acks_a_stream_pauses_and_keeps_every_reply(tiny):
    with Socket(tiny, max_queue=None) as first, Socket(tiny) as second:
        first.open(acks=True).call("append", text="Hello")
        first.send("generate", id=LONG_ID, max_tokens=1500, **ENDLESS)
        assert_stands_still(tiny, first.id)
        assert inspect(tiny, first.id)["position"] < MAX_REPLAY_BYTES / len(LONG_ID)
        second.resume(first.id, 0)
        while (reply := second.receive())["type"] != "done":
            second.send("ack", seq=reply["seq"])
        assert reply["usage"]["completion_tokens"] == 1500


def test_a_fast_writer_is_slowed_and_loses_nothing(tiny):
    with Socket(tiny) as stream, ThreadPoolExecutor() as threads:
        stream.open().send("append", token_ids=[5] * 50_000)
        writing = threads.submit(flood, stream, FLOOD)
        assert inspect(tiny, stream.id)["queued_commands"] <= MAX_QUEUED_COMMANDS
        positions = [stream.receive()["position"] for _ in range(FLOOD + 1)]
        writing.result()
    assert positions == list(range(50_000, 50_001 + FLOOD))


def test_a_cancel_is_heard_behind_more_than_the_queue_holds(tiny):
    with Socket(tiny, max_queue=None) as stream:
        stream.open().call("append", text="Hello")
        stream.send("generate", id="g", **ENDLESS)
        flood(stream, FLOOD)
        stream.send("cancel", target="g")
        answers = {}
        while len(answers) <= FLOOD:
            if (reply := stream.receive())["type"] != "token":
                assert answers.setdefault(reply["id"], reply) is reply
    assert answers.pop("g")["finish_reason"] == "cancelled"
    assert all(answers[n]["type"] == "appended" for n in range(MAX_QUEUED_COMMANDS - 1))
    refused = [answers[n] for n in range(MAX_QUEUED_COMMANDS - 1, FLOOD)]
    assert all(reply["code"] == "queue_full" and reply["retry_after"] for reply in refused)


def test_a_writer_that_never_acks_is_let_go_and_can_resume(tiny):
    with Socket(tiny, max_queue=None) as first, Socket(tiny, max_queue=None) as second:
        first.open(acks=True)
        flood(first, 3 * MAX_QUEUED_COMMANDS)
        answered = set()
        while (reply := first.receive()).get("code") != "ack_overdue":
            answered.add(reply["id"])
        accepted = second.resume(first.id, first.seq)["commands_accepted"]
        while len(answered) < accepted:
            reply = second.receive()
            answered.add(reply["id"])
            if reply["seq"] % 100 == 0:
                second.send("ack", seq=reply["seq"])
    assert answered == set(range(accepted))
