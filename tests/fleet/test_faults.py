"""Two hosts joined by TLS. Either is killed, or the link is cut, at each stage of a move."""

import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import numpy as np
import pytest

from ringserve.privacy.verify import memory
from tests.fleet.replicas import PEER_KEY, SMALL, STAGES, TWO_PARTS, Trap
from tests.parallel.namespaces import ip, two_hosts
from tests.support.engines import random_ids
from tests.support.server import SERVE, launch, wait_until
from tests.support.streams import ENDLESS, Socket

pytestmark = pytest.mark.slow

REPLY = {"max_tokens": 400, "logprobs": 20, **ENDLESS}  # more than the log of replies holds


class Replica:
    """A server on one host, which the test reaches from that host."""

    def __init__(self, host, command, env, trust):
        self.host, self.server, self._stack = host, None, ExitStack()
        self.logs = []  # of the servers that have ended
        self._command, self._env, self._trust = command, env, trust

    @property
    def is_up(self):
        return self.server is not None and self.server.process.poll() is None

    def start(self, *flags):
        self.stop()
        command = self.host.command(*self._command, *flags)
        self.server = self._stack.enter_context(launch(command, self._env))
        self.server.url = "https://127.0.0.1:8000"

    def stop(self):
        self.host.kill()
        if self.server is not None:
            self.server.process.wait()
            self.logs.append(self.server.log())
        self.server = None
        self._stack.close()

    def socket(self):
        with self.host.entered():
            return Socket(self.server, ssl=self._trust)

    def call(self, method, path):
        with self.host.entered():
            return httpx.request(method, self.server.url + path, verify=self._trust, timeout=60)

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.is_up and self.call("GET", "/ready").is_success
        return False

    def holds(self):
        """Its streams, and the share of its blocks that are in use."""
        lines = self.call("GET", "/metrics").text.splitlines()
        names = "ringserve:streams_open{", "vllm:kv_cache_usage_perc{"
        return [float(line.split()[-1]) for n in names for line in lines if line.startswith(n)]


@pytest.fixture(scope="module")
def site(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        "-keyout tls.key -out tls.crt -subj /CN=replicas "
        "-addext subjectAltName=IP:127.0.0.1,IP:10.77.0.1,IP:10.77.0.2"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    (folder / "peer.key").write_text(PEER_KEY)
    trust, trap = ssl.create_default_context(cafile=folder / "tls.crt"), Trap(folder, silence=3)
    trust.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    with two_hosts() as hosts:
        command = [
            *(*SERVE, tiny_model, *SMALL, "--host", "0.0.0.0", "--shutdown-timeout", 60),
            *("--ssl-certfile", folder / "tls.crt", "--ssl-keyfile", folder / "tls.key"),
            *("--ssl-ca-certs", folder / "tls.crt", "--ssl-cert-reqs", 2),
            *("--peers", *(f"https://{host.address}:8000" for host in hosts)),
            *("--peer-key-file", folder / "peer.key"),
        ]
        replicas = [Replica(host, command, trap.env, trust) for host in hosts]
        yield replicas, trap
        for replica in replicas:
            replica.stop()


@pytest.fixture
def replicas(site):
    for replica in site[0]:
        if not replica.is_up:
            replica.start()
    yield site[0]
    for replica in site[0]:
        if not replica.is_ready():
            replica.stop()
        logs, replica.logs = [*replica.logs, replica.server.log() if replica.server else ""], []
        print(*logs)  # shown if it fails
        assert not any("Traceback" in log for log in logs)


def generating(replica):
    """With acks that never come, the reply pauses half way and so outlasts any fault."""
    socket = replica.socket().open(**TWO_PARTS, acks=True)
    socket.call("append", token_ids=random_ids(2400))
    socket.send("generate", **REPLY)
    return socket, [socket.receive()["token_id"] for _ in range(10)]


def rest_of_reply(socket):
    tokens = []
    while (frame := socket.receive())["type"] != "done":
        tokens += [frame["token_id"]] if frame["type"] != "draining" else []
        if socket.seq % 50 == 0:
            socket.send("ack", seq=socket.seq)
    assert socket.call("close")["type"] == "closed"
    return tokens


@pytest.fixture(scope="module")
def expected(site):
    site[0][0].start()
    socket, tokens = generating(site[0][0])
    with socket:
        return tokens + rest_of_reply(socket)


def resume(replica, old):
    """The first answer that is not an invitation to retry."""

    def answer():
        socket = replica.socket()
        frame = socket.resume(old.id, old.seq)
        return None if "retry_after" in frame else (socket, frame)

    return wait_until(answer, 60)


@contextmanager
def fault(kind, sender, receiver):
    if kind == "cut":
        sender.host.unplug()
    else:
        (sender if kind == "sender killed" else receiver).stop()
    try:
        yield
    finally:
        ip("-n", sender.host.name, "link", "set", "wire", "up")


@pytest.mark.parametrize("kind", ["cut", "receiver killed", "sender killed"])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("cause", ["resume", "drain"])
def test_a_fault_leaves_one_owner_or_a_clear_error(site, expected, replicas, cause, stage, kind):
    sender, receiver = replicas
    (old, tokens), new = generating(sender), receiver.socket()

    def begin():
        if cause == "drain":
            sender.server.process.terminate()
        else:
            new.send("resume", stream_id=old.id, after=old.seq)

    with ExitStack() as stack:
        with site[1].holding(stage, begin):
            stack.enter_context(fault(kind, sender, receiver))
        if kind == "cut":
            # Until the link is back, only the side that has the stream for certain may serve it.
            if stage != "after the commit":
                wait_until(lambda: receiver.holds() == [0, 0], 30)
            assert receiver.call("DELETE", "/v1/streams?user=nobody").status_code == 503

    # The stream dies with the replica that had it, or that the sender must assume to have had it.
    is_lost = {
        "cut": False,
        "sender killed": stage != "after the commit",
        "receiver killed": stage in ("before the commit", "after the commit"),
    }[kind]
    if kind == "receiver killed":
        receiver.start()
    socket, answer = resume(receiver, old)
    if is_lost:
        assert answer["code"] == "unknown_stream"
    else:
        assert answer["type"] == "resumed", answer
        wait_until(lambda: _is_empty(sender), 30)
        assert receiver.holds()[0] == 1
        assert tokens + rest_of_reply(socket) == expected
    wait_until(lambda: _is_empty(sender) and _is_empty(receiver), 30)
    if cause == "drain" and kind != "sender killed":
        assert sender.server.process.wait(30) == 0


def _is_empty(replica):
    try:
        return not replica.is_up or replica.holds() == [0, 0]
    except httpx.TransportError:  # it is exiting
        return False


def test_two_resumes_at_once_end_with_one_winner(replicas):
    with replicas[0].socket().open() as old:
        old.cut()
    for _ in range(10):
        sockets = [replica.socket() for replica in replicas]
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda socket: socket.resume(old.id, old.seq), sockets))
        wait_until(lambda: sorted(each.holds()[0] for each in replicas) == [0, 1])
        winner, loser = sockets if replicas[0].holds()[0] else sockets[::-1]
        assert loser.receive()["code"] == "displaced"
        old.seq += 1
        assert winner.call("append", token_ids=[5])["position"] == old.seq
    assert winner.call("close")["type"] == "closed"


