"""Starting and stopping."""

import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from websockets.sync.client import connect

from ringserve.cli.main import main
from ringserve.errors import StartupError
from ringserve.privacy.allocator import wiping_environment
from ringserve.server.http.listener import Listener
from tests.server.api import COMPLETIONS, ENDLESS, Api, error_of
from tests.support.server import SERVE, environment, patched, serve, wait_until
from tests.support.streams import Socket


def failure(capsys, *flags):
    """The one line with which a start fails. The model is missing, and that is not the cause."""
    assert main(["serve", "/no/such/model", "--port", "0", *map(str, flags)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "/no/such/model" not in line
    return line


def test_a_taken_port_fails_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is in use" in failure(capsys, "--port", port)


def test_a_server_that_is_still_loading_holds_its_port():
    loading = Listener("127.0.0.1", 0, None)
    with pytest.raises(StartupError, match="in use"):
        Listener("127.0.0.1", int(loading.url.rpartition(":")[2]), None)
    loading.listen().close()


def test_a_restart_takes_the_port_back_at_once():
    with Listener("127.0.0.1", 0, None).listen() as first:
        address = first.getsockname()
        with socket.create_connection(address):
            first.accept()[0].close()  # the side that closes first is left in TIME_WAIT
    with Listener(*address, None).listen() as second:
        assert second.getsockname() == address


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ssl-certfile none.crt --ssl-keyfile node.key", "none.crt cannot be read"),
        ("--ssl-certfile node.crt --ssl-keyfile none.key", "none.key cannot be read"),
        ("--ssl-certfile node.key --ssl-keyfile node.crt", "no PEM certificate"),
        ("--ssl-certfile node.crt --ssl-keyfile client.key", "belongs to the certificate"),
        ("--ssl-certfile node.crt", "no PEM key"),
        ("--ssl-keyfile node.key", "need --ssl-certfile"),
        ("--ssl-certfile node.crt --ssl-keyfile node.key --ssl-cert-reqs 2", "--ssl-ca-certs"),
        ("--ssl-certfile node.crt --ssl-keyfile node.key --ssl-ciphers NO", "--ssl-ciphers"),
        ("--api-key=", "blank"),
        ("--allowed-origins app.example", "not an origin"),
        ("--allowed-origins * --allow-credentials", "name the sites"),
        ('--override-generation-config {"top_p":2}', "top_p"),
    ],
)
def test_bad_settings_fail_before_the_model_loads(capsys, monkeypatch, certificates, flags, cause):
    monkeypatch.chdir(certificates)
    assert cause in failure(capsys, *flags.split())


def test_a_missing_model_fails_in_one_line(tmp_path):
    command = [*SERVE, tmp_path / "none", "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment())
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "none" in line


def test_the_server_runs_with_the_wiping_allocator(tiny_server):
    if "freed memory is not overwritten" in tiny_server.log():
        pytest.skip("needs glibc")
    variables = Path(f"/proc/{tiny_server.pid}/environ").read_bytes()
    assert b"PYTHONMALLOC=malloc\0" in variables and b"glibc.malloc.perturb=165" in variables


def test_the_operators_other_tunables_are_kept():
    theirs = {"GLIBC_TUNABLES": "glibc.malloc.perturb=0:glibc.malloc.hugetlb=1"}
    ours = wiping_environment(theirs)
    assert "glibc.malloc.hugetlb=1" in ours["GLIBC_TUNABLES"]
    assert "perturb=0" not in ours["GLIBC_TUNABLES"]
    assert wiping_environment(ours) == ours


def test_sigterm_drains(tiny_model):
    with (
        serve("--shutdown-timeout", 500, model=tiny_model) as server,
        Api(server.url) as api,
        connect(f"{server.ws_url}/v1/streams") as stream,
    ):
        stream.send(json.dumps({"type": "open", "window": 16}))
        assert json.loads(stream.recv(60))["type"] == "opened"
        with api.stream(
            "POST", COMPLETIONS, json=ENDLESS | {"max_tokens": 600, "stream": True}
        ) as r:
            server.process.terminate()
            assert json.loads(stream.recv(60))["type"] == "draining"
            assert error_of(api.get("/ready"), 503)["code"] == "draining"
            assert api.get("/health").status_code == 200
            assert api.post(COMPLETIONS, json={"prompt": "a"}).headers["retry-after"]
            stream.close()
            assert b'"finish_reason":"length"' in r.read()
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()


@pytest.mark.parametrize(("timeout", "signals"), [(0.3, 1), (500, 2)])
def test_work_that_outlasts_the_drain_is_told_so(tiny_model, timeout, signals):
    with (
        serve("--shutdown-timeout", timeout, model=tiny_model) as server,
        Api(server.url) as api,
        ThreadPoolExecutor() as pool,
    ):
        whole = pool.submit(api.post, COMPLETIONS, json=ENDLESS)
        streamed = pool.submit(api.chunks, COMPLETIONS, **ENDLESS)
        wait_until(lambda: server.metrics()["vllm:num_requests_running"] == 2)
        for _ in range(signals):
            server.process.send_signal(signal.SIGINT)
            wait_until(lambda: "Shutting down" in server.log())
        assert error_of(whole.result(), 503)["code"] == "draining"
        assert streamed.result()[-1]["error"]["code"] == "draining"
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()


BROKEN_SCHEDULER = """
import time
from ringserve.scheduling.scheduler import Scheduler
schedule = Scheduler.schedule
def broken(self, *arguments):
    if self.running:
        {fault}
    return schedule(self, *arguments)
Scheduler.schedule = broken
"""


def test_a_dead_engine_tells_its_clients_and_ends_the_server(tiny_model, tmp_path):
    env = patched(tmp_path, BROKEN_SCHEDULER.format(fault="raise MemoryError"))
    with serve(model=tiny_model, env=env) as server, Api(server.url) as api, Socket(server) as idle:
        idle.open()
        assert api.refused(COMPLETIONS, 500, **ENDLESS)
        assert error_of(api.get("/health"), 503)["code"] == "engine_failed"
        assert idle.receive()["code"] == "engine_error"
        assert server.process.wait(60) == 1
        assert "The engine has failed" in server.log()


def test_a_stuck_engine_fails_health_and_cannot_hold_up_a_shutdown(tiny_model, tmp_path):
    hurried = "from ringserve.server import lifecycle\nlifecycle._LAST_SECONDS = 1"
    env = patched(tmp_path, BROKEN_SCHEDULER.format(fault="time.sleep(1000)") + hurried)
    with (
        serve("--step-timeout", 1, model=tiny_model, env=env) as server,
        Api(server.url) as api,
        ThreadPoolExecutor() as pool,
    ):
        waiting = pool.submit(api.post, COMPLETIONS, json=ENDLESS)
        wait_until(lambda: api.get("/health").status_code == 503)
        server.process.terminate()
        assert error_of(waiting.result(), 503)["code"] == "draining"
        assert server.process.wait(60) == 1
        assert "The engine does not answer" in server.log()
