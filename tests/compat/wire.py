"""What a running server offers: its routes, request fields, replies, stream frames and metrics."""

import json
import shutil
import sys
from contextlib import chdir, contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from tests.compat.facts import json_facts
from tests.support.server import launch

AUTHORIZATION = {"Authorization": "Bearer branch-secret"}
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
CITY = {"properties": {"city": {"enum": ["Pune"]}}, "required": ["city"]}
CITY |= {"type": "object", "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
SAMPLING = {
    **{"max_tokens": 3, "min_tokens": 1, "ignore_eos": True, "seed": 1, "logit_bias": {"5": -1}},
    **{"temperature": 0, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1},
    **{"presence_penalty": 0.1, "frequency_penalty": 0.1, "stop": ["never"], "stop_token_ids": []},
    **{"include_stop_str_in_output": True, "skip_special_tokens": True},
}


@contextmanager
def serving(release, folder):
    """A server that runs on copies of the files that were stored with a release."""
    shutil.copytree(release / "stored", folder, dirs_exist_ok=True)
    launcher = [sys.executable, "-m", "ringserve.entrypoints.openai.api_server"]
    with chdir(folder), launch([*launcher, "--config", "config.yaml"]) as server:
        yield server


def http_facts(server):
    detail = SAMPLING | {"return_token_ids": True, "window": 128}
    chat = detail | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 1}
    completion = detail | {"prompt": "Hello world", "logprobs": 0}
    call = {"messages": MESSAGES, "tools": TOOLS, "temperature": 0, "max_tokens": 200}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    requests = [
        *(("GET", path, None) for path in ("/", "/health", "/ping", "/ready", "/version")),
        *(("GET", path, None) for path in ("/v1/models", "/v1/models/tiny", "/v1/models/other")),
        ("POST", "/tokenize", {"prompt": "Hello"}),
        ("POST", "/tokenize", {"messages": MESSAGES}),
        ("POST", "/detokenize", {"tokens": [5, 6]}),
        ("POST", "/v1/completions", {"prompt": "Hello", "max_tokens": 10**6}),
        ("POST", "/v1/chat/completions", {"messages": MESSAGES, "temperature": -1}),
    ]
    for mode in ({"prompt_logprobs": 1}, streamed):
        requests.append(("POST", "/v1/completions", completion | mode))
        for body in (chat, *(call | {"tool_choice": choice} for choice in ("required", TOOLS[0]))):
            requests.append(("POST", "/v1/chat/completions", body | mode))
    facts = _reply_facts("GET /v1/models without a key", httpx.get(f"{server.url}/v1/models"))
    with httpx.Client(base_url=server.url, headers=AUTHORIZATION, timeout=120) as client:
        for method, path, body in requests:
            facts |= _reply_facts(f"{method} {path}", client.request(method, path, json=body))
        return facts | _request_field_facts(client.get("/openapi.json").json())


def _reply_facts(request, reply):
    name = f"{request} {reply.status_code}"
    facts = {name} | ({f"{name} has X-Request-Id"} if "x-request-id" in reply.headers else set())
    media_type = reply.headers.get("content-type", "").partition(";")[0]
    if media_type == "application/json":
        facts |= json_facts(name, reply.json())
    elif media_type == "text/event-stream":
        *events, last = [line[6:] for line in reply.text.splitlines() if line.startswith("data: ")]
        facts.add(f"{name} events end with {last}")
        for event in events:
            facts |= json_facts(f"{name} event", json.loads(event))
    # The keys of a completion's `top_logprobs` are the model's tokens, not part of the format.
    return {fact for fact in facts if ".logprobs.top_logprobs[]." not in fact}


def _request_field_facts(document):
    facts = set()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            name = f"{method.upper()} {path}"
            facts.add(name)
            if body := operation.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]
                if reference := schema.get("$ref"):
                    schema = document["components"]["schemas"][reference.rpartition("/")[2]]
                facts |= {f"{name} takes {field}" for field in schema.get("properties", ())}
                facts |= {f"{name} requires {field}" for field in schema.get("required", ())}
    return facts


