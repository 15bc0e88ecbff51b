"""Every format of calls and of reasoning, through its parser and its grammar."""

import contextlib
import json
import random

import jsonschema
import pytest

from ringserve.errors import RequestError
from ringserve.text.formats import CALL_FORMATS, pieces
from ringserve.text.replies import CallArguments, CallStart, Content, plan_reply
from ringserve.text.tokenizer import Tokenizer
from tests.text.styles import CLOCK, calling, say
from tests.text.walks import compiler_for, read, takes, wander

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "hot": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
ARGUMENTS = {"city": 'Pune "W"\n<b>', "days": 3, "hot": True, "tags": ["a", "é"], "zip": "411001"}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALL = f'{{"name": "trip", "arguments": {JSON}}}'
BARE_VALUES = {**ARGUMENTS, "hot": "true", "tags": '["a", "é"]'}
REPLIES = {
    "hermes": f"<tool_call>\n{CALL}\n</tool_call>",
    "llama3_json": CALL.replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS] [{CALL}]",
    "granite": f"<|tool_call|>[{CALL}]",
    "phi4_mini_json": f"functools[{CALL}]",
    "pythonic": "[trip({})]".format(
        ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in ARGUMENTS.items())
    ),
    "qwen3_coder": "<tool_call>\n<function=trip>\n{}</function>\n</tool_call>".format(
        "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in BARE_VALUES.items())
    ),
    "glm45": "<tool_call>trip\n{}</tool_call>".format(
        "".join(
            f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>\n" for k, v in BARE_VALUES.items()
        )
    ),
    "gemma4": "<|tool_call>call:trip{city:'Pune \"W\"\n<b>',days:3,hot:true,tags:['a','é'],"
    "zip:'411001'}<tool_call|>".replace("'", '<|"|>'),
    "deepseek_v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>trip\n"
    f"```json\n{JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>trip<｜tool▁sep｜>{JSON}"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "openai": f"<|channel|>commentary to=functions.trip <|constrain|>json<|message|>{JSON}",
}
REPLIES["lfm2"] = f"<|tool_call_start|>{REPLIES['pythonic']}<|tool_call_end|>"
VARIANTS = [
    ("mistral", f"[TOOL_CALLS]trip[ARGS]{JSON}"),
    ("mistral", f"[TOOL_CALLS]trip[CALL_ID]a1b2c3d4e[ARGS]{JSON}"),
    ("mistral", f'[TOOL_CALLS][{CALL[:-1]}, "id": "a1b2c3d4e"}}]'),
    (
        "granite",
        f'<tool_call> [{{"arguments": {json.dumps(ARGUMENTS, indent=4)}, "name": "trip"}}]',
    ),
    ("phi4_mini_json", f"<|tool_call|>[{CALL}]<|/tool_call|>"),
    ("pythonic", f"[trip({', '.join(f'{k} = {v!r}' for k, v in ARGUMENTS.items())})]"),
    ("qwen3_xml", REPLIES["qwen3_coder"].replace("true", "True")),
    ("glm47", REPLIES["glm45"].replace(">\n<", "><").replace("trip\n", "trip")),
    ("openai", f" to=functions.trip<|channel|>commentary json<|message|>{JSON}"),
]
# It shows tools and calls in no known way, so that a parser's name decides.
OPAQUE = (
    "{{ tools }}{% for m in messages %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}{% endfor %}"
)


def tool(properties, name="trip", **schema):
    parameters = {"type": "object", "properties": properties, **schema}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool(PROPERTIES, required=["city"]), CLOCK]


@pytest.fixture(scope="module")
def opaque(style_folder):
    return Tokenizer.load(style_folder("qwen3"), OPAQUE)


def test_every_format_has_an_example():
    assert {frozenset(CALL_FORMATS[name]) for name in REPLIES} == set(
        map(frozenset, CALL_FORMATS.values())
    )


@pytest.mark.parametrize(("parser", "reply"), [*REPLIES.items(), *VARIANTS])
def test_a_call_is_read_after_prose_and_streams(opaque, parser, reply):
    plan = plan_reply(opaque, tools=TOOLS, tool_parser=parser)
    text = f"One moment.\n{reply}"
    assert (
        read(plan, [text]) == read(plan, text) == [("Content", "One moment."), ("trip", ARGUMENTS)]
    )

    streaming = plan_reply(opaque, tools=TOOLS, tool_parser=parser, stream_calls=True).parser()
    events = [event for character in reply for event in streaming.push(character)]
    start, *parts, call = events + streaming.flush()
    assert start == CallStart(call.id, "trip")
    assert "".join(part.text for part in parts) == call.arguments
    assert len(parts) > 10 or reply.index("trip") > reply.index("Pune")


