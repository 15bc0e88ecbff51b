"""The app in this process, where a test can list its routes and break its engine."""

import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from anyio.from_thread import start_blocking_portal
from fastapi import WebSocket
from fastapi.routing import iter_route_contexts
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from ringserve.cli import serve
from ringserve.cli.flags import engine_config
from ringserve.cli.parser import FlagParser
from ringserve.frontend.engine import Engine
from ringserve.frontend.sessions.registry import Sessions
from ringserve.privacy.logs import configure_logging
from ringserve.server.app import create_app
from ringserve.server.http import limits
from ringserve.server.http.access import Access
from ringserve.server.http.keys import numbered_keys
from ringserve.server.metrics import Metrics
from ringserve.server.openai import job
from ringserve.server.service import Service
from tests.server.api import COMPLETIONS, ENDLESS, error_of
from tests.support.server import wait_until

KEY = {"Authorization": "Bearer key"}


@pytest.fixture
def service(tiny_model):
    parser = FlagParser()
    serve.add_arguments(parser)
    args = parser.parse_flags([str(tiny_model), "--kv-cache-memory-bytes", "16M"])
    service = Service(Engine(engine_config(args)), serve.server_settings(args), Metrics("tiny"))
    yield service
    service.close()
    service.engine.close()


@pytest.fixture
def client(service):
    app = create_app(service, Sessions(service.engine), Access(numbered_keys(["key"])))
    client = TestClient(app, headers=KEY)
    # One event loop for all requests. Entering the client would also send lifespan events.
    with start_blocking_portal() as client.portal:
        yield client


def test_every_route_needs_the_key_but_the_listed_ones(client):
    @client.app.get("/added-later")
    def added_later(): ...

    @client.app.websocket("/socket-added-later")
    async def socket_added_later(socket: WebSocket):
        await socket.accept()
        await socket.send_json({"code": "served"})

    del client.headers["Authorization"]
    served, walked = set(), set()
    for route in iter_route_contexts(client.app.routes):
        path = re.sub(r"{.*?}", "x", route.path or route.original_route.path)
        walked.add(path)
        for method in route.methods or ():
            if client.request(method, path).status_code != 401:
                served.add(path)
        if not route.methods:
            try:
                with client.websocket_connect(path) as socket:
                    socket.send_json({"type": "open"})
                    assert socket.receive_json()["code"] == "unauthorized"
            except WebSocketDisconnect:
                assert path in ("/socket-added-later", "/v1/responses")
    assert served == {"/", "/static/x", "/health", "/ping", "/ready", "/metrics"}
    assert walked > {"/added-later", "/openapi.json", "/tokenize", "/v1/streams/x", COMPLETIONS}


def test_a_dead_engine_ends_its_requests_and_fails_health(client, service):
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(client.post, COMPLETIONS, json=ENDLESS)
        streamed = pool.submit(client.post, COMPLETIONS, json=ENDLESS | {"stream": True})
        wait_until(lambda: service.engine.stats().running == 2)
        service.engine.close()
        assert error_of(whole.result(), 500)
        assert '{"error":' in streamed.result().text.split("\n\n")[-3]
    for response in (client.get("/health"), client.get("/ready"), client.post(COMPLETIONS)):
        assert error_of(response, 503)["code"] == "engine_failed"
    assert client.get("/metrics").status_code == 200


def test_a_fault_is_a_500_and_is_logged_without_its_message(client, service, monkeypatch, capsys):
    def fail(text, **_):
        raise KeyError(text)

    monkeypatch.setattr(service.engine.tokenizer, "encode", fail)
    monkeypatch.setattr(logging.root, "handlers", [])
    configure_logging()
    error = error_of(client.post(COMPLETIONS, json={"prompt": "xyzzy"}), 500)
    log = capsys.readouterr().err
    assert "KeyError" in log and re.search(r"fault (\w+)", error["message"])[1] in log
    assert "xyzzy" not in log + error["message"]


def test_a_reply_that_outgrows_the_limit_is_refused_and_freed(client, service, monkeypatch):
    monkeypatch.setattr(job, "MAX_REPLY_ENTRIES", 50)
    body = ENDLESS | {"stop": "never written"}
    assert error_of(client.post(COMPLETIONS, json=body), 400)["code"] == "reply_too_large"
    wait_until(lambda: service.engine.stats().used_blocks == 0)


def test_large_requests_wait_for_each_other_and_delay_no_small_one(client, service, monkeypatch):
    release, encode = threading.Event(), service.engine.tokenizer.encode

    def slow_encode(text, **options):
        if len(text) > limits.LARGE_BODY_BYTES:
            assert release.wait(120)
        return encode(text[:9], **options)

    monkeypatch.setattr(service.engine.tokenizer, "encode", slow_encode)
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 24 << 20)
    large = {"prompt": "a" * ((1 << 20) - 100)}
    with ThreadPoolExecutor(13) as pool:
        waiting = [pool.submit(client.post, COMPLETIONS, json=large) for _ in range(13)]
        [refused] = wait_until(lambda: [each.result() for each in waiting if each.done()])
        small = client.post(COMPLETIONS, json={"prompt": "a"})
        release.set()
    assert error_of(refused, 503)["code"] == "overloaded" and small.status_code == 200
    assert sorted(each.result().status_code for each in waiting) == [200] * 12 + [503]
