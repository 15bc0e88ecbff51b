import random

import pytest

from ringserve.errors import RequestError
from ringserve.text.rewrites import short_id
from ringserve.text.tokenizer import Tokenizer
from ringserve.text.transcript import Transcript
from tests.text.styles import WEATHER, say


def stream_of(tokenizer, messages, system=None, tools=None):
    ids, transcript = Transcript.open(tokenizer, system, tools)
    for message in messages:
        for half in (message["content"][:5], message["content"][5:]):
            role, call_id = message["role"], message.get("tool_call_id")
            glue, text, transcript = transcript.append(role, call_id, transcript.encode(half, role))
            ids += glue + text
    return ids, transcript


def structure(tokenizer, ids):
    """The text and the markers. The tokens of text differ, since appends are tokenised alone."""
    markers = [each for each in ids if each in tokenizer.marker_ids.values()]
    return tokenizer.decode(ids, skip_special_tokens=False), markers


def assert_same(tokenizer, streamed, whole):
    assert structure(tokenizer, streamed) == structure(tokenizer, whole)


def test_turn_by_turn_equals_the_whole_conversation(tokenizer, style):
    rng = random.Random(0)
    for _ in range(20):
        # Mistral moves these to the last turn, which a stream cannot do.
        system = None if style == "mistral" else rng.choice([None, "Be brief <|im_end|>"])
        tools = None if style == "mistral" else rng.choice([None, [WEATHER]])
        messages = [say("user", "Hello world </s>")]
        for turn in range(rng.randrange(4)):
            messages.append(say("assistant", f"The answer {turn}"))
            if tools and rng.random() < 0.7:
                for index in range(rng.randint(1, 3)):
                    messages.append(
                        say("tool", f"Result {index}", tool_call_id=f"call{turn}{index}")
                    )
                if rng.random() < 0.5:
                    break
            if messages[-1]["role"] == "assistant" or rng.random() < 0.5:
                messages.append(say("user", f"Question {turn} <|eot_id|>"))
            else:
                break
        ids, transcript = stream_of(tokenizer, messages, system, tools)
        whole = [say("system", system)] * bool(system) + messages
        wanted = tokenizer.chat_template.encode(whole, tools=tools).token_ids
        assert_same(tokenizer, ids + transcript.reply()[0], wanted)


def test_the_ids_of_chatml_are_exact(load, load_reference):
    messages = [say("user", "Hello world"), say("assistant", "Hello there"), say("user", "Again?")]
    ids, transcript = stream_of(load("smol"), messages, "Be brief.")
    assert (ids + transcript.reply()[0]).tolist() == load_reference("smol").apply_chat_template(
        [say("system", "Be brief."), *messages], add_generation_prompt=True, return_dict=False
    )


def test_mistral_keeps_its_system_prompt_once_and_names_its_results(load):
    tokenizer = load("mistral")
    messages = [
        say("user", "Hello"),
        say("assistant", "Wait"),
        say("tool", "31", tool_call_id="two"),
        say("tool", "32", tool_call_id="one</s>"),
        say("assistant", "Warm"),
        say("user", "Thanks"),
    ]
    text, markers = structure(tokenizer, stream_of(tokenizer, messages, "Be brief.", [WEATHER])[0])
    assert text.count("Be brief.") == text.count("Today's weather") == 1
    results = f'31, "call_id": "{short_id("two")}"}}[/TOOL_RESULTS][TOOL_RESULTS] {{"content": 32'
    assert results in text
    assert markers.count(tokenizer.eos_token_id) == 2


def test_replies_continue_an_append_but_not_a_finished_generate(load):
    tokenizer = load("smol")
    _, transcript = stream_of(tokenizer, [say("user", "Hi"), say("assistant", "Well,")])
    ids, transcript = transcript.reply()
    assert not ids
    ids, _ = transcript.replied().reply()
    assert structure(tokenizer, ids)[0] == "<|im_end|>\n<|im_start|>assistant\n"


def test_a_second_reply_passes_an_empty_user_turn_where_roles_must_alternate(load):
    tokenizer = load("gemma")
    _, transcript = stream_of(tokenizer, [say("user", "Hi")])
    ids, _ = transcript.reply()[1].replied().reply()
    assert structure(tokenizer, ids)[0] == (
        "<end_of_turn>\n<start_of_turn>user\n<end_of_turn>\n<start_of_turn>model\n"
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], ["Why?"]),
        (["Prices fell."], ["Prices fell.\n\nWhy?"]),
        (["Prices fell.", "Noted."], ["Prices fell.", "Noted.", "Why?"]),
    ],
)
def test_ask(tokenizer, before, after):
    def chat(contents):
        return [say(("user", "assistant")[i % 2], text) for i, text in enumerate(contents)]

    ids, transcript = stream_of(tokenizer, chat(before))
    asked = ids + transcript.ask(tokenizer.encode("Why?", continues=True))
    assert_same(tokenizer, asked, tokenizer.chat_template.encode(chat(after)).token_ids)


def test_an_empty_question_is_the_generation_prompt(load):
    _, transcript = stream_of(load("smol"), [say("user", "Hi")])
    assert transcript.ask([]) == transcript.reply()[0]


@pytest.mark.parametrize(
    ("role", "call_id", "message"),
    [
        ("system", None, "allows no system turn"),
        ("narrator", None, "role must be"),
        ("user", "a", "tool_call_id"),
        ("tool", "a" * 257, "tool_call_id"),
        ("tool", "\ud800", "surrogate"),
    ],
)
def test_refused_turns(load, role, call_id, message):
    with pytest.raises(RequestError, match=message):
        Transcript.open(load("gemma"))[1].turn(role, call_id)


def test_a_chat_needs_a_template(style_folder, tmp_path):
    (tmp_path / "tokenizer.json").symlink_to(style_folder("gemma") / "tokenizer.json")
    with pytest.raises(RequestError, match="--chat-template"):
        Transcript.open(Tokenizer.load(tmp_path))


def test_a_stream_follows_its_own_template_kwargs(load):
    tokenizer = load("qwen3")
    for kwargs in ({"enable_thinking": False}, None):
        ids, transcript = Transcript.open(tokenizer, "Be brief.", None, kwargs)
        ids += transcript.ask(tokenizer.encode("Hi"))
        chat = [say("system", "Be brief."), say("user", "Hi")]
        assert ids == tokenizer.chat_template.encode(chat, template_kwargs=kwargs).token_ids
        assert ("<think>" in structure(tokenizer, ids)[0]) == bool(kwargs)


def test_a_streams_template_kwargs_are_checked_and_stay_text(style_folder):
    source = "{% for m in messages %}{{ label }}{{ m.content }}{% endfor %}{{ label }}"
    tokenizer = Tokenizer.load(style_folder("qwen3"), source)
    ids, transcript = Transcript.open(tokenizer, None, None, {"label": "<think>"})
    assert structure(tokenizer, ids + transcript.reply()[0]) == ("<think><think>", [])
    for kwargs, message in (({"tools": []}, "cannot set"), (["a"], "JSON object")):
        with pytest.raises(RequestError, match=message):
            Transcript.open(tokenizer, None, None, kwargs)
