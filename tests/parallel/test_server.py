"""A server with ranks on its own host: what it listens on, and how it ends."""

import signal
import time

import httpx
import psutil
import pytest

from tests.parallel.servers import check_failure, has_ended, ranks_of, served_name, wipes
from tests.support.server import serve, wait_until

POOL = ("--kv-cache-memory-bytes", "4M", "--max-model-len", 512)


def two_ranks(model, *flags, **options):
    return serve("--tensor-parallel-size", 2, *POOL, *flags, model=model, **options)


def test_a_rank_is_killed(tiny_model):
    with two_ranks(tiny_model) as server:
        ranks = ranks_of(psutil.Process(server.pid))
        assert "Rank 1 was killed" in check_failure(server, ranks, ranks[1].kill)


@pytest.mark.slow
def test_a_stage_is_stopped(tiny_model):
    with serve("--pipeline-parallel-size", 2, *POOL, model=tiny_model) as server:
        ranks = ranks_of(psutil.Process(server.pid))
        assert "Rank 0 has been silent" in check_failure(server, ranks, ranks[0].suspend)


@pytest.mark.slow
def test_a_rank_dies_while_the_server_is_idle(tiny_model):
    with two_ranks(tiny_model) as server:
        ranks_of(psutil.Process(server.pid))[0].kill()
        assert server.process.wait(10) == 1
        assert "Rank 0 was killed" in server.log()


def test_ranks_are_closed_to_the_network_and_die_with_the_server(tiny_model, tmp_path):
    with two_ranks(tiny_model, env={"TMPDIR": str(tmp_path)}) as server:
        parent = psutil.Process(server.pid)
        ranks = ranks_of(parent)
        assert set(server.processes()[2:]) == set(ranks) and len(ranks) == 2
        assert "as 2 ranks (tensor 2, pipeline 1) on 1 host" in server.log()
        if psutil.Process().uids().effective == 0:  # nobody else may look into these processes
            sockets = [each for process in server.processes() for each in process.net_connections()]
            assert len(sockets) > 4
            assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
            assert all(map(wipes, ranks))
        ranks[0].suspend()  # so it cannot notice that its connection has ended
        server.process.kill()
        wait_until(lambda: all(map(has_ended, ranks)), 10)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_signal_to_every_process_drains(tiny_model):
    with two_ranks(tiny_model, "--shutdown-timeout", 120) as server:
        parent = psutil.Process(server.pid)
        ranks = ranks_of(parent)
        body = {"model": served_name(server), "prompt": "Hello", "max_tokens": 400}
        body |= {"ignore_eos": True, "stream": True}
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=120) as reply:
            lines = reply.iter_lines()
            next(lines)
            for process in server.processes():
                process.send_signal(signal.SIGTERM)
            assert '"finish_reason":"length"' in "".join(lines).replace(" ", "")
        assert server.process.wait(30) == 0
        assert all(map(has_ended, ranks))


# Python imports this as it starts, so it lets a test make one rank misbehave from within.
SITECUSTOMIZE = """
import sys, threading, time
if sys.orig_argv[2:5] == ["-m", "ringserve.execution.ranks", "1"]:
    from ringserve.execution.worker import Worker
    launch = Worker.launch
    def misbehave(self, edits, batch):
        tokens = len(batch.token_ids) if batch else 0
        deadline = time.monotonic() + 12
        while tokens == 77 and time.monotonic() < deadline:
            pass
        if tokens == 88:
            threading.Event().wait()
        return launch(self, edits, batch)
    Worker.launch = misbehave
"""


@pytest.mark.slow
def test_a_long_step_is_not_a_hang_but_a_deadlock_is(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    with two_ranks(tiny_model, env={"PYTHONPATH": str(tmp_path)}) as server:

        def complete(tokens):
            body = {"model": served_name(server), "prompt": [5] * tokens, "max_tokens": 1}
            began = time.monotonic()
            reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=60)
            return reply, time.monotonic() - began

        reply, seconds = complete(77)
        assert (reply.status_code, seconds > 12) == (200, True)
        reply, seconds = complete(88)
        assert "No rank has made progress" in reply.json()["error"]["message"]
        assert seconds < 10
        assert server.process.wait(30) == 1