def stream_facts(server):
    """A server refuses a frame with an unknown field, so between them these frames use all."""
    facts = set()

    def send(socket, kind, **fields):
        socket.send(json.dumps({"type": kind, **fields}))
        while True:
            reply = json.loads(socket.recv(120))
            facts.update(json_facts(f"{kind} -> {reply['type']}", reply))
            if reply["type"] not in ("token", "tool_call"):
                return reply

    def succeed(socket, kind, **fields):
        reply = send(socket, kind, **fields)
        assert reply["type"] != "error", reply
        return reply

    def rest(method, route, stream_id=""):
        url = server.url + route.format(id=stream_id)
        reply = httpx.request(method, url, headers=AUTHORIZATION, timeout=120)
        facts.update(_reply_facts(f"{method} {route}", reply))

    url = f"{server.ws_url}/v1/streams"
    ring = {"window": 256, "attention_sinks": 4, "pin_budget": 32, "archive": 16, "max_rewind": 64}
    with connect(url) as socket:
        send(socket, "open", api_key="wrong")
    with connect(url, additional_headers=AUTHORIZATION) as socket:
        send(socket, "append", text="early")
        chat = {"format": "chat", "system": "Be brief.", "tools": TOOLS}
        opened = succeed(socket, "open", id=0, **chat, **ring, acks=True, user="ada")
        succeed(socket, "append", id=1, text="INFY 1502\n", role="user", pin="INFY", logprobs=True)
        succeed(socket, "unpin", id=2, target="INFY")
        succeed(socket, "ask", id="q", text="Well?", logprobs=1, tool_choice="none", **SAMPLING)
        brief = {"max_tokens": 3, "temperature": 0, "tool_choice": "none"}
        succeed(socket, "ask", text="Well?", response_format={"type": "json_object"}, **brief)
        succeed(socket, "ask", text="Well?", structured_outputs={"regex": "a"}, **brief)
        succeed(socket, "generate", tool_choice="none", **SAMPLING)
        succeed(socket, "rewind", keep_tokens=2)
        succeed(socket, "rewind", keep_chars=0)
        succeed(socket, "generate", tool_choice=TOOLS[0], temperature=0, max_tokens=200)
        succeed(socket, "append", text="31 degrees", role="tool", tool_call_id="call-1")
        socket.send(json.dumps({"type": "generate", "id": "long", "ignore_eos": True}))
        last = succeed(socket, "cancel", target="long")
        socket.send(json.dumps({"type": "ack", "seq": last["seq"]}))
        send(socket, "unpin", target="absent")
        send(socket, "rewind", keep_tokens=10**6)
        send(socket, "open")
        last = send(socket, "append", text=5)
        rest("GET", "/v1/streams?user=ada")
        rest("GET", "/v1/streams/{id}", opened["stream_id"])
    with connect(url) as socket:
        resume = {"stream_id": opened["stream_id"], "after": last["seq"]}
        succeed(socket, "resume", **resume, api_key="branch-secret")
        succeed(socket, "close", id=9)
    rest("GET", "/v1/streams/{id}", opened["stream_id"])
    for route in ("/v1/streams/{id}", "/v1/streams"):
        with connect(url, additional_headers=AUTHORIZATION) as socket:
            send(socket, "resume", **resume)
            opened = succeed(socket, "open", format="raw")
            succeed(socket, "append", token_ids=[5, 6], pin=True)
            rest("DELETE", route, opened["stream_id"])
            facts.update(json_facts("erasure -> error", json.loads(socket.recv(120))))
    # Whether a token comes before the cancel is a matter of timing.
    return {fact for fact in facts if not fact.startswith("cancel -> token")}


def metric_facts(server):
    facts = set()
    for family in text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text):
        for sample in family.samples:
            facts.add(f"{sample.name} is of a {family.type}")
            facts |= {f"{sample.name} has the label {label}" for label in sample.labels}
    return facts


def audit_facts(lines):
    return set().union(*(json_facts(each["event"], each) for each in map(json.loads, lines)))
