import json

import pytest

from tests.server.api import CHAT, COMPLETIONS, HELLO, WEATHER, Api, joined, pieces, saying
from tests.support.server import serve

NAMED = {"type": "function", "function": {"name": "get_weather"}}
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Pune"}}\n</tool_call>'


def prompt_of(api, messages, **body):
    reply = api.ok(CHAT, messages=messages, max_tokens=1, return_token_ids=True, **body)
    assert api.ok("/tokenize", messages=messages, **body)["tokens"] == reply["prompt_token_ids"]
    return api.ok("/detokenize", tokens=reply["prompt_token_ids"])["prompt"]


def test_a_reply_has_openais_shape(api):
    reply = api.ok(CHAT, messages=HELLO, request_id="mine", **saying("Hi"))
    assert (reply["id"], reply["object"]) == ("chatcmpl-mine", "chat.completion")
    message = reply["choices"][0]["message"]
    assert (message["role"], message["content"]) == ("assistant", "Hi")
    chunks = api.chunks(CHAT, messages=HELLO, **saying("Hi"))
    assert {chunk["object"] for chunk in chunks} == {"chat.completion.chunk"}
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert pieces(chunks)[0]["delta"]["role"] == "assistant"


def test_max_completion_tokens_wins(api):
    reply = api.ok(CHAT, messages=HELLO, max_tokens=9, max_completion_tokens=4, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 4
    assert reply["choices"][0]["finish_reason"] == "length"


def test_the_developer_role_and_content_parts(api):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    assert prompt_of(api, messages) == (
        "<|im_start|>system\nBe brief.<|im_end|>\n"
        "<|im_start|>user\none\ntwo<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("extra", [{}, {"add_generation_prompt": False}])
def test_continue_final_message(api, extra):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    assert prompt_of(api, messages, continue_final_message=True, **extra).endswith("\nWell,")


def test_logprobs_carry_the_bytes_of_split_characters(api):
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 3, "seed": 0, **saying("नमस्ते")}
    entries = api.ok(CHAT, **body)["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).startswith("नमस्ते".encode())
    for entry in entries:
        top = [other["logprob"] for other in entry["top_logprobs"]]
        assert len(top) == 3 and top == sorted(top, reverse=True) and top[0] >= entry["logprob"]
    streamed = [piece["logprobs"] for piece in pieces(api.chunks(CHAT, **body))[1:]]
    assert [entry for scores in streamed for entry in scores["content"]] == entries


def test_prompt_logprobs(api):
    reply = api.ok(CHAT, messages=HELLO, max_tokens=1, prompt_logprobs=0, return_token_ids=True)
    assert reply["prompt_logprobs"][0] is None
    scored = [int(token) for entry in reply["prompt_logprobs"][1:] for token in entry]
    assert scored == reply["prompt_token_ids"][1:]


@pytest.mark.parametrize(
    ("choice", "finish_reason"),
    [
        ({"tool_choice": "required", "parallel_tool_calls": False}, "tool_calls"),
        ({"tool_choice": NAMED}, "stop"),
    ],
)
def test_forced_tool_calls(api, choice, finish_reason):
    body = {"messages": HELLO, "tools": [WEATHER], "seed": 3, "max_tokens": 300, **choice}
    whole = api.ok(CHAT, **body)["choices"][0]
    [call] = whole["message"]["tool_calls"]
    assert (whole["finish_reason"], whole["message"]["content"]) == (finish_reason, None)
    assert (call["type"], call["function"]["name"]) == ("function", "get_weather")
    assert json.loads(call["function"]["arguments"])["city"] in ("Pune", "Delhi")
    streamed = pieces(api.chunks(CHAT, **body))
    first, *rest = [call for piece in streamed for call in piece["delta"].get("tool_calls", ())]
    assert (first["index"], first["function"]["name"]) == (0, "get_weather")
    assert len(rest) > 2 and all(each.keys() == {"index", "function"} for each in rest)
    arguments = "".join(each["function"]["arguments"] for each in (first, *rest))
    assert arguments == call["function"]["arguments"]
    assert streamed[-1]["finish_reason"] == finish_reason


def test_calls_that_the_model_chooses_are_parsed(api):
    # The bias keeps the model out of the grammar's other branch, which starts with a call.
    body = {"messages": HELLO, "tools": [WEATHER], **saying(f"Wait.\n{CALL}\n{CALL}")}
    body["logit_bias"] = {api.tokens("W")[0]: 100}
    choice = api.ok(CHAT, **body)["choices"][0]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", "Wait.")
    assert len({call["id"] for call in choice["message"]["tool_calls"]}) == 2
    chunks = api.chunks(CHAT, **body)
    calls = [call for piece in pieces(chunks) for call in piece["delta"].get("tool_calls", ())]
    assert (joined(chunks), [call["index"] for call in calls if "id" in call]) == ("Wait.", [0, 1])
    message = api.ok(CHAT, **body, tool_choice="none")["choices"][0]["message"]
    assert (message["content"], "tool_calls" in message) == ("Wait.", False)


@pytest.mark.parametrize("max_tokens", [2, 18])
def test_a_call_that_is_cut_is_not_content(api, max_tokens):
    body = {"messages": HELLO, "tools": [WEATHER], "tool_choice": NAMED, "max_tokens": max_tokens}
    choice = api.ok(CHAT, **body)["choices"][0]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("length", "")
    assert "tool_calls" not in choice["message"]
    assert joined(api.chunks(CHAT, **body)) == ""


def test_a_window_keeps_the_system_prompt_pinned(api):
    system = {"role": "system", "content": "Prices rise and fall. " * 10}
    messages = [system, {"role": "user", "content": "one two three " * 900}]
    usage = api.ok(CHAT, messages=messages, window=32, ignore_eos=True)["usage"]
    opening = f"<|im_start|>system\n{system['content']}<|im_end|>\n<|im_start|>user\n"
    assert usage["completion_tokens"] == 32
    assert usage["total_tokens"] - usage["evicted_tokens"] == len(api.tokens(opening)) + 32


@pytest.mark.parametrize(
    "fields",
    [
        {"store": True, "metadata": {"a": "b"}, "service_tier": "flex", "verbosity": "low"},
        {"prediction": {"type": "content", "content": "Hello"}, "stream_interval": 4},
        {"top_p": 0, "temperature": 2},
        {"stop": "", "length_penalty": 0.5, "documents": [{"title": "a", "text": "b"}]},
    ],
)
def test_what_openai_or_vllm_allows_is_accepted(api, fields):
    body = {"messages": HELLO, "max_tokens": 4, "temperature": 0}
    assert api.ok(CHAT, **body | fields)["choices"] == api.ok(CHAT, **body)["choices"]


def test_a_history_with_cut_calls_thoughts_and_other_roles_is_accepted(api):
    calls = [
        {"id": str(id), "type": "function", "function": {"name": "f", "arguments": arguments}}
        for id, arguments in enumerate([" ", "null", '{"symbol": "TC'])
    ]
    thought = [{"type": "thinking", "thinking": "Hm."}]
    history = [*HELLO, {"role": "assistant", "content": thought, "tool_calls": calls}]
    history += [{"role": "critic", "content": "No."}]
    assert prompt_of(api, history).count("{}") == 3
    assert api.ok(CHAT, messages=history, max_tokens=1)


def test_llama_cpps_grammar_and_schema_are_honoured(api):
    def content(**form):
        return api.ok(CHAT, messages=HELLO, **form)["choices"][0]["message"]["content"]

    assert content(grammar='root ::= "yes"') == "yes"
    assert content(json_schema={"const": 42}) == "42"


def test_what_a_grammar_cannot_enforce_is_a_warning(api):
    schema = {"type": "array", "items": {"const": 1}, "maxItems": 3, "uniqueItems": True}
    whole = api.ok(CHAT, messages=HELLO, json_schema=schema)
    first, *rest = api.chunks(CHAT, messages=HELLO, json_schema=schema)
    assert "uniqueItems" in whole["warnings"][0] and first["warnings"] == whole["warnings"]
    assert not any("warnings" in chunk for chunk in rest)


def test_a_special_token_is_a_stop_string(api):
    [marker] = api.tokens("<|im_start|>")
    body = {"logit_bias": {marker: 1000}, "stop": "<|im_start|>", "max_tokens": 9}
    choice = api.ok(CHAT, messages=HELLO, **body)["choices"][0]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "<|im_start|>")


def test_fields_that_vllm_sends_as_null_are_there(api):
    chat = api.ok(CHAT, messages=HELLO, max_tokens=1)
    [choice] = api.ok(COMPLETIONS, prompt="Hello", max_tokens=1)["choices"]
    assert (
        chat["prompt_logprobs"]
        is chat["prompt_token_ids"]
        is chat["choices"][0]["token_ids"]
        is None
    )
    assert choice["prompt_logprobs"] is choice["prompt_token_ids"] is choice["token_ids"] is None


def test_a_token_comes_first_among_its_alternatives(api):
    reply = api.ok(COMPLETIONS, prompt="Hello there", echo=True, logprobs=3, max_tokens=2)
    scores = reply["choices"][0]["logprobs"]
    assert [next(iter(top)) for top in scores["top_logprobs"][1:]] == scores["tokens"][1:]


class TestOperatorsDefaults:
    TEMPLATE = (
        "{% for m in messages %}{{ m.content }}\n{% endfor %}{{ greeting }}"
        "{% if enable_thinking %}<think>{% endif %}"
    )

    @pytest.fixture(scope="class")
    @classmethod
    def api(cls, tiny_model, tmp_path_factory):
        folder = tmp_path_factory.mktemp("generation")
        (folder / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 30}')
        flags = [
            *("--generation-config", folder, "--chat-template", cls.TEMPLATE),
            *("--override-generation-config", '{"max_new_tokens": 20}'),
            *("--default-chat-template-kwargs", '{"greeting": "Hi"}'),
            *("--reasoning-parser", "qwen3", "--no-enable-auto-tool-choice"),
            *("--max-model-len", 1024, "--kv-cache-memory-bytes", "16M"),
        ]
        with serve(*flags, model=tiny_model) as server, Api(server.url) as client:
            yield client

    def test_sampling_defaults_hold_unless_the_request_differs(self, api):
        body = {"prompt": "Hello", "ignore_eos": True}
        greedy = api.text(**body, temperature=0)
        assert api.text(**body, seed=1) == greedy != api.text(**body, seed=1, top_k=0)
        assert api.ok(CHAT, messages=HELLO, ignore_eos=True)["usage"]["completion_tokens"] == 20

    def test_a_default_length_never_makes_a_request_too_long(self, api):
        reply = api.ok(COMPLETIONS, prompt=[5] * 1020, max_tokens=None, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 4

    def test_template_variables(self, api):
        assert prompt_of(api, HELLO) == "Hello\nHi"
        assert prompt_of(api, HELLO, chat_template_kwargs={"greeting": "Yo"}) == "Hello\nYo"
        assert prompt_of(api, HELLO, reasoning_effort="low") == "Hello\nHi<think>"

    def test_reasoning_is_kept_apart(self, api):
        body = {"messages": HELLO, "reasoning_effort": "low", "ignore_eos": True}
        message = api.ok(CHAT, **body)["choices"][0]["message"]
        assert message["reasoning"] and not message["content"]
        assert message["reasoning_content"] == message["reasoning"]
        assert joined(api.chunks(CHAT, **body), field="reasoning") == message["reasoning"]
        hidden = api.ok(CHAT, **body, include_reasoning=False)["choices"][0]["message"]
        assert hidden["reasoning"] is None
        assert api.ok(CHAT, **body)["usage"]["completion_tokens_details"]["reasoning_tokens"] == 20

    def test_reasoning_is_an_item_of_a_response(self, api):
        body = {"input": "Hello", "reasoning": {"effort": "low"}, "ignore_eos": True}
        response = api.ok("/v1/responses", **body)
        [item] = response["output"]
        assert (item["type"], item["content"][0]["type"]) == ("reasoning", "reasoning_text")
        assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": 20}

    def test_automatic_tool_choice_can_be_turned_off(self, api):
        assert api.refused(CHAT, messages=HELLO, tools=[WEATHER])["param"] == "tool_choice"
