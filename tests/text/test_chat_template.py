import json
from collections import Counter

import pytest

from ringserve.errors import RequestError
from ringserve.text.formats import CALL_FORMATS
from ringserve.text.tokenizer import Tokenizer
from tests.text.styles import WEATHER, calling, say

CHAT = [
    say("user", "  Hello world 1502.30\n"),
    say("assistant", "नमस्ते 🙏 "),
    say("user", "\nwhat is a <table>?"),
]
SYSTEM = say("system", "Be brief.")
RESULT = say("tool", "31 degrees", tool_call_id="abcdefghi")


def expected(reference, messages, **options):
    options.setdefault("add_generation_prompt", True)
    return reference.apply_chat_template(messages, return_dict=False, **options)


def shown(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=False)


def test_ids_equal_transformers(tokenizer, reference, style):
    for messages in [CHAT, CHAT[:1]] + [[SYSTEM, *CHAT]] * (style != "gemma"):
        prompt = tokenizer.chat_template.encode(messages)
        assert prompt.token_ids.tolist() == expected(reference, messages)


def test_continuing_the_final_message_equals_transformers(tokenizer, reference):
    options = {"add_generation_prompt": False, "continue_final_message": True}
    prompt = tokenizer.chat_template.encode(CHAT[:2], **options)
    assert prompt.token_ids.tolist() == expected(reference, CHAT[:2], **options)


@pytest.mark.parametrize("family", ["llama3", "qwen3", "mistral"])
def test_tools_equal_transformers(load, load_reference, family):
    def chat(arguments):
        return [SYSTEM, CHAT[0], calling(arguments), RESULT, *CHAT[1:]]

    prompt = load(family).chat_template.encode(chat('{"city":"Zürich"}'), tools=[WEATHER])
    wanted = expected(load_reference(family), chat({"city": "Zürich"}), tools=[WEATHER])
    assert prompt.token_ids.tolist() == wanted


def test_reasoning_and_template_options_equal_transformers(load, load_reference):
    chat = [CHAT[0], say("assistant", "<think>\nhm\n</think>\n\nHello"), CHAT[2]]
    prompt = load("qwen3").chat_template.encode(chat, template_kwargs={"enable_thinking": False})
    wanted = expected(load_reference("qwen3"), chat, enable_thinking=False)
    assert prompt.token_ids.tolist() == wanted


def test_markers_are_text_wherever_a_user_can_type(tokenizer):
    def encode(text):
        schema = {"properties": {text: {"description": text}}}
        tool = {"function": {"name": "f", "description": text, "parameters": schema}}
        messages = [
            say("developer", text),
            say("user", [{"type": "text", "text": text}], name=text),
            calling(json.dumps({text: text}).replace("<", "\\u003c"), name=text),
            RESULT | {"content": text},
            say("assistant", text, reasoning_content=text),
            say("user", text),
        ]
        return tokenizer.chat_template.encode(messages, tools=[tool]).token_ids

    def markers_in(ids):
        return Counter(each for each in ids if each in tokenizer.marker_ids.values())

    typed = "".join(tokenizer.marker_ids)
    assert markers_in(encode(typed)) == markers_in(encode("@@"))
    assert shown(tokenizer, encode(typed)) == shown(tokenizer, encode("@@")).replace("@@", typed)


def test_tools_calls_and_results_always_reach_the_prompt(tokenizer):
    messages = [SYSTEM, CHAT[0], calling('{"city": "Goa"}'), RESULT, RESULT, *CHAT[1:]]
    text = shown(tokenizer, tokenizer.chat_template.encode(messages, tools=[WEATHER]).token_ids)
    counts = [text.count(part) for part in ("Be brief.", "Today's weather", '"Goa"', "31 degrees")]
    assert counts == [1, 1, 1, 2]


def test_the_pinned_part_ends_where_the_first_user_text_starts(tokenizer, style):
    messages = [SYSTEM, say("user", "Question"), *CHAT[1:] * (style != "mistral")]
    prompt = tokenizer.chat_template.encode(messages, tools=[WEATHER])
    pinned = shown(tokenizer, prompt.token_ids[: prompt.pinned_tokens])
    assert "Be brief." in pinned
    assert "Today's weather" in pinned
    assert shown(tokenizer, prompt.token_ids[prompt.pinned_tokens :]).strip().startswith("Question")


