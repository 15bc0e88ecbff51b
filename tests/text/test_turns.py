import pytest

from ringserve.text.tokenizer import Tokenizer
from tests.text.chats import ScriptedStream
from tests.text.styles import CLOCK, say

THOUGHT = "<think>\nThe user asks.\n</think>\n\n"
CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
# Results are quoted and named after their tool, and a call ends with a tag of its own.
NAMING = (
    "{{ tools }}{% set last = namespace(name='') %}{% for m in messages %}<|im_start|>"
    "{% if m.tool_calls %}{% set last.name = m.tool_calls[0].function.name %}"
    "<tool_call>{{ m.tool_calls[0].function | tojson }}</tool_call>[called]"
    "{% elif m.role == 'tool' %}{{ last.name }}: {{ m.content | tojson }}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)


def asked(tokenizer, **options):
    stream = ScriptedStream(tokenizer, **options)
    stream.append("user", "Hello")
    return stream


@pytest.mark.parametrize("parser", [None, "qwen3"])
@pytest.mark.parametrize("reply", [THOUGHT + "Hi", "<think>\nCut short"])
def test_the_next_turn_drops_the_reasoning(load, parser, reply):
    stream = asked(load("qwen3"), parser=parser)
    stream.generate(reply)
    stream.append("user", "Again")
    chat = [say("user", "Hello"), say("assistant", "Hi" * ("Hi" in reply)), say("user", "Again")]
    assert stream.prompt() == load("qwen3").chat_template.encode(chat).token_ids.tolist()


def test_a_plain_reply_is_not_computed_again(load):
    for family in ("qwen3", "llama3"):
        stream = asked(load(family))
        stream.generate("Hello world")
        assert stream.append("user", "Again") == 0


def test_reasoning_beyond_the_reach_stays_and_is_closed(load):
    stream = asked(load("qwen3"), reach=12)
    stream.generate("<think>\nThe user asks and the assistant answers, and so on and on")
    stream.rewind(2)
    assert stream.append("user", "Again") == 0
    assert stream.text().count("<think>") == stream.text().count("</think><|im_end|>") == 1


@pytest.mark.parametrize("parser", [None, "qwen3"])
def test_a_rewind_never_stops_inside_reasoning(load, parser):
    tokenizer = load("qwen3")
    for count in range(1, len(tokenizer.encode_rendered(THOUGHT + "Hello world")) + 1):
        stream = asked(tokenizer, parser=parser)
        stream.generate(THOUGHT + "Hello world")
        stream.rewind(count)
        kept = stream.text().rpartition("assistant\n")[2]
        assert kept == "" or kept.startswith(THOUGHT.rstrip())
        stream.append("user", "Again")
        assert f"assistant\n{kept[len(THOUGHT) :]}<|im_end|>" in stream.text()


@pytest.mark.parametrize("reach", [0, 4096])
def test_a_result_is_quoted_and_named_as_the_template_does(style_folder, reach):
    other = {"function": {"name": "other"}}
    stream = asked(Tokenizer.load(style_folder("qwen3"), NAMING), tools=[other, CLOCK], reach=reach)
    [call] = stream.generate(CALL)
    for part in ('{"temp"', ": 31}\n"):
        stream.append("tool", part, call.id)
    assert stream.text().endswith('</tool_call>[called]<|im_start|>clock: "{\\"temp\\": 31}\\n')


@pytest.mark.parametrize("text", ["the weather today", "日本語" * 20, "🙏", " Hello", "\nthe"])
def test_the_templates_space_joins_the_first_word(load, text):
    tokenizer = load("mistral")
    stream = ScriptedStream(tokenizer)
    for _ in range(2):
        stream.append("user", text)
        assert stream.prompt() == tokenizer.chat_template.encode(stream.messages).token_ids.tolist()
        stream.generate(" Hello")


def test_the_system_prompt_may_change_the_glue(style_folder):
    source = (
        "{% for m in messages %}{{ m.content }}|{% endfor %}"
        "{{ 'quick' if '/no_think' in messages[0].content }}"
    )
    stream = asked(Tokenizer.load(style_folder("qwen3"), source), system="/no_think")
    assert stream.tokenizer.decode(stream.prompt()) == "/no_think|Hello|quick"
