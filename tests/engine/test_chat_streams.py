"""What a chat stream holds after replies with reasoning, checked on its numbers."""

from dataclasses import replace

import pytest

from ringserve.frontend.llm import LLM
from ringserve.request import SamplingParams, StructuredOutputsParams
from tests.support.engines import Driver, random_ids, running
from tests.text.styles import CLOCK, QWEN3, say

PROBE = random_ids(20, seed=9)
CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def engine(tiny_model):
    flags = {"chat_template": QWEN3, "reasoning_parser": "qwen3", "max_model_len": 2048}
    with running(tiny_model, **flags) as engine:
        yield engine


def saying(stream, thought, answer, **fields):
    form = {"choice": [f"<think>\n{thought}\n</think>\n\n{answer}"]}
    return stream.generate(None, structured_outputs=form, **fields)


def forcing_replies(engine, monkeypatch):
    plan_reply = engine.inputs.plan_reply

    def forcing(prompt, structured_outputs, **fields):
        return replace(plan_reply(prompt, **fields), structured_outputs=structured_outputs)

    monkeypatch.setattr(engine.inputs, "plan_reply", forcing)


@pytest.fixture
def chat(engine, monkeypatch):
    """A stream whose replies are forced to the letter, reasoning and all."""
    forcing_replies(engine, monkeypatch)
    return lambda **options: Driver(engine, format="chat", **options)


def assert_holds(engine, stream, messages, tools=None):
    """The stream, which ends with a user's text, scores more text as that conversation does."""
    ids = engine.tokenizer.chat_template.encode(messages, tools=tools).token_ids
    ending = engine.tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n", allow_markers=True)
    with Driver(engine, window=2048) as whole:
        whole.do("append", token_ids=ids[: -len(ending)])
        assert stream.stream.position == whole.stream.position
        assert stream.score(PROBE) == whole.score(PROBE)


def test_the_next_turn_drops_reasoning_of_any_length_within_the_window(engine, chat):
    with chat(window=1024, tools=[CLOCK]) as stream:
        stream.do("append", text="Time")
        *frames, done = saying(stream, "hm " * 150, CALL)
        [call] = [frame for frame in frames if frame["type"] == "tool_call"]
        assert done["usage"]["completion_tokens"] > 256
        stream.do("append", text="noon", role="tool", tool_call_id=call["tool_call_id"])
        saying(stream, "so", "Noon")
        stream.do("append", text="Thanks")
        called = {"id": "a", "function": {"name": "clock", "arguments": "{}"}}
        messages = [
            *(say("user", "Time"), say("assistant", "", tool_calls=[called]), say("tool", "noon")),
            *(say("assistant", "Noon"), say("user", "Thanks")),
        ]
        assert_holds(engine, stream, messages, [CLOCK])


@pytest.mark.parametrize("rewind", [{"keep_chars": 0}, {"keep_tokens": 300}])
def test_a_rewind_into_reasoning_takes_back_the_reply(engine, chat, rewind):
    with chat(window=1024) as stream:
        stream.do("append", text="Hello")
        done = saying(stream, "hm " * 150, "Hi there")[-1]
        start = done["position"] - done["usage"]["completion_tokens"]
        assert stream.do("rewind", **rewind)["position"] == start
        stream.do("append", text="Again")
        messages = [say("user", "Hello"), say("assistant", ""), say("user", "Again")]
        assert_holds(engine, stream, messages)


def test_a_wrapped_ring_drops_reasoning_whatever_the_timing(chat):
    def converse(waits):
        with chat(window=400, system="Be brief.") as stream:
            ids = []
            for turn in range(3):
                reply = {"choice": [f"<think>\n{'hm ' * 110}\n</think>\n\nAnswer {turn}"]}
                for kind, fields in (
                    ("append", {"text": f"Fact {turn}.", "pin": True}),
                    ("append", {"text": "and so on " * 30}),
                    ("generate", {"structured_outputs": reply}),
                ):
                    ids.append(stream.send(kind, **fields))
                    if waits:
                        stream.until(ids[-1])
            if not waits:
                stream.until(ids[-1])
            before = stream.stream.position
            after = stream.do("append", text="More")
            assert after["position"] < before - 256 and after["evicted"] > 0
            return after["position"], stream.score(PROBE)

    assert converse(waits=True) == converse(waits=False)


def test_a_stream_and_llm_say_what_they_cannot_enforce(engine, tiny_model):
    schema = {"type": "array", "uniqueItems": True, "maxItems": 0}
    warning = "The schema: uniqueItems is not enforced."
    with Driver(engine) as stream:
        stream.do("append", text="a")
        assert stream.do("generate", structured_outputs={"json": schema})["warnings"] == [warning]
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json=schema))
    with (
        LLM(tiny_model, threads=1, kv_cache_memory_bytes=16 << 20) as llm,
        pytest.warns(UserWarning, match=warning),
    ):
        assert llm.generate("a", params, use_tqdm=False)[0].outputs[0].text == "[]"
