import json
import random
import shutil

import pytest

from ringserve.errors import RequestError, StartupError
from ringserve.request import SamplingParams
from ringserve.text.cursor import MAX_HELD
from ringserve.text.formats import HERMES
from ringserve.text.replies import check_parsers, plan_reply
from ringserve.text.tokenizer import Tokenizer
from tests.text.styles import CLOCK, WEATHER
from tests.text.walks import read

PUNE = '{"name": "weather", "arguments": {"city": "Pune"}}'
TAGGED = f"<tool_call>\n{PUNE}\n</tool_call>"
BARE = PUNE.replace("arguments", "parameters")
CALLED = ("weather", {"city": "Pune"})


@pytest.fixture
def parse(load):
    def parse(pieces, tool_parser="hermes", **options):
        plan = plan_reply(load("qwen3"), tools=[WEATHER, CLOCK], tool_parser=tool_parser, **options)
        return read(plan, pieces)

    return parse


@pytest.mark.parametrize(
    ("parser", "reply", "events"),
    [
        ("hermes", f"Let me look.\n{TAGGED}\n", [("Content", "Let me look."), CALLED]),
        ("hermes", f"{TAGGED}\n{TAGGED}\nDone", [CALLED, CALLED, ("Content", "Done")]),
        ("hermes", f"<tool_call>{PUNE}", [CALLED]),
        ("hermes", '<tool_call>{"name": "clock"}</tool_call>', [("clock", {})]),
        (
            "hermes",
            TAGGED.replace("Pune", '\\"</tool_call>'),
            [("weather", {"city": '"</tool_call>'})],
        ),
        ("hermes", f"<think>\n{TAGGED}\n</think>\n\n{TAGGED}", [("Reasoning", TAGGED), CALLED]),
        ("hermes", "<think>\n\n</think>\n\nHi", [("Content", "Hi")]),
        ("hermes", "<think>\nCut sh</thi", [("Reasoning", "Cut sh</thi")]),
        ("llama3_json", f"<|python_tag|>{BARE}\n", [CALLED]),
        ("hermes", f"<think>\nI will look.\n{TAGGED}\n", [("Reasoning", "I will look."), CALLED]),
        ("hermes", f"<think>\n{TAGGED} or not", [("Reasoning", f"{TAGGED} or not")]),
        ("hermes", """<tool_call>{'arguments': {'city': 'Pune'}, 'name': 'weather'}""", [CALLED]),
        ("hermes", TAGGED.replace('{"city": "Pune"}', json.dumps('{"city": "Pune"}')), [CALLED]),
        ("hermes", f"{TAGGED}<tool_call>?", [CALLED, ("Content", "<tool_call>?")]),
        ("llama3_json", f"Let me look {{up}}.\n{BARE}", [("Content", "Let me look {up}."), CALLED]),
        ("llama3_json", '{"type": "function", ' + BARE[1:], [CALLED]),
        ("pythonic", "See [1].\n[weather(city='Pune')]", [("Content", "See [1]."), CALLED]),
        ("llama3_json", f" {BARE}; {BARE}", [CALLED, CALLED]),
        ("llama3_json", BARE.replace("Pune", "}"), [("weather", {"city": "}"})]),
    ],
)
def test_replies_are_sorted(parse, parser, reply, events):
    assert parse([reply], parser, reasoning_parser="qwen3") == events
    assert parse(reply, parser, reasoning_parser="qwen3") == events


@pytest.mark.parametrize("parser", ["hermes", "llama3_json"])
@pytest.mark.parametrize(
    "reply",
    [
        " 1 < 2 <tool \n",
        "<thin",
        "Say <think>this</think>",
        *(
            wrapper.format(body)
            for wrapper in ("{}", "a \n<tool_call>{}</tool_call> b")
            for body in (
                PUNE[:-2],
                PUNE.replace("weather", "unknown"),
                PUNE.replace('"Pune"', "NaN"),
                PUNE.replace("Pune", "\\ud800"),
                '{"name": "weather", "arguments": [1]}',
                '{"name": "weather", "age": 3}',
                '{"name": []}',
            )
        ),
    ],
)
def test_what_is_not_a_call_is_content_to_the_letter(parse, parser, reply):
    assert parse(reply, parser, reasoning_parser="qwen3") == [("Content", reply)]


