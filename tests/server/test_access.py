"""Keys, origins, hosts and mutual TLS."""

import asyncio
import json
import ssl

import httpx
import pytest
from websockets.asyncio.client import connect as connect_async
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import connect

from ringserve.server.http.access import Access
from ringserve.server.http.keys import numbered_keys
from tests.server.api import CHAT, COMPLETIONS, Api, error_of
from tests.support.server import serve

FRIEND, STRANGER = "https://app.example", "https://other.example"
OPEN = {"type": "open", "window": 16}


def first_reply(url, frame=OPEN, **options):
    async def exchange():  # the threaded client can hang on TLS 1.3
        async with connect_async(f"{url}/v1/streams", **options) as socket:
            await socket.send(json.dumps(frame))
            return json.loads(await socket.recv())

    return asyncio.run(asyncio.wait_for(exchange(), 60))


@pytest.fixture(scope="module")
def keyed(tiny_model):
    flags = [
        *("--api-key", "key-one", "key-two", "--allowed-origins", f'["{FRIEND}"]'),
        *("--root-path", "/llm", "--enable-prefix-caching", "--uvicorn-log-level", "trace"),
        *("--roll-context", "--max-model-len", 512, "--kv-cache-memory-bytes", "16M"),
    ]
    with serve(*flags, model=tiny_model, env={"VLLM_API_KEY": "overridden"}) as server:
        yield server


@pytest.mark.parametrize(
    ("header", "status"),
    [
        ("Bearer key-one", 200),
        ("bearer key-two", 200),
        ("Bearer overridden", 401),
        ("Bearer key-on", 401),
        ("Bearer", 401),
        ("Basic key-one", 401),
        ("key-one", 401),
        ("Bearer këy".encode(), 401),
    ],
)
def test_only_a_right_key_passes(keyed, header, status):
    response = httpx.get(f"{keyed.url}/v1/models", headers={"Authorization": header})
    assert response.status_code == status


def test_the_socket_takes_its_key_in_the_header_or_the_first_frame(keyed):
    header = {"Authorization": "Bearer key-one"}
    assert first_reply(keyed.ws_url, additional_headers=header)["type"] == "opened"
    assert first_reply(keyed.ws_url, OPEN | {"api_key": "key-two"})["type"] == "opened"
    assert first_reply(keyed.ws_url, OPEN | {"api_key": "wrong"})["code"] == "unauthorized"
    assert first_reply(keyed.ws_url)["code"] == "unauthorized"


def test_routes_answer_with_and_without_the_root_path(keyed):
    for prefix in ("", "/llm"):
        assert httpx.get(f"{keyed.url}{prefix}/health").status_code == 200
        assert httpx.get(f"{keyed.url}{prefix}/v1/models").status_code == 401
        with Api(keyed.url + prefix, "key-one") as api:
            assert api.get("/openapi.json").json()["servers"] == [{"url": "/llm"}]
        assert first_reply(keyed.ws_url + prefix, OPEN | {"api_key": "key-one"})["type"] == "opened"


def test_cached_prefixes_belong_to_a_key_and_a_salt(keyed):
    def cached(key, **fields):
        with Api(keyed.url, key) as api:
            reply = api.ok(COMPLETIONS, prompt=list(range(10, 110)), max_tokens=1, **fields)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("key-one"), cached("key-one")] == [0, 96]
    assert [cached("key-two"), cached("key-one", cache_salt="salt")] == [0, 0]
    with Api(keyed.url, "key-one") as api:
        assert [cached("key-one", user="ann"), cached("key-one", user="ann")][1] == 96
        api.delete("/v1/streams").raise_for_status()
    assert [cached("key-one"), cached("key-two")] == [0, 96]


def test_roll_context_serves_an_unmodified_client(keyed):
    with Api(keyed.url, "key-one") as api:
        messages = [{"role": "user", "content": "one two " * 900}]
        usage = api.ok(CHAT, messages=messages, max_tokens=2)["usage"]
    assert usage["evicted_tokens"] > usage["prompt_tokens"] - 512 > 0