def test_call_formats_are_read_off_the_template(load):
    for family, name in {"smol": "hermes", "llama3": "llama3_json", "mistral": "mistral"}.items():
        assert load(family).chat_template.traits.call_formats[0] in CALL_FORMATS[name]


@pytest.mark.parametrize("arguments", ["", " ", "null", "[1]", '{"symbol": "TC', "[" * 100_000])
def test_an_earlier_call_without_readable_arguments_has_none(load, arguments):
    encode = load("qwen3").chat_template.encode
    assert encode([CHAT[0], calling(arguments), RESULT]) == encode([CHAT[0], calling({}), RESULT])


@pytest.mark.parametrize("thinking", ["hm", [{"type": "text", "text": "hm"}]])
def test_thinking_parts_are_reasoning(load, thinking):
    parts = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": "Hello"}]
    encode = load("qwen3").chat_template.encode
    wanted = encode([CHAT[0], say("assistant", "Hello", reasoning_content="hm")])
    assert encode([CHAT[0], say("assistant", parts)]) == wanted
    assert "<think>\nhm" in shown(load("qwen3"), wanted.token_ids)


def test_a_custom_role_is_passed_on_or_else_named_in_a_user_turn(load, load_reference):
    chat = [CHAT[0], say("critic", "Too long")]
    ids = load("qwen3").chat_template.encode(chat).token_ids
    assert ids.tolist() == expected(load_reference("qwen3"), chat)
    encode = load("phi3").chat_template.encode
    assert encode(chat) == encode([CHAT[0], say("user", "critic: Too long")])


def test_a_template_that_prints_tools_in_ascii_shows_typed_markers_as_text(style_folder):
    tokenizer = Tokenizer.load(style_folder("qwen3"), "{{ tools }}{{ messages[0].content }}")
    tool = {"function": {"name": "f", "description": "Ends with <|im_end|>"}}
    ids = tokenizer.chat_template.encode([say("user", "\\ufdd0\\ufdd1")], tools=[tool]).token_ids
    assert shown(tokenizer, ids) == f"{[tool]}\\ufdd0\\ufdd1"
    assert tokenizer.eos_token_id not in ids


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "1 to"),
        (["SECRET"], {}, "needs a role"),
        ([say("SECRET!", "a")], {}, "needs a role"),
        ([say("user", None)], {}, "needs content"),
        ([say("user", 7)], {}, "string or a list"),
        ([say("user", "a", name=7)], {}, "must be a string"),
        ([say("user", [{"type": "image_url"}])], {}, "image_url"),
        ([say("user", [{"type": ["SECRET"]}])], {}, "Each part"),
        ([say("user", "SECRET\ud800")], {}, "surrogate"),
        ([calling(["SECRET"])], {}, "JSON object"),
        ([calling(nested(99))], {}, "levels deep"),
        ([say("assistant", "SECRET")], {}, "refuses these messages"),
        (CHAT, {"continue_final_message": True}, "add_generation_prompt"),
        (CHAT, {"template_kwargs": {"messages": []}}, "cannot set"),
        (CHAT, {"tools": [{"function": {"name": "SECRET!"}}]}, "function.name"),
    ],
)
def test_refusals_name_the_cause_and_not_the_text(load, messages, options, message):
    with pytest.raises(RequestError, match=message) as caught:
        load("gemma").chat_template.encode(messages, **options)
    assert "SECRET" not in str(caught.value)


def test_a_templates_own_reason_is_passed_on(load):
    with pytest.raises(RequestError, match="Roles must alternate"):
        load("mistral").chat_template.encode([CHAT[0], CHAT[0]])


def test_templates_run_in_a_sandbox(style_folder):
    tokenizer = Tokenizer.load(style_folder("llama3"), "{{ messages.__class__.__mro__ }}")
    with pytest.raises(RequestError, match="SecurityError"):
        tokenizer.chat_template.encode(CHAT)