@pytest.mark.parametrize(("parser", "reply"), REPLIES.items())
def test_a_cut_call_is_never_content(opaque, parser, reply):
    for choice, shortest in (("required", 0), ("auto", 9)):
        plan = plan_reply(opaque, tools=TOOLS, tool_parser=parser, tool_choice=choice)
        for length in range(shortest, len(reply), 2):
            assert read(plan, [reply[:length]], cut=True) in ([], [("trip", ARGUMENTS)])


@pytest.mark.parametrize(("parser", "reply"), REPLIES.items())
def test_the_grammar_takes_what_models_write(opaque, parser, reply):
    plan = plan_reply(opaque, tools=TOOLS, tool_parser=parser, tool_choice="required")
    assert takes(opaque, plan.structured_outputs, reply)
    assert not takes(opaque, plan.structured_outputs, reply.replace("3", "x"))


def test_the_grammar_of_python_calls_takes_pythons_own_scalars(opaque):
    plan = plan_reply(opaque, tools=TOOLS, tool_parser="lfm2", tool_choice="required")
    reply = r"<|tool_call_start|>[trip(city='Pune\'s', hot=True, zip=None)]<|tool_call_end|>"
    assert takes(opaque, plan.structured_outputs, reply)
    assert read(plan, reply) == [("trip", {"city": "Pune's", "hot": True, "zip": None})]
    assert not takes(opaque, plan.structured_outputs, reply.replace("True", "'True'"))


@pytest.mark.parametrize("parser", REPLIES)
def test_whatever_the_grammar_forces_is_read_and_valid(opaque, parser):
    properties = {
        "unit": {"$ref": "#/$defs/unit"},
        "my code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "n": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
        "path": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
        "at": {
            "type": "object",
            "properties": {"x": {"const": "é"}},
            "additionalProperties": False,
        },
    }
    definitions = {"$defs": {"unit": {"enum": ["C", "10", "null"]}}}
    tools = [tool(properties, required=["n"], **definitions), tool({}, "trip2"), CLOCK]
    plan = plan_reply(opaque, tools=tools, tool_parser=parser, tool_choice="required")
    grammar, rng = compiler_for(opaque).compile(plan.structured_outputs), random.Random(0)
    calls = [call for _ in range(10) for call in read(plan, [wander(opaque, grammar.copy(), rng)])]
    assert {name for name, _ in calls} == {"trip", "trip2", "clock"}
    validator = jsonschema.Draft202012Validator(tools[0]["function"]["parameters"])
    assert all(validator.is_valid(got) if name == "trip" else got == {} for name, got in calls)


def test_a_streamed_call_that_goes_wrong_leaves_no_markup(opaque):
    parser = plan_reply(opaque, tools=TOOLS, tool_parser="hermes", stream_calls=True).parser()
    _, *rest = parser.push(REPLIES["hermes"].replace("3", "three") + "\nSorry.") + parser.flush()
    assert rest == [CallArguments(JSON[: JSON.index("3")]), Content("Sorry.")]


def test_an_unnamed_format_is_derived_from_the_template(style_folder):
    source = (
        "{{ tools }}{% for m in messages %}<turn>{{ m.content }}{% if m.tool_calls %}<CALLS>"
        "{% for c in m.tool_calls %}<f {{ c.function.name }}>{{ c.function.arguments | tojson }}"
        "</f>{% endfor %}</CALLS>{% endif %}</turn>{% endfor %}"
    )
    tokenizer = Tokenizer.load(style_folder("qwen3"), source)
    reply = f"<CALLS><f trip>{JSON}</f><f clock>{{}}</f></CALLS>"
    plan = plan_reply(tokenizer, tools=TOOLS, tool_choice="required")
    assert read(plan, reply) == [("trip", ARGUMENTS), ("clock", {})]
    assert takes(tokenizer, plan.structured_outputs, reply)


def test_a_template_that_writes_calls_only_beside_null_content_keeps_its_format(style_folder):
    branch = "{% if m.content is none %}" + REPLIES["deepseek_v3"] + "{% endif %}"
    source = "{% for m in messages %}{{ m.content }}" + branch + "{% endfor %}"
    tokenizer = Tokenizer.load(style_folder("qwen3"), source)
    history = [say("user", "Go"), calling(ARGUMENTS, "trip")]
    assert tokenizer.chat_template.render(history, [], False) == "Go" + REPLIES["deepseek_v3"]
    assert read(plan_reply(tokenizer, tools=TOOLS), REPLIES["deepseek_v3"]) == [("trip", ARGUMENTS)]


def test_calls_in_an_unknown_format_need_a_parser_or_a_grammar(opaque):
    with pytest.raises(RequestError, match="--tool-call-parser"):
        plan_reply(opaque, tools=TOOLS)
    plan = plan_reply(opaque, tools=TOOLS, tool_choice="required")
    assert takes(opaque, plan.structured_outputs, REPLIES["llama3_json"])


