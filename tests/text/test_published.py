"""The published chat templates in ../shared/data, against Transformers."""

import contextlib
import gc
import weakref

import pytest

from ringserve.errors import RequestError
from ringserve.text.formats import CALL_FORMATS
from ringserve.text.replies import plan_reply
from ringserve.text.template_traits import end_of_calls
from ringserve.text.tokenizer import Tokenizer
from tests.support.checkpoints import shared_file
from tests.text.chats import ScriptedStream
from tests.text.published import TEMPLATES, save_published
from tests.text.styles import CLOCK, WEATHER, calling, say
from tests.text.walks import read, takes

SYSTEM, ASKED = say("system", "Be brief."), say("user", "what is the capital?")
AGAIN = [say("assistant", "New Delhi."), say("user", "the weather?")]
PUNE = {"city": "Pune"}
RESULT = say("tool", '{"temp": 31}', tool_call_id="abcdefghi")
# How each model that reasons writes a reply, from where its generation prompt ends.
REASONED = {
    **dict.fromkeys(("qwq", "r1-distill-qwen", "qwen3.5", "sarvam-m"), "Hm.\n</think>\n\n{}"),
    **dict.fromkeys(("qwen3", "glm4.6"), "<think>\nHm.\n</think>\n\n{}"),
    "sarvam-style": "<think>Hm.</think>\n{}",
    "gemma4-style": "<|channel>thought\nHm.<channel|>{}",
    "ministral3-style": "[THINK]Hm.[/THINK]{}",
    "granite3.3": "<think>Hm.</think>{}",
    "gpt-oss": "<|channel|>analysis<|message|>Hm.<|end|>"
    "<|start|>assistant<|channel|>final<|message|>{}",
}
PARSERS = {"qwen3.5": "qwen3_coder", "lfm2-style": "lfm2", "sarvam-style": "glm45"}
PARSERS |= {"r1-distill-qwen": "deepseek_v3"}
# These move the system prompt or the tools to the last user turn, where a stream keeps them first.
MOVE_SYSTEM = ("mistral-nemo", "mistral-v0.3")
MOVE_TOOLS = (*MOVE_SYSTEM, "mistral-small3.2")


@pytest.fixture(scope="module", params=TEMPLATES)
def name(request):
    return request.param


@pytest.fixture(scope="module", params=["small", pytest.param("phi3", marks=pytest.mark.slow)])
def folder(request, name, style_folder, tmp_path_factory):
    vocabulary = style_folder("phi3") / "tokenizer.json"
    if request.param == "phi3":
        vocabulary = shared_file("published/tokenizers/phi3/tokenizer.json")
    return save_published(tmp_path_factory.mktemp(name), name, vocabulary)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.load(folder)


@pytest.fixture(scope="module")
def expected(folder):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(folder)
    return lambda messages, **options: reference.apply_chat_template(
        messages, return_dict=False, add_generation_prompt=True, **options
    )


def http(tokenizer, messages, tools=None, **kwargs):
    prompt = tokenizer.chat_template.encode(messages, tools=tools, template_kwargs=kwargs)
    return prompt.token_ids.tolist()


def shown(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=False)


def test_http_equals_transformers(name, tokenizer, expected):
    traits = tokenizer.chat_template.traits
    chats = [[ASKED], [ASKED, *AGAIN]] + [[SYSTEM, ASKED, *AGAIN]] * (name != "gemma2")
    if traits.reasoning_format and traits.reasoning_format.opening == "<think>":
        chats.append([ASKED, say("assistant", "<think>\nHm.\n</think>\n\nDelhi."), AGAIN[1]])
    for chat in chats:
        for kwargs in ({}, {"enable_thinking": False}):
            assert http(tokenizer, chat, **kwargs) == expected(chat, **kwargs)
    if traits.shows_tools:
        called = [SYSTEM, ASKED, calling(PUNE), RESULT]
        for chat in [[SYSTEM, ASKED]] + [called, called + AGAIN] * traits.shows_calls:
            assert http(tokenizer, chat, [WEATHER]) == expected(chat, tools=[WEATHER])


def test_any_clients_history_reaches_the_prompt(tokenizer):
    """Several calls in one message, OpenAI's ids, and tools without their optional fields."""
    ids = ["call_" + letter * 24 for letter in "ab"]
    calls = [
        calling({"city": city})["tool_calls"][0] | {"id": call_id}
        for city, call_id in zip(("Goa", "Agra"), ids, strict=True)
    ]
    results = [say("tool", f"{3 + at}1 degrees", tool_call_id=each) for at, each in enumerate(ids)]
    level = {"type": "object", "properties": {"level": {"enum": [1, 2], "default": 1}}}
    tools = [WEATHER, CLOCK, {"type": "function", "function": {"name": "dim", "parameters": level}}]
    chat = [ASKED, say("assistant", None, tool_calls=calls), *results]
    text = shown(tokenizer, http(tokenizer, chat, tools))
    assert [text.count(part) for part in ("Goa", "Agra", "31 deg", "41 deg")] == [1, 1, 1, 1]
    assert all(part in text for part in ("Today's weather", "clock", "dim"))


