"""The ways in which a secret can enter the server and its request can end."""

import contextlib
import json
import socket
import struct
import time
from collections.abc import Callable
from typing import Any

from ringserve.privacy.verify.probe import Probe, Secret, Socket, UnexpectedReplyError, read_reply

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_RESPONSES = "/v1/responses"
_BRIEF = {"max_output_tokens": 2, "ignore_eos": True}
_ENDLESS = {"window": 32, "max_tokens": 400_000, "ignore_eos": True}
# Python keeps a text in one, two or four bytes a character, by its widest.
_WIDER = ("नमस्ते", "🙏")


def completion(probe: Probe, secret: Secret) -> None:
    labels = dict.fromkeys(("user", "cache_salt", "request_id", "stop"), secret.word)
    body = {"prompt": [secret.text + wide for wide in ("", *_WIDER)], "max_tokens": 2}
    headers = {"X-Request-Id": secret.word, "Cookie": secret.word}
    path = f"{_COMPLETIONS}?note={secret.word}"
    probe.post(path, body | labels | {"echo": True, "logprobs": 2, "n": 2}, headers=headers)


def token_ids(probe: Probe, secret: Secret) -> None:
    body = {"prompt": secret.token_ids * 2, "max_tokens": 2, "repetition_penalty": 1.2}
    probe.post(_COMPLETIONS, body | {"prompt_logprobs": 1, "return_token_ids": True})


def generated(probe: Probe, secret: Secret) -> None:
    """The model is made to write the secret, so it also takes the way out."""
    body = {"prompt": "A", "max_tokens": 64, "structured_outputs": {"choice": [f" {secret.word}"]}}
    if secret.word not in probe.post(_COMPLETIONS, body):
        raise UnexpectedReplyError("The model did not write the secret.")


def chat(probe: Probe, secret: Secret) -> None:
    messages = [{"role": role, "content": secret.text + _WIDER[0]} for role in ("system", "user")]
    choice = {"type": "function", "function": {"name": secret.word}}
    body = {"messages": messages, "tools": [_tool(secret)], "tool_choice": choice}
    probe.post(_CHAT, body | {"stream": True, "max_tokens": 6, "window": 32})


def rolled_chat(probe: Probe, secret: Secret) -> None:
    """With prefix caching, its ring and its tokens are kept for the second turn."""
    messages = [{"role": "user", "content": secret.text * 32}]
    for role in ("assistant", "user"):
        probe.post(_CHAT, {"messages": messages, "max_tokens": 2, "window": 32})
        messages.append({"role": role, "content": secret.text})


def response(probe: Probe, secret: Secret) -> None:
    """With the response store, it is kept and then continued."""
    first = json.loads(probe.post(_RESPONSES, _response_body(secret) | {"window": 32}))
    previous_id = first["id"] if first["store"] else None
    body = {"input": secret.text, "previous_response_id": previous_id, "window": 32}
    probe.post(_RESPONSES, body | _BRIEF | {"stream": True})
    probe.post(_RESPONSES, {"input": secret.text, "previous_response_id": secret.word}, 400)


def response_socket(probe: Probe, secret: Secret) -> None:
    """It closes with responses kept, running and queued. Nothing else erases them."""
    link, create = probe.socket(_RESPONSES), "response.create"
    link.call(create, "response.incomplete", input=secret.text, stream_id=secret.word, **_BRIEF)
    ring = {"input": secret.text * 32, "window": 32, **_BRIEF}
    first = link.call(create, "response.incomplete", **_response_body(secret) | ring)["response"]
    link.call(create, "error", input=[{"type": secret.word}])
    endless = ring | {"input": secret.text, "max_output_tokens": _ENDLESS["max_tokens"]}
    link.call(create, "response.created", previous_response_id=first["id"], **endless)
    link.send(create, **endless)
    link.close()


