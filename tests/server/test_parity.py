"""For one conversation and one set of flags, HTTP, a stream and `LLM` give the same reply."""

import json

import pytest

from ringserve import LLM
from ringserve.client import StreamError, connect
from tests.server.api import CHAT, WEATHER, Api
from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.server import serve

SYSTEM, QUESTION = "You watch prices.", "What is the weather?"
MESSAGES = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
FLAGS = {
    "chat_template": CHAT_TEMPLATE + "{% if add_generation_prompt %}{{ mood }}:{% endif %}",
    "default_chat_template_kwargs": {"mood": "calm"},
    "override_generation_config": {"temperature": 0, "max_new_tokens": 12, "repetition_penalty": 2},
    "threads": 1,
    "kv_cache_memory_bytes": 16 << 20,
}


@pytest.fixture(scope="module")
def server(tiny_model):
    words = ["--no-enable-auto-tool-choice"]
    for name, value in FLAGS.items():
        words += ["--" + name.replace("_", "-"), value if type(value) is str else json.dumps(value)]
    with serve(*words, model=tiny_model) as running:
        yield running


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, enable_auto_tool_choice=False, **FLAGS) as llm:
        yield llm


@pytest.mark.parametrize("kwargs", [None, {"mood": "in a hurry"}])
def test_the_flags_and_the_template_kwargs_act_alike(server, llm, kwargs):
    with Api(server.url) as api:
        http = api.ok(CHAT, messages=MESSAGES, chat_template_kwargs=kwargs, return_token_ids=True)
    prompt, (choice,) = http["prompt_token_ids"], http["choices"]
    assert llm.get_tokenizer().decode(prompt).endswith("in a hurry:" if kwargs else "calm:")
    assert len(choice["token_ids"]) == 12

    (offline,) = llm.chat(MESSAGES, chat_template_kwargs=kwargs)
    assert (offline.prompt_token_ids, offline.outputs[0].token_ids) == (prompt, choice["token_ids"])

    for opener in (lambda **options: connect(server.url, **options), llm.stream):
        with opener(system=SYSTEM, chat_template_kwargs=kwargs) as stream:
            stream.append(QUESTION)
            assert stream.generate().text == choice["message"]["content"]
            assert stream.position == len(prompt) + 12


def test_a_stream_holds_the_prompt_that_http_renders(server):
    """Equal scores, to the bit, of the same later tokens show that the ids before are equal."""
    probe = list(range(50, 70))
    with Api(server.url) as api:
        prompt = api.ok("/tokenize", messages=MESSAGES)["tokens"]
    with connect(server.url, system=SYSTEM) as chat, connect(server.url, format="raw") as raw:
        chat.append(QUESTION)
        chat.generate(max_tokens=0)
        raw.append(token_ids=prompt)
        scores = chat.append(token_ids=probe, role="assistant", logprobs=True).logprobs
        assert scores == raw.append(token_ids=probe, logprobs=True).logprobs


def test_no_protocol_lets_the_model_choose_a_tool_against_the_flag(server):
    with Api(server.url) as api:
        assert api.refused(CHAT, messages=MESSAGES, tools=[WEATHER])["param"] == "tool_choice"
    with connect(server.url, tools=[WEATHER]) as stream:
        stream.append(QUESTION)
        with pytest.raises(StreamError, match="--no-enable-auto-tool-choice"):
            stream.generate()


def test_each_protocol_keeps_its_released_finish_reason_and_usage(server, llm):
    named = {"type": "function", "function": {"name": "get_weather"}}
    stop = {"logit_bias": {llm.get_tokenizer().eos_token_id: 100}, "min_tokens": 2}
    with Api(server.url) as api, connect(server.url, tools=[WEATHER]) as stream:
        call = {"tool_choice": named, "max_tokens": 500}
        (choice,) = api.ok(CHAT, messages=MESSAGES, tools=[WEATHER], **call)["choices"]
        stream.append(QUESTION)
        assert (choice["finish_reason"], stream.generate(**call).finish_reason) == (
            "stop",
            "tool_calls",
        )
        assert api.ok(CHAT, messages=MESSAGES, **stop)["usage"]["completion_tokens"] == 3
        assert stream.generate(tool_choice="none", **stop).usage.completion_tokens == 2