def test_the_most_talkative_log_holds_nothing_of_a_request(keyed):
    with Api(keyed.url, "key-one") as api:
        api.ok(f"{COMPLETIONS}?q=xyzzy", prompt="xyzzy", user="xyzzy")
        api.get("/xyzzy")
    with connect(f"{keyed.ws_url}/v1/streams?q=xyzzy") as socket:
        socket.send(json.dumps(OPEN | {"api_key": "key-one", "system": "xyzzy"}))
        socket.recv(60)
        socket.send(b"xyzzy\xff", text=True)
    assert "xyzzy" not in keyed.log() and "key-one" not in keyed.log()


def test_an_allowed_origin_gets_cors_headers_and_still_needs_the_key(keyed):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "a"}
    preflight = httpx.options(keyed.url + CHAT, headers={"Origin": FRIEND} | asks)
    assert preflight.headers["access-control-allow-origin"] == FRIEND
    keyless = httpx.post(keyed.url + CHAT, headers={"Origin": FRIEND})
    assert error_of(keyless, 401) and keyless.headers["access-control-allow-origin"] == FRIEND
    assert error_of(httpx.options(keyed.url + CHAT, headers={"Origin": STRANGER} | asks), 403)


@pytest.mark.parametrize("origin", [STRANGER, "null", "http://127.0.0.1:1", "http://localhost"])
def test_other_sites_cannot_reach_a_keyless_server(api, tiny_server, origin):
    response = api.post(COMPLETIONS, content='{"prompt": "a"}', headers={"Origin": origin})
    assert error_of(response, 403)["code"] == "origin_not_allowed"
    with pytest.raises(InvalidStatus, match="403"):
        first_reply(tiny_server.ws_url, origin=origin)


def test_the_servers_own_page_can(api, tiny_server):
    assert api.get("/v1/models", headers={"Origin": tiny_server.url}).status_code == 200
    with connect(f"{tiny_server.ws_url}/v1/streams", origin=tiny_server.url) as socket:
        assert "Sec-WebSocket-Extensions" not in socket.response.headers  # no compression


def test_a_name_that_was_pointed_at_a_keyless_server_is_refused(api):
    response = api.get("/v1/models", headers={"Host": "other.example:8000"})
    assert error_of(response, 403)["code"] == "host_not_allowed"
    for host in ("localhost:9", "[::1]:9", "127.0.0.1"):
        assert api.get("/v1/models", headers={"Host": host}).status_code == 200


def test_hosts_and_origins_on_a_network():
    keyless = Access(loopback=False)
    assert keyless.allows_host("llm.example:8000")
    assert not keyless.allows_origin("http://llm.example:8000", "llm.example:8000")
    assert Access(numbered_keys(["key"])).allows_origin("https://llm.example", "llm.example")
    named = Access(allowed_hosts=["LLM.example"], loopback=False)
    assert named.allows_origin("http://llm.example:8000", "llm.example:8000")
    assert not named.allows_host("other.example")


def test_mutual_tls_and_the_key_from_the_environment(tiny_model, certificates):
    def context(client):
        tls = ssl.create_default_context(cafile=certificates / "node.crt")
        if client:
            tls.load_cert_chain(certificates / f"{client}.crt", certificates / f"{client}.key")
        return tls

    flags = [
        *("--ssl-certfile", certificates / "node.crt", "--ssl-keyfile", certificates / "node.key"),
        *("--ssl-ca-certs", certificates / "client.crt", "--ssl-cert-reqs", 2),
    ]
    frame = OPEN | {"api_key": "inherited"}
    with serve(*flags, model=tiny_model, env={"VLLM_API_KEY": "inherited"}) as server:
        assert httpx.get(f"{server.url}/v1/models", verify=context("client")).status_code == 401
        with Api(server.url, "inherited", verify=context("client")) as api:
            assert api.ok(COMPLETIONS, prompt="a")["choices"]
        assert first_reply(server.ws_url, frame, ssl=context("client"))["type"] == "opened"
        for client in (None, "stranger"):
            with pytest.raises(httpx.TransportError):
                httpx.get(f"{server.url}/health", verify=context(client))
            with pytest.raises((OSError, WebSocketException)):
                first_reply(server.ws_url, frame, ssl=context(client))
