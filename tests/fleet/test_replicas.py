"""Two replicas that know each other, and what is left when one of them goes."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from msgspec import msgpack
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from ringserve.errors import StartupError
from ringserve.server.fleet.credentials import Credentials
from ringserve.server.fleet.messages import AskStatus, Hello, Proof
from ringserve.server.http.access import Access
from ringserve.server.http.keys import numbered_keys
from ringserve.server.http.listener import Listener
from tests.fleet.replicas import PEER_KEY, STAGES, TWO_PARTS, Fleet, Trap, streams_open
from tests.support.engines import random_ids
from tests.support.server import SERVE, wait_until
from tests.support.streams import ENDLESS, Socket, assert_empty, rest

KEY, OTHER_KEY = "alice-secret", "bob-secret"


@pytest.fixture(scope="module")
def trap(tmp_path_factory):
    return Trap(tmp_path_factory.mktemp("trap"))


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory, trap):
    folder, keys = tmp_path_factory.mktemp("fleet"), ("--api-key", KEY, OTHER_KEY)
    with Fleet(folder, tiny_model, 2, *keys, env=trap.env) as fleet:
        fleet.servers = [fleet.start(number) for number in range(2)]
        yield fleet


@pytest.fixture
def pair(fleet):
    yield fleet.servers
    assert rest(fleet.servers[0], "DELETE", key=KEY).status_code == 200
    for server in fleet.servers:
        assert_empty(server)
        assert "Traceback" not in server.log()


def filled(server, count=100, key=KEY, **opening):
    socket = Socket(server, key).open(**opening)
    assert socket.call("append", token_ids=random_ids(count))["type"] == "appended"
    return socket


def test_a_resume_anywhere_goes_on_in_mid_reply_and_both_logs_say_so(fleet, pair):
    with filled(pair[0]) as calm:
        expected, _ = calm.generate(max_tokens=1500)
    with filled(pair[0], user="carol") as first, Socket(pair[1], KEY) as second:
        first.send("generate", max_tokens=1500, **ENDLESS)
        first.send("append", text="queued", id="later")
        tokens = [first.receive() for _ in range(5)]
        resumed = second.resume(first.id, first.seq)
        assert resumed["server_id"] != first.opened["server_id"]
        assert resumed["commands_accepted"] == 3
        *more, done, appended = second.until("appended")
        assert [token["token_id"] for token in tokens + more] == expected
        assert (done["usage"]["completion_tokens"], appended["id"]) == (1500, "later")
        assert first.until("error")[-1]["code"] == "displaced"
        assert_empty(pair[0])

    out, into = (fleet.audit(number, "stream_move")[-1] for number in range(2))
    assert (out["direction"], into["direction"], out["outcome"]) == ("out", "in", "finished")
    assert out["move_id"] == into["move_id"] and out["stream_id"] == into["stream_id"] == first.id
    assert out["peer_id"] == into["server_id"] == resumed["server_id"]
    (end,) = wait_until(
        lambda: [each for each in fleet.audit(0, "stream_end") if each["stream_id"] == first.id]
    )
    assert (end["outcome"], end["erasure"]) == ("moved", "wiped")
    log = fleet.folder / "audit-0.jsonl"
    assert subprocess.run([*SERVE[:-1], "audit", log], capture_output=True).returncode == 0
    assert "carol" not in log.read_text()
    for server, direction in zip(pair, ("out", "in"), strict=True):
        assert (
            f'moved_total{{direction="{direction}",engine="0"'
            in httpx.get(f"{server.url}/metrics").text
        )
        assert server.metrics()["ringserve:streams_moved_total"] >= 1


def test_a_resume_that_must_fail_moves_nothing(pair):
    with filled(pair[0]) as owner:
        with Socket(pair[1], OTHER_KEY) as other:
            assert other.resume(owner.id, owner.seq)["code"] == "unknown_stream"
        with Socket(pair[1], KEY) as early:
            assert early.resume(owner.id, owner.seq + 9)["param"] == "after"
        assert owner.call("close")["type"] == "closed"
    with Socket(pair[1], KEY) as late:
        assert late.resume(owner.id, owner.seq)["code"] == "closed"


def test_listing_and_erasing_cover_every_replica(pair):
    with (
        filled(pair[0], user="carol") as here,
        filled(pair[1], user="carol") as there,
        filled(pair[1], user="dave") as kept,
    ):
        listed = rest(pair[0], "GET", key=KEY, user="carol").json()["data"]
        places = {each.id: each.opened["server_id"] for each in (here, there)}
        assert {each["stream_id"]: each["server_id"] for each in listed} == places
        assert rest(pair[0], "GET", key=OTHER_KEY).json()["data"] == []
        assert rest(pair[0], "DELETE", kept.id, OTHER_KEY).status_code == 404
        erased = rest(pair[0], "DELETE", key=KEY, user="carol").json()["erased"]
        assert sorted(erased) == sorted(places)
        assert here.receive()["code"] == there.receive()["code"] == "erased"
        assert rest(pair[0], "GET", there.id, KEY).json()["error"]["code"] == "erased"
        assert rest(pair[0], "GET", kept.id, KEY).json()["position"] == 100
        assert rest(pair[0], "DELETE", kept.id, KEY).json() == {"erased": [kept.id]}


@pytest.mark.parametrize(("number", "stage"), list(enumerate(STAGES)))
def test_an_erasure_reaches_a_stream_in_transit(pair, trap, number, stage):
    with filled(pair[0], 2400, user="carol", **TWO_PARTS) as old, Socket(pair[1], KEY) as new:
        with trap.holding(stage, lambda: new.send("resume", stream_id=old.id, after=old.seq)):
            listed = rest(pair[number % 2], "GET", key=KEY).json()["data"]
            assert [each["stream_id"] for each in listed] == [old.id]
            erased = rest(pair[number % 2], "DELETE", key=KEY, user="carol").json()
            assert erased == {"erased": [old.id]}
            assert [streams_open(server) for server in pair] == [0, 0]
        assert new.receive()["type"] == "error"
        assert new.resume(old.id, old.seq)["code"] == "erased"


def test_resumes_at_once_end_with_one_winner(pair):
    with filled(pair[0]) as first:
        first.cut()
    for _ in range(5):
        sockets = [Socket(server, KEY) for server in pair * 2]
        with ThreadPoolExecutor(4) as threads:
            answers = list(threads.map(lambda each: each.resume(first.id, first.seq), sockets))
        assert {answer["type"] for answer in answers} == {"resumed"}
        assert sorted(map(_is_alive, sockets)) == [False, False, False, True]
        wait_until(lambda: sum(map(streams_open, pair)) == 1)
        first.seq += 1


def _is_alive(socket):
    try:
        socket.send("append", token_ids=[])
    except ConnectionClosed:
        return False
    return socket.receive().get("code") != "displaced"


def test_the_peers_route_needs_peers_and_their_key(tiny, pair):
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"{tiny.ws_url}/fleet", proxy=None)
    headers = {"Authorization": f"Bearer {KEY}"}
    for first in (Proof([]), AskStatus()):
        with connect(f"{pair[0].ws_url}/fleet", proxy=None, additional_headers=headers) as socket:
            socket.recv(30)
            socket.send(msgpack.encode(Hello("0" * 32, "0" * 32)))
            socket.send(msgpack.encode(first))
            with pytest.raises(ConnectionClosed):
                while True:
                    assert msgpack.decode(socket.recv(30), type=Proof).digests == []


def test_a_drain_hands_over_and_a_replica_that_differs_is_refused(tiny_model, tmp_path):
    with Fleet(tmp_path, tiny_model, 3) as fleet:
        old, small = fleet.start(0, "--shutdown-delay", 2), fleet.start(1, "--max-streams", 2)
        other_model = shutil.copytree(tiny_model, tmp_path / "other")
        weights = (other_model / "model.safetensors").read_bytes()
        (other_model / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
        (tmp_path / "other.key").write_text("8" * 64)
        other = fleet.start(2, "--peer-key-file", tmp_path / "other.key", model=other_model)
        sockets = [fleet.enter_context(filled(old, key=None)) for _ in range(3)]

        with Socket(other) as socket:
            assert "--peer-key-file" in socket.resume(sockets[0].id, 1)["message"]
            (tmp_path / "other.key").write_text(f"{'8' * 64}\r\n{PEER_KEY}\r\n")
            refusal = socket.resume(sockets[0].id, 1)
            assert refusal["code"] == "handover_refused" and "their model" in refusal["message"]
            assert "retry_after" in refusal

        old.process.terminate()
        wait_until(lambda: httpx.get(f"{old.url}/ready").status_code == 503)
        assert httpx.post(f"{old.url}/v1/completions", json={"prompt": "a"}).status_code == 200
        wait_until(lambda: "No peer takes the 1 streams" in old.log())
        moved = {record["stream_id"] for record in fleet.audit(1, "stream_move")}
        assert [each.close_code() for each in sockets if each.id in moved] == [1012, 1012]
        (stuck,) = (each for each in sockets if each.id not in moved)
        assert stuck.receive()["type"] == "draining"

        assert rest(small, "DELETE", moved.pop()).status_code == 200  # which makes room
        assert stuck.close_code() == 1012 and old.process.wait(30) == 0
        with Socket(small) as socket:
            assert socket.resume(stuck.id, stuck.seq)["type"] == "resumed"
            assert socket.call("append", token_ids=[5])["position"] == 101
            assert socket.call("close")["type"] == "closed"
        with Socket(small) as socket:  # the replica that is gone holds nothing
            assert socket.resume("stream-none", 0)["code"] == "unknown_stream"
        answer = rest(small, "DELETE")
        assert (answer.status_code, answer.json()["error"]["code"]) == (503, "peer_unreachable")
        assert_empty(small)
        assert "Traceback" not in old.log() + small.log() + other.log()


@pytest.mark.parametrize(
    ("url", "key", "host", "cause"),
    [
        ("http://replicas.example:8000", PEER_KEY, "127.0.0.1", "needs TLS"),
        ("http://127.0.0.1:8000", PEER_KEY, "0.0.0.0", "needs TLS"),
        ("127.0.0.1:8000", PEER_KEY, "127.0.0.1", "must look like"),
        ("http://127.0.0.1:99999", PEER_KEY, "127.0.0.1", "must look like"),
        ("http://127.0.0.1:8000", None, "127.0.0.1", "needs --peer-key-file"),
        ("http://127.0.0.1:8000", "short", "127.0.0.1", "at least 32"),
        ("http://127.0.0.1:8000", "k" * 40, "127.0.0.1", "holds an API key"),
    ],
)
def test_unsafe_flags_are_refused_at_start(tmp_path, url, key, host, cause):
    (tmp_path / "key").write_text(key or "")
    access, files = (
        Access(numbered_keys(["k" * 40])),
        dict.fromkeys(["certfile", "keyfile", "ca_certs"]),
    )
    with pytest.raises(StartupError, match=cause):
        Credentials([url], key and tmp_path / "key", Listener(host, 0, None), access, **files)
