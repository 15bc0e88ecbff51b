"""nginx and HAProxy as deploy/ configures them, before real replicas, with TLS on both hops."""

import json
import ssl
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from ringserve.server.http.limits import MAX_BODY_BYTES
from tests.server.api import COMPLETIONS, ENDLESS, Api
from tests.support.balancers import REPLICA_NAME, free_port, haproxy, nginx
from tests.support.server import serve, wait_until
from tests.support.streams import Socket

pytestmark = pytest.mark.slow
SHORT = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory):
    """A replica that serves, one that drains, and the address of one that is gone."""
    pair = tmp_path_factory.mktemp("tls") / "replica"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        f"-keyout {pair}.key -out {pair}.crt -subj /CN=replica "
        f"-addext subjectAltName=IP:127.0.0.1,DNS:{REPLICA_NAME}"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    trust = ssl.create_default_context(cafile=f"{pair}.crt")
    flags = "--threads", 1, "--ssl-certfile", f"{pair}.crt", "--ssl-keyfile", f"{pair}.key"
    flags += "--kv-cache-memory-bytes", "16M", "--shutdown-timeout", 600
    with ExitStack() as stack:
        serving, draining = (stack.enter_context(serve(*flags, model=tiny_model)) for _ in "ab")
        stack.enter_context(Socket(draining, ssl=trust)).open()  # the drain waits for it
        draining.process.terminate()
        with Api(draining.url, verify=trust) as api:
            wait_until(lambda: api.get("/ready").status_code == 503)
        urls = [draining.url, f"https://127.0.0.1:{free_port()}", serving.url]
        yield SimpleNamespace(pair=pair, trust=trust, urls=urls, serving=serving)
        assert draining.process.poll() is None


@pytest.fixture(scope="module", params=[nginx, haproxy])
def start(request):
    return request.param


@pytest.fixture(scope="module")
def balancer(start, fleet):
    with start(fleet.urls, fleet.pair) as running:
        yield running


@pytest.fixture
def api(balancer, fleet):
    with Api(balancer.url, verify=fleet.trust) as client:
        yield client


def test_no_request_fails_while_one_replica_drains_and_one_is_gone(api):
    for _ in range(12):
        api.ok(COMPLETIONS, **SHORT)


def test_a_stream_opens_and_generates_for_a_page_of_the_same_origin(start, fleet):
    with (
        start(fleet.urls[1:], fleet.pair) as balancer,
        Socket(balancer, ssl=fleet.trust, origin=balancer.url) as socket,
    ):
        socket.open().call("append", token_ids=[5, 6])
        assert len(socket.generate(max_tokens=3)[0]) == 3
        assert socket.call("close")["type"] == "closed"


def test_tokens_pass_at_once_and_a_client_that_leaves_stops_its_request(api, fleet):
    with api.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}) as reply:
        assert next(reply.iter_lines()).startswith("data: ")
    with Api(fleet.serving.url, verify=fleet.trust) as replica:

        def is_idle():
            lines = replica.get("/metrics").text.splitlines()
            return any(
                x.startswith("vllm:num_requests_running") and x[-4:] == " 0.0" for x in lines
            )

        wait_until(is_idle, timeout=20)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_the_largest_body_passes_and_nothing_of_it_reaches_a_file(api, balancer, is_chunked):
    def times():
        """A temporary file is unlinked at once, but that changes its folder's time."""
        return [path.stat().st_mtime_ns for path in balancer.folder.iterdir() if path.is_dir()]

    before, body = times(), json.dumps(SHORT | {"user": "xyzzy"}).encode().ljust(MAX_BODY_BYTES)
    content = (body[at : at + 4096] for at in range(0, len(body), 4096)) if is_chunked else body
    headers = {"Content-Type": "application/json"}
    assert api.post(f"{COMPLETIONS}?xyzzy", content=content, headers=headers).status_code == 200
    assert times() == before
    assert "xyzzy" not in wait_until(balancer.log)


@pytest.mark.parametrize("path", ["/fleet", "/fleet/", "/%66leet", "/root/fleet?a"])
def test_the_peers_route_is_not_passed_on(api, path):
    reply = api.get(path)
    assert reply.status_code == 404 and "x-request-id" not in reply.headers


def test_a_replica_with_a_strange_certificate_is_not_called(start, fleet, certificates):
    trust = ssl.create_default_context(cafile=certificates / "stranger.crt")
    with (
        start([fleet.serving.url], certificates / "stranger") as balancer,
        Api(balancer.url, verify=trust) as api,
    ):
        assert api.get("/health").status_code in (502, 503)


def test_nginx_balances_without_tls_too(tiny_model):
    with (
        serve("--threads", 1, model=tiny_model) as server,
        nginx([server.url]) as balancer,
        Socket(balancer) as socket,
    ):
        assert socket.open().call("close")["type"] == "closed"
