import json
import socket
from urllib.parse import urlsplit

import pytest

from ringserve.server.http import limits
from ringserve.server.openai.schemas import UNSUPPORTED_FIELDS
from ringserve.text.messages import MAX_MESSAGES
from tests.server.api import CHAT, COMPLETIONS, ENDLESS, HELLO, WEATHER, error_of

SECRET = "xyzzy4711"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": {SECRET: 1}}, "prompt"),
        ({"prompt": [1, SECRET]}, "prompt[1]"),
        ({"prompt": [-1]}, "prompt[0]"),
        ({"prompt": [10**30]}, "prompt[0]"),
        ({"prompt": [10**6], "echo": True}, "prompt"),
        ({"prompt": ["a"] * (limits.MAX_PROMPTS + 1)}, None),
        ({"prompt": ["a"] * 100, "n": 100}, "prompt"),
        ({"temperature": SECRET}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"n": 0}, "n"),
        ({"n": 10**12}, "n"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {SECRET: 1}}, "logit_bias"),
        ({"logit_bias": {SECRET: SECRET}}, "logit_bias"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"stop": [SECRET * 200]}, "stop"),
        ({"window": 0}, "window"),
        ({"window": 10**9}, "window"),
        ({"truncation_side": SECRET}, "truncation_side"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
        ({"response_format": {"type": SECRET}}, None),
        ({"structured_outputs": {"regex": f"({SECRET}"}}, None),
        ({"structured_outputs": {"json": {"type": SECRET}}}, None),
        ({"structured_outputs": {"grammar": f"start: {SECRET}"}}, None),
        ({"structured_outputs": {"regex": "a"}, "guided_regex": "a"}, "structured_outputs"),
        (ENDLESS | {"max_tokens": limits.MAX_REPLY_ENTRIES + 1}, "stream"),
        ({"prompt": [5] * 1000, "echo": True, "logprobs": 20, "n": 100}, "stream"),
    ],
)
def test_a_bad_completion_is_named_and_not_repeated(api, tiny_server, fields, param):
    error = api.refused(COMPLETIONS, **{"prompt": SECRET} | fields)
    assert param in (None, error["param"])
    assert SECRET not in json.dumps(error) + tiny_server.log()


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"messages": []}, "messages"),
        ({"messages": SECRET}, "messages"),
        ({"messages": [SECRET]}, "messages[0]"),
        ({"messages": [{"role": f"<{SECRET}>", "content": SECRET}]}, "role"),
        ({"messages": [{"role": "user", "content": 4}]}, "messages[0].content"),
        ({"messages": HELLO * (MAX_MESSAGES + 1)}, str(MAX_MESSAGES)),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "Images"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"tools": [{"type": SECRET}]}, "tool"),
        ({"tools": [WEATHER], "tool_choice": {"function": {"name": SECRET}}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final"),
    ],
)
def test_a_bad_chat_is_named_and_not_repeated(api, fields, word):
    error = api.refused(CHAT, **{"messages": HELLO} | fields)
    assert word in error["message"] and SECRET not in json.dumps(error)


@pytest.mark.parametrize(
    ("body", "word"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "xyzzy4711",\n}', "line 2"),
        (b"[]", "object"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "a", "logit_bias": {"\\ud800": 1}}', "surrogate"),
        (b'{"prompt": "a", "temperature": NaN}', "NaN"),
        (b'{"prompt": "a", "temperature": 1e999}', "infinite"),
        (b'{"prompt": "a", "seed": ' + b"9" * 9999 + b"}", "too long"),
        (b"[" * 65 + b"]" * 65, "nests"),
        (b"[" * 100_000, "nests"),
        (b"[" + b"[]," * limits.MAX_JSON_BRACKETS + b"0]", "brackets"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_is_not_sound_json(api, body, word):
    message = error_of(api.post(COMPLETIONS, content=body), 400)["message"]
    assert word in message and SECRET not in message


def test_a_body_with_a_byte_order_mark_is_read(api):
    assert api.post(COMPLETIONS, content='{"prompt": "a"}'.encode("utf-8-sig")).status_code == 200


def test_a_large_body_is_refused_before_it_is_sent(tiny_server):
    address = urlsplit(tiny_server.url)
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {10**10}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_large_body_of_no_stated_length_is_refused(api):
    parts = (b" " * (1 << 20) for _ in range(limits.MAX_BODY_BYTES // (1 << 20) + 1))
    assert error_of(api.post(CHAT, content=parts), 413)["code"] == "body_too_large"


def test_each_unsupported_field_is_refused_by_name(api):
    for name in UNSUPPORTED_FIELDS:
        error = api.refused(CHAT, messages=HELLO, **{name: SECRET})
        assert (error["param"], error["code"]) == (name, "unsupported")
        assert SECRET not in error["message"]


def test_fields_that_ask_for_nothing_are_accepted(api):
    idle = {"best_of": 1, "use_beam_search": False, "bad_words": [], "suffix": None, "n": None}
    assert api.ok(COMPLETIONS, prompt="a", **idle, metadata={"run": "7"})["choices"]


@pytest.mark.parametrize(
    ("path", "word"),
    [
        ("/v1/embeddings", "embeddings"),
        ("/v1/responses/compact", "compaction"),
        (f"/v1/responses/{SECRET}/cancel", "background"),
        ("/v1/load_lora_adapter", "LoRA"),
        ("/v1/audio/transcriptions", "audio"),
    ],
)
def test_vllms_other_routes_are_refused_by_name(api, path, word):
    error = api.refused(path, 404)
    assert error["code"] == "unsupported"
    assert word in error["message"] and SECRET not in error["message"]


def test_wrong_routes_methods_and_models(api):
    assert SECRET not in error_of(api.get(f"/{SECRET}"), 404)["message"]
    wrong_method = api.get(CHAT)
    assert error_of(wrong_method, 405) and wrong_method.headers["allow"] == "POST"
    for path, body in [(CHAT, {"messages": HELLO}), ("/tokenize", {"prompt": "a"})]:
        error = api.refused(path, 404, model=SECRET, **body)
        assert error["code"] == "model_not_found"
        assert "tiny" in error["message"] and SECRET not in error["message"]


def test_request_ids(api):
    def id_for(offered):
        return api.get("/health", headers={"X-Request-Id": offered}).headers["x-request-id"]

    assert id_for("trace-7") == "trace-7"
    assert id_for("<b>") not in ("<b>", id_for("<b>"))
    response = api.post(COMPLETIONS, json={"prompt": "a"})
    assert response.json()["id"] == f"cmpl-{response.headers['x-request-id']}"