def large_body(probe: Probe, secret: Secret) -> None:
    body = {"prompt": secret.text * 40, "metadata": secret.text * 8000, "max_tokens": 1}
    probe.post(_COMPLETIONS, body | {"truncate_prompt_tokens": 32})


def large_schema(probe: Probe, secret: Secret) -> None:
    """Large enough to be tried in a process of its own first."""
    schema = {"enum": [secret.word], "description": secret.text * 400}
    probe.post(_COMPLETIONS, {"prompt": "A", "max_tokens": 2, "guided_json": schema})


def tokenizer(probe: Probe, secret: Secret) -> None:
    probe.post("/detokenize", {"tokens": probe.tokenize(secret.text + _WIDER[1])})
    probe.post("/tokenize", {"prompt": secret.text, "return_token_strs": True})


def refused(probe: Probe, secret: Secret) -> None:
    body = {"prompt": secret.text}
    probe.post(_COMPLETIONS, body | {"temperature": secret.word}, 400)
    probe.post(_COMPLETIONS, body | {"window": 10**9}, 400)
    probe.post(_COMPLETIONS, body | {"structured_outputs": {"regex": f"({secret.word}"}}, 400)
    probe.post(_COMPLETIONS, json.dumps(body).encode()[:-1], 400)
    probe.post(_COMPLETIONS, body | {"model": secret.word}, 404)
    probe.post(f"/{secret.word}/", body, 404)
    probe.post(_COMPLETIONS, body, 401, {"Authorization": f"Bearer {secret.word}"})
    connection = probe.connection()
    connection.send(f"{secret.text}\r\n\r\n".encode())
    connection.sock.recv(1024)
    connection.close()


def disconnected(probe: Probe, secret: Secret) -> None:
    unfinished = probe.send("POST", _COMPLETIONS, secret.text.encode(), {"Content-Length": "999"})
    running = probe.send("POST", _COMPLETIONS, _ENDLESS | {"prompt": secret.text, "stream": True})
    with running.getresponse() as response:
        response.readline()
        # A reset, as when a client's host goes away, and not an orderly close.
        running.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    running.close()
    unfinished.close()


def stream_closed(probe: Probe, secret: Secret) -> None:
    stream = probe.socket()
    stream.open(user=secret.word)
    stream.call("append", "appended", text=secret.text + _WIDER[0], pin=secret.word, id=secret.word)
    stream.call("append", "appended", text=secret.text + _WIDER[1], logprobs=True)
    stream.call("append", "error", text=secret.text, **{secret.word: 1})
    form = {"choice": [secret.text]}
    stream.call("ask", "done", text=secret.text, max_tokens=4, structured_outputs=form)
    stream.call("generate", "token", id="endless", ignore_eos=True, stop=secret.word)
    stream.call("cancel", "done", target="endless")
    stream.call("close", "closed")


def chat_stream(probe: Probe, secret: Secret) -> None:
    stream = probe.socket()
    stream.open(system=secret.text, tools=[_tool(secret)])
    stream.call("append", "appended", text=secret.text)
    stream.call("generate", "done", max_tokens=2, ignore_eos=True)
    stream.call("rewind", "rewound", keep_tokens=1)
    stream.call("close", "closed")


def stream_erased(probe: Probe, secret: Secret) -> None:
    stream = probe.socket()
    stream.open(format="raw", user=secret.word)
    stream.call("append", "appended", token_ids=secret.token_ids * 2, pin=True)
    stream.call("generate", "token", ignore_eos=True)
    stream.send("append", text=secret.text)  # it waits behind the generate
    read_reply(probe.send("DELETE", f"/v1/streams?user={secret.word}"))
    stream.wait_for("error")


def recall_closed(probe: Probe, secret: Secret) -> None:
    _stream_with_recall(probe, secret).call("close", "closed")