def test_the_call_that_a_template_writes_is_read_and_may_be_forced(name, tokenizer):
    template = tokenizer.chat_template
    written = template.render([ASKED, calling(PUNE)], [WEATHER], False)
    plan = plan_reply(tokenizer, tools=[WEATHER, CLOCK], tool_choice="required")
    form = plan.call_format
    assert name not in PARSERS or form == CALL_FORMATS[PARSERS[name]][0]
    head = written[: written.rindex("weather")]
    call = written[head.rindex(form.literals[0] if form.literals else "{") :]
    assert read(plan_reply(tokenizer, tools=[WEATHER]), call)[0] == ("weather", PUNE)

    last = form.literals[-1] if form.closing or isinstance(form.call[-1], str) else "}"
    call = call[: call.rindex(last) + len(last)].replace(', "id": "abcdefghi"', "")
    assert takes(tokenizer, plan.structured_outputs, call)
    if name in ("llama3.1", "llama3.2", "gpt-oss"):  # their histories hold one call to a message
        assert not takes(tokenizer, plan.structured_outputs, call + form.separator + call)


def test_reasoning_is_read_from_where_the_prompt_leaves_it(name, tokenizer):
    reply = REASONED.get(name, "{}")
    options = {"reasoning_parser": "auto", "prompt_token_ids": http(tokenizer, [ASKED])}
    plan = plan_reply(tokenizer, response_format={"type": "json_object"}, **options)
    assert read(plan, reply) == [("Reasoning", "Hm.")] * (reply != "{}") + [("Content", "{}")]
    assert takes(tokenizer, plan.structured_outputs, reply)


@pytest.mark.parametrize("reasoning_parser", [None, "auto"])
@pytest.mark.parametrize("kwargs", [{}, {"enable_thinking": False}])
def test_a_stream_equals_http_turn_after_turn(name, tokenizer, reasoning_parser, kwargs):
    system = None if name in MOVE_SYSTEM else "Be brief."
    stream = ScriptedStream(tokenizer, system, None, kwargs, reasoning_parser)
    thinks = not kwargs or "enable_thinking" not in tokenizer.chat_template.traits.source
    reply = REASONED.get(name, "{}") if thinks else "{}"
    for question in ("what is the capital?", "the weather?", "prices today?"):
        stream.append("user", question)
        assert stream.prompt() == http(tokenizer, stream.messages, **kwargs)
        # SentencePiece's models write the space themselves that their templates put first.
        space = " " * (name in ("llama2", "mistral-v0.3"))
        stream.generate(space + reply.format("The answer"))


def test_a_stream_equals_http_through_calls_and_results(name, tokenizer):
    tools = [WEATHER, CLOCK]
    stream = ScriptedStream(tokenizer, None, tools, {}, "auto")
    form = plan_reply(tokenizer, tools=tools).call_format
    written = tokenizer.chat_template.render([ASKED, calling({}, "clock")], [], False)
    start = written[: written.rindex("clock")].rindex(form.trigger)
    call = written[start:][: end_of_calls(form, written[start:], "clock")]
    thought = REASONED.get(name, "{}").removesuffix("<|channel|>final<|message|>{}")

    def assert_same():
        # An append is tokenised apart from the template's text after it, so compare the text.
        wanted = http(tokenizer, stream.messages, tools)
        assert shown(tokenizer, stream.prompt()) == shown(tokenizer, wanted)

    stream.append("user", "what is the time?")
    for _ in range(2):
        [made] = stream.generate(thought.replace("{}", "") + call)
        stream.append("tool", '{"temp": 31,\n"at": "é"}', made.id)
        assert_same()
    stream.generate(REASONED.get(name, "{}").format("Noon"))
    stream.append("user", "the weather?")
    if name not in MOVE_TOOLS:
        assert_same()


def test_an_appended_history_equals_http(name, tokenizer):
    stream = ScriptedStream(tokenizer, None if name in MOVE_SYSTEM else "Be brief.")
    answers = ["The answer", "the weather"]
    if tokenizer.chat_template.traits.removes_reasoning and name != "gemma4-style":
        answers.append("<think>\nHm.\n</think>\n\nthe prices")
    stream.append("user", "what is the capital?")
    for answer in answers:
        stream.append("assistant", answer)
        stream.append("user", "and today?")
        assert stream.prompt() == http(tokenizer, stream.messages)


def test_a_result_may_follow_a_call_that_was_appended_as_text(tokenizer):
    stream = ScriptedStream(tokenizer, None, [WEATHER])
    stream.append("user", "the weather?")
    stream.append("assistant", "Wait")
    stream.append("tool", RESULT["content"], RESULT["tool_call_id"])
    wanted = shown(tokenizer, http(tokenizer, [ASKED, calling(PUNE), RESULT], [WEATHER]))
    assert shown(tokenizer, stream.prompt()).endswith(wanted[wanted.rindex("temp") - 12 :])


def test_rendering_leaves_the_text_in_no_reference_cycle(tokenizer):
    class Text(str):
        """A string that can be watched."""

    for role in ("user", "assistant"):  # some templates refuse the second
        text = Text("private")
        watched = weakref.ref(text)
        tool = {"type": "function", "function": {**WEATHER["function"], "description": text}}
        gc.disable()
        try:
            with contextlib.suppress(RequestError):
                tokenizer.chat_template.render([say("system", text), say(role, text)], [tool], True)
            del text, tool
            assert watched() is None
        finally:
            gc.enable()