@contextmanager
def stopped(replica):
    processes = replica.server.processes()
    for process in processes:
        process.suspend()
    try:
        wait_until(lambda: all(process.status() == "stopped" for process in processes))
        yield [process.pid for process in processes]
    finally:
        for process in processes:
            process.resume()


def holding_text(replica, text, ids):
    """A stream in mid-reply, with the text in every place that can hold any."""
    socket = replica.socket().open(format="chat", system=text, window=1024, recall=2000, acks=True)
    socket.call("append", text=text, pin=text, id=text)
    socket.call("append", token_ids=ids)
    form = {"regex": f"{text}[a-z]{{9000}}"}
    socket.send("generate", structured_outputs=form, stop=text[::-1], logprobs=5, seed=1)
    socket.send("ask", text=text, max_tokens=1)
    socket.send("append", text=text, role="tool")
    assert [socket.receive()["type"] for _ in range(30)] == ["token"] * 30
    return socket


@pytest.mark.parametrize("cause", ["resume", "drain"])
def test_after_a_move_a_scan_of_the_old_owner_finds_no_copy(replicas, cause):
    memory.check_right_to_read()
    sender, receiver = replicas
    receiver.start("--max-streams", 1)
    rng = np.random.default_rng()
    secret, ids = rng.bytes(12).hex(), rng.integers(3, 384, 600, np.int32)
    patterns = {secret.encode(): "text", ids[-12:].tobytes(): "ids", ids[:12].tobytes(): "ids"}

    def look(replica):
        with stopped(replica) as pids:
            return +memory.scan(pids, patterns, memory.Scan()).copies, memory.sample(pids)

    # Both replicas also gain what is no copy, such as RoPE's angles and modules' bytecode. The same
    # commands and a move with other text bring that in first.
    unrelated = holding_text(sender, rng.bytes(12).hex(), random_ids(600))
    assert resume(receiver, unrelated)[1]["type"] == "resumed"
    assert receiver.call("DELETE", "/v1/streams").is_success
    before = np.union1d(look(sender)[1], look(receiver)[1])

    old = holding_text(sender, secret, ids.tolist())
    copies, numbers = look(sender)
    assert copies.keys() == {"text", "ids"}

    if cause == "drain":
        kept = sender.socket().open()  # the receiver has no room for it, so the sender stays up
        sender.server.process.terminate()
        assert kept.receive()["type"] == "draining"
    assert resume(receiver, old)[1]["type"] == "resumed"
    old.cut()
    copies, moved = look(receiver)
    cache = np.setdiff1d(np.intersect1d(numbers, moved), before)
    assert copies.keys() == {"text", "ids"} and len(cache) > 100

    def is_clean():
        copies, numbers = look(sender)
        print(copies, len(np.intersect1d(numbers, cache)))
        return not copies and not len(np.intersect1d(numbers, cache))

    wait_until(is_clean, 10)
    receiver.stop()
    sender.stop()