def recall_erased(probe: Probe, secret: Secret) -> None:
    stream = _stream_with_recall(probe, secret)
    stream.send("append", text=f"{secret.text}\n" * 4000, recall_only=True)  # still being indexed
    read_reply(probe.send("DELETE", f"/v1/streams?user={secret.word}"))
    stream.wait_for("error")


def _stream_with_recall(probe: Probe, secret: Secret) -> Socket:
    """The secret fills an index several times over, and comes back out of it."""
    stream = probe.socket()
    stream.open(format="raw", window=256, recall=2000, user=secret.word)
    lines = "".join(f"{secret.text}{wide}\n" for wide in ("", *_WIDER)) * 100
    stream.call("append", "appended", text=lines, recall_only=True, id=secret.word)
    stream.call("append", "appended", text=secret.word)
    for kind, fields in (("ask", {"text": secret.word}), ("generate", {})):
        if not stream.call(kind, "done", max_tokens=2, recall_tokens=100, **fields)["recalled"]:
            raise UnexpectedReplyError("The stream did not recall the secret.")
    return stream


def stream_expired(probe: Probe, secret: Secret) -> None:
    stream = probe.socket()
    stream.open(format="raw")
    stream.call("append", "appended", text=secret.text)
    stream.abort()
    while json.loads(read_reply(probe.send("GET", "/v1/streams")))["data"]:
        time.sleep(0.1)


def stream_refused(probe: Probe, secret: Secret) -> None:
    probe.socket().call("open", "error", api_key=secret.word, system=secret.text)
    stream = probe.socket()
    with contextlib.suppress(UnexpectedReplyError):
        stream.open(system=secret.text, window=10**9)
    stream.close()


def beside_other_work(probe: Probe, secret: Secret) -> None:
    keep_busy(probe)
    probe.post(_COMPLETIONS, {"prompt": secret.text, "max_tokens": 2})


def keep_busy(probe: Probe) -> None:
    """Start a request that repeats one digit until the probe is closed."""
    digit = filler(probe)
    probe.send("POST", _COMPLETIONS, _ENDLESS | {"prompt": [digit], "logit_bias": {digit: 100}})


def filler(probe: Probe) -> int:
    """A token that is in no secret."""
    return probe.tokenize("0")[-1]


def _response_body(secret: Secret) -> dict[str, Any]:
    call = {
        "call_id": secret.word,
        "name": secret.word,
        "arguments": json.dumps({"a": secret.word}),
    }
    items = [
        {"role": "user", "content": secret.text + _WIDER[0]},
        {"type": "function_call", **call},
        {"type": "function_call_output", "call_id": secret.word, "output": secret.text + _WIDER[1]},
    ]
    labels = {"metadata": {secret.word: secret.word}, "prompt_cache_key": secret.word}
    return {"input": items, "instructions": secret.text, **labels, **_BRIEF}


def _tool(secret: Secret) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"code": {"enum": [secret.word]}}}
    return {"type": "function", "function": {"name": secret.word, "parameters": parameters}}


Path = Callable[[Probe, Secret], None]
PATHS: dict[str, Path] = {
    "completion, with headers and labels": completion,
    "prompt of token ids": token_ids,
    "text that the model wrote": generated,
    "streamed chat with a tool": chat,
    "chat on a ring": rolled_chat,
    "responses over HTTP": response,
    "responses on a socket, closed": response_socket,
    "large body": large_body,
    "large schema": large_schema,
    "tokenize and detokenize": tokenizer,
    "refused requests": refused,
    "clients that disconnected": disconnected,
    "request beside other work": beside_other_work,
    "stream, closed": stream_closed,
    "stream with a system prompt and a tool": chat_stream,
    "stream, erased": stream_erased,
    "recall's index, closed": recall_closed,
    "recall's index, erased": recall_erased,
    "stream, expired": stream_expired,
    "streams, refused": stream_refused,
}
NEED_A_TEMPLATE = (chat, chat_stream, rolled_chat, response, response_socket)