@pytest.mark.parametrize("parser", ["hermes", "llama3_json"])
def test_cutting_a_reply_changes_nothing(parse, parser):
    rng = random.Random(0)
    parts = [
        TAGGED,
        BARE,
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        *'<{}";a\n',
        " " * 5,
    ]
    for _ in range(300):
        reply = "".join(rng.choices(parts, k=6))
        cuts = sorted(rng.choices(range(len(reply)), k=5))
        pieces = [reply[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        options = {"reasoning_parser": "qwen3"}
        assert parse(pieces, parser, **options) == parse([reply], parser, **options)


@pytest.mark.parametrize(("parser", "start"), [("hermes", "<tool_call>"), ("llama3_json", "")])
def test_a_parser_holds_a_bounded_amount(load, parser, start):
    plan = plan_reply(load("qwen3"), tools=[CLOCK], tool_parser=parser)
    for text in (start + '{"name": "clock", "arguments": {"a": "' + "a" * MAX_HELD, " " * 1000):
        [event] = plan.parser().push(text)
        assert len(event.text) > len(text) - 16


def test_calls_can_be_limited_to_one_or_none(parse):
    assert parse([TAGGED * 2], parallel_tool_calls=False) == [CALLED]
    unknown = TAGGED.replace("weather", "unknown")
    for call in (
        TAGGED,
        unknown,
        PUNE,
        f"<tool_response>{PUNE}",
        TAGGED.replace('"Pune"', "?"),
        TAGGED[:40],
    ):
        assert parse(f"Wait.\n{call}", tool_choice="none") == [("Content", "Wait.")]


def test_a_prompt_that_asks_for_hermes_calls_is_parsed_so(load):
    assert plan_reply(load("smol"), tools=[CLOCK], tool_parser="llama3_json").call_format == HERMES


def test_special_tokens_are_kept_only_where_the_tags_are_special(load, style_folder, tmp_path):
    path = shutil.copytree(style_folder("qwen3"), tmp_path / "model") / "tokenizer.json"
    path.write_text(path.read_text().replace('"special": false', '"special": true'))
    for tokenizer, skips in ((load("qwen3"), True), (Tokenizer.load(path.parent), False)):
        params = plan_reply(tokenizer, tools=[CLOCK]).apply(SamplingParams())
        assert params.skip_special_tokens == skips


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [CLOCK] * 2}, "same name"),
        ({"tools": [CLOCK] * 129}, "at most 128"),
        ({"tools": ["SECRET"]}, r"tools\[0\] must be"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "string"}}}]}, "an object"),
        ({"tools": [{"function": {"name": "f", "description": "SECRET" * 50_000}}]}, "bytes"),
        ({"tool_choice": "required"}, "define tools"),
        ({"tools": [CLOCK], "tool_choice": "SECRET"}, "must be"),
        ({"tools": [CLOCK], "tool_choice": {"function": {"name": "SECRET"}}}, "one of the tools"),
        ({"response_format": {"type": "SECRET"}}, "json_object"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "schema must be"),
    ],
)
def test_refusals_name_the_cause_and_not_the_text(load, options, message):
    with pytest.raises(RequestError, match=message) as caught:
        plan_reply(load("mistral"), **options)
    assert "SECRET" not in str(caught.value)


def test_an_unknown_parser_is_refused_by_name():
    with pytest.raises(StartupError, match=r"kimi_k9 .* hermes, lfm2, llama3_json"):
        check_parsers("kimi_k9", None)