@pytest.mark.parametrize(
    ("parser", "reply"),
    [
        ("deepseek_r1", "<think>\nIs 1 < 2?\n</think>\n\nYes"),
        ("glm45", "\n<think>Is 1 < 2?</think>\nYes"),
        ("mistral", "[THINK]Is 1 < 2?[/THINK]Yes"),
        ("gemma4", "<|channel>thought\nIs 1 < 2?\n<channel|>Yes"),
        ("granite", "<think>Is 1 < 2?</think><response>Yes</response>"),
        ("granite", "Here is my thought process:\nIs 1 < 2?\n\nHere is my response: Yes"),
        (
            "openai_gptoss",
            "<|channel|>analysis<|message|>Is 1 < 2?<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Yes",
        ),
    ],
)
def test_reasoning_is_told_from_the_answer(opaque, parser, reply):
    prompt = opaque.chat_template.encode([say("user", "Hi")]).token_ids
    options = {"reasoning_parser": parser, "prompt_token_ids": prompt}
    wanted = [("Reasoning", "Is 1 < 2?"), ("Content", "Yes")]
    plan = plan_reply(opaque, **options)
    assert read(plan, [reply]) == read(plan, reply) == wanted


def test_a_call_that_a_thought_only_begins_does_not_hide_the_answer(opaque):
    plan = plan_reply(opaque, tools=TOOLS, tool_parser="qwen3_coder", reasoning_parser="qwen3")
    thought = (
        "I would write <tool_call>\n<function=trip>\n<parameter=city> and then the city's name."
    )
    reply = f"<think>{thought}</think>{REPLIES['qwen3_coder']}"
    assert read(plan, reply) == [("Reasoning", thought), ("trip", ARGUMENTS)]


@pytest.mark.parametrize("parser", REPLIES)
def test_damaged_replies_are_read_alike_however_they_arrive(opaque, parser):
    rng, whole = random.Random(0), REPLIES[parser]
    scraps = [*"<>{}[]()\"'\\,:= \n", "<think>", "</think>", "\\ud800", whole]
    for _ in range(40):
        reply = whole
        for _ in range(rng.randint(1, 3)):
            at = rng.choice([0, rng.randrange(len(reply) + 1)])
            reply = reply[:at] + rng.choice(scraps) + reply[at + rng.choice([0, 1, 30]) :]
        options = {"tool_choice": rng.choice(["auto", "none"]), "reasoning_parser": "qwen3"}
        plan, cut = (
            plan_reply(opaque, tools=TOOLS, tool_parser=parser, **options),
            rng.random() < 0.3,
        )
        assert read(plan, [reply], cut) == read(plan, reply, cut)


@pytest.mark.parametrize("parser", ["hermes", "glm45", "gemma4", "pythonic"])
def test_any_schema_gives_a_grammar_or_a_refusal(opaque, parser):
    rng = random.Random(0)
    keys = [
        "type",
        "properties",
        "required",
        "items",
        "anyOf",
        "allOf",
        "enum",
        "const",
        "$ref",
        "propertyNames",
        "pattern",
        "x",
    ]
    leaves = [
        None,
        True,
        False,
        1,
        "a",
        "string",
        "object",
        "array",
        "#",
        "#/properties/a/x",
        [],
        {},
    ]

    def value(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice(leaves)
        if rng.random() < 0.2:
            return [value(depth - 1) for _ in range(2)]
        return {key: value(depth - 1) for key in rng.sample(keys, 2)}

    for _ in range(300):
        tools = [tool({"a": value(3)})]
        read(
            plan_reply(opaque, tools=tools, tool_parser=parser),
            [REPLIES[parser].replace("zip", "a")],
        )
        with contextlib.suppress(RequestError):
            plan_reply(opaque, tools=tools, tool_parser=parser, tool_choice="required")


def test_nested_unions_cannot_multiply_a_grammar(opaque):
    schema = {"type": "string"}
    for _ in range(7):
        schema = {"type": "object", "properties": {"a": schema}, "anyOf": [{}] * 50}
    with pytest.raises(RequestError, match="Tool trip takes the grammar beyond"):
        plan_reply(
            opaque, tools=[tool({"a": schema})], tool_parser="gemma4", tool_choice="required"
        )


def test_no_tools_name_is_kept_in_a_cache(opaque):
    plan_reply(opaque, tools=TOOLS, tool_parser="glm45", tool_choice="required")
    before = pieces.cache_info().currsize
    plan_reply(opaque, tools=[tool({}, "SECRET")], tool_parser="glm45", tool_choice="required")
    assert pieces.cache_info().currsize == before
