import json
import random
import re

import pytest

from ringserve.errors import RequestError
from ringserve.request import StructuredOutputsParams as Form
from ringserve.text.grammar import TRIAL_FROM, GrammarCompiler
from ringserve.text.lark import MAX_CHOICES
from ringserve.text.replies import Content, Reasoning, ToolCall, plan_reply
from tests.text.styles import CLOCK, WEATHER, say
from tests.text.walks import PADDING, allowed, compiler_for, takes, wander

SCHEMA = {
    "type": "object",
    "properties": {"up": {"type": "boolean"}, "note": {"type": "string", "maxLength": 4}},
    "required": ["up", "note"],
    "additionalProperties": False,
}
FORMS = [
    (Form(json=SCHEMA), lambda text: json.loads(text).keys() == {"up", "note"}),
    (Form(json=json.dumps(SCHEMA)), lambda text: "\n" not in text and json.loads(text)),
    (Form(regex=r"\d{2}/é+"), lambda text: re.fullmatch("[0-9]{2}/é+", text)),
    (Form(choice=["buy", 'a "b"\\', "🙏"]), lambda text: text in ("buy", 'a "b"\\', "🙏")),
    (Form(grammar='start: "a" start? "b"'), lambda text: re.fullmatch("a+b+", text)),
    (Form(grammar='# GBNF\nroot ::= "x" [0-3]'), lambda text: re.fullmatch("x[0-3]", text)),
]


def chain_of_rules(length, depth=0):
    rules = [f"r{index}:{'(' * depth}r{index + 1}{')' * depth}" for index in range(length)]
    return Form(grammar="\n".join(["start:r0", *rules, f'r{length}:"a"']))


def chain_of_references(length):
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return Form(json={"$ref": "#/$defs/0", "$defs": links | {str(length): {}}})


@pytest.mark.parametrize("family", ["smol", "mistral"])
def test_every_walk_has_the_form(load, family):
    tokenizer, rng = load(family), random.Random(0)
    compiler = compiler_for(tokenizer)
    for form, check in FORMS:
        grammar = compiler.compile(form)
        assert len(grammar.mask()) == (tokenizer.vocab_size + PADDING + 31) // 32
        assert all(check(wander(tokenizer, grammar.copy(), rng)) for _ in range(5))


def test_json_allows_little_whitespace_and_no_markers(load):
    tokenizer, form = load("qwen3"), Form(json_object=True)
    assert takes(tokenizer, form, '{"a": [1, 2],"b":{}}')
    for text in ('{"a":  1}', "{} ", "[]", '{"a": "<think>"}', '{"a": 1'):
        assert not takes(tokenizer, form, text)


@pytest.mark.parametrize("stops", [[], [3, 7]])
def test_a_model_may_have_no_stop_token_or_several(load, stops):
    tokenizer = load("llama3")
    grammar = GrammarCompiler(tokenizer, 320, stops).compile(Form(choice=["a"]))
    grammar.accept(tokenizer.encode("a")[0])
    assert grammar.finished
    assert (len(grammar.mask()), allowed(grammar)) == (10, stops)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (Form(), "exactly one"),
        (Form(regex="a", choice=["a"]), "exactly one"),
        (Form(json="{SECRET"), "not valid JSON"),
        (Form(json="[]"), "JSON object"),
        (Form(json={"type": "SECRET"}), "cannot be enforced"),
        (Form(json={"$ref": "#/SECRET"}), r"\$ref"),
        (Form(json={"type": "integer", "minimum": 2, "maximum": 1}), "no value"),
        (Form(json={"const": "\ud800"}), "surrogate"),
        (Form(json={"const": "SECRET" * 100_000}), "at most"),
        (Form(regex="(SECRET"), "regular expression"),
        (Form(choice=[]), "1 to"),
        (Form(choice=[1]), "string"),
        (Form(grammar="start: SECRET"), "not valid"),
        (Form(grammar="root ::= (SECRET"), "GBNF"),
        (Form(grammar="start: " + "(" * 50_000), "cannot be enforced"),
        (Form(json={"const": "SECRET" * TRIAL_FROM, "type": "null"}), "no value"),
        (Form(grammar='root ::= "SECRET"\n' * 2000), "1024 rules"),
        # In process, these two would overflow the stack.
        (chain_of_rules(25_000), "too complex"),
        (chain_of_references(12_000), "too complex"),
        pytest.param(Form(regex="a?" * 100_000), "too complex", marks=pytest.mark.slow),
    ],
)
def test_refusals_name_the_cause_and_not_the_text(load, form, message, capfd):
    with pytest.raises(RequestError, match=message) as caught:
        compiler_for(load("llama3")).compile(form)
    assert "SECRET" not in str(caught.value) + "".join(capfd.readouterr())


def test_the_deepest_grammar_that_gets_no_trial_fits_the_stack(load):
    form = chain_of_rules(275, depth=25)
    assert 0.99 * TRIAL_FROM < len(form.grammar) < TRIAL_FROM
    assert takes(load("llama3"), form, "a")


def test_a_large_grammar_passes_its_trial_and_may_name_tokens(load):
    tokenizer, text = load("qwen3"), "Hello 🙏 world. " * 150
    last = tokenizer.marker_ids["</think>"]
    grammar = f'start: <think> "{text}" <[{last}]>\n#' + "x" * TRIAL_FROM
    assert takes(tokenizer, Form(grammar=grammar), f"<think>{text}</think>")


@pytest.mark.parametrize("family", ["smol", "qwen3", "llama3", "mistral"])
@pytest.mark.parametrize(
    ("options", "names", "most"),
    [
        ({"tool_choice": "required"}, {"weather", "clock"}, 16),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"weather", "clock"}, 1),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, {"weather"}, 1),
    ],
)
def test_forced_calls_always_parse(load, family, options, names, most):
    tokenizer, rng = load(family), random.Random(0)
    plan = plan_reply(tokenizer, tools=[WEATHER, CLOCK], **options)
    grammar = compiler_for(tokenizer).compile(plan.structured_outputs)
    seen = set()
    for _ in range(12):
        parser = plan.parser()
        calls = parser.push(wander(tokenizer, grammar.copy(), rng)) + parser.flush()
        assert 1 <= len(calls) <= most
        for call in calls:
            assert isinstance(call, ToolCall)
            cities = [{"city": "Pune"}, {"city": "Zürich"}]
            assert json.loads(call.arguments) in (cities if call.name == "weather" else [{}])
            seen.add(call.name)
    assert seen == names


def test_with_tools_and_a_format_the_model_calls_or_answers(load):
    tokenizer = load("qwen3")
    plan = plan_reply(tokenizer, tools=[CLOCK], response_format={"type": "json_object"})
    call = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    verdicts = [takes(tokenizer, plan.structured_outputs, text) for text in (call, "{}", "Hi")]
    assert verdicts == [True, True, False]


@pytest.mark.parametrize("family", ["qwen3", "llama3"])  # with tokens for the tags, and without
@pytest.mark.parametrize(("form", "check"), FORMS)
def test_a_grammar_leaves_room_for_reasoning(load, family, form, check):
    tokenizer = load(family)
    answer = wander(tokenizer, compiler_for(tokenizer).compile(form), random.Random(0))
    plan = plan_reply(tokenizer, structured_outputs=form, reasoning_parser="qwen3")
    reply = f"<think>\nIs 1 < 2?\n</think>\n\n{answer}"
    assert takes(tokenizer, plan.structured_outputs, reply)
    assert takes(tokenizer, plan.structured_outputs, answer)
    assert not takes(tokenizer, plan.structured_outputs, "<think>\nhm\n</think>\n\nfree text")
    assert plan.parser().push(reply) == [Reasoning("Is 1 < 2?"), Content(answer)]
    assert check(answer)


def test_the_prompt_may_have_closed_or_opened_the_reasoning(load):
    tokenizer, form = load("qwen3"), Form(choice=["yes"])

    def plan(prompt):
        return plan_reply(
            tokenizer, structured_outputs=form, reasoning_parser="qwen3", prompt_token_ids=prompt
        )

    options = {"template_kwargs": {"enable_thinking": False}}
    closed = plan(tokenizer.chat_template.encode([say("user", "Hi")], **options).token_ids)
    assert closed.structured_outputs == form
    opened = plan(tokenizer.encode("assistant\n<think>\n", allow_markers=True))
    assert takes(tokenizer, opened.structured_outputs, "hm</think>yes")
    assert opened.parser().push("hm</think>yes") == [Reasoning("hm"), Content("yes")]


@pytest.mark.parametrize("count", [2000, MAX_CHOICES])
def test_thousands_of_choices_are_enforced(load, count):
    tokenizer, texts = load("qwen3"), [f"item {index}/(a+)" for index in range(count)]
    for form in (Form(choice=texts), Form(json={"enum": texts})):
        text = wander(tokenizer, compiler_for(tokenizer).compile(form), random.Random(0))
        assert text.strip('"') in texts


@pytest.mark.parametrize("family", ["qwen3", "smol", "llama3"])
def test_where_no_call_is_allowed_the_reply_cannot_start_with_one(load, family):
    tokenizer = load(family)
    form = plan_reply(tokenizer, tools=[CLOCK], tool_choice="none").structured_outputs
    assert takes(tokenizer, form, "It is 1 < 2 {o'clock}.\n")
    assert takes(tokenizer, form, "<think>hm</think>\n\nNoon") == (family == "qwen3")
    assert not any(takes(tokenizer, form, call) for call in ("<tool_call>", '\n{"name"'))


@pytest.mark.parametrize("family", ["qwen3", "smol"])
def test_a_strict_tool_is_held_to_its_schema_when_the_model_chooses(load, family):
    tokenizer = load(family)
    assert plan_reply(tokenizer, tools=[WEATHER]).structured_outputs is None
    strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    form = plan_reply(tokenizer, tools=[strict]).structured_outputs
    call = '<tool_call>\n{"name": "weather", "arguments": {"%s": "Pune"}}\n</tool_call>'
    assert takes(tokenizer, form, call % "city") and takes(tokenizer, form, "It is sunny.")
    assert not takes(tokenizer, form, call % "town")
    assert takes(tokenizer, form, "Let me look.\n" + call % "city")
    assert takes(tokenizer, form, "Let me look.\n" + call % "town") == (family == "smol")


def test_thousands_of_rules_may_be_live_at_once(load):
    tokenizer = load("qwen3")
    form = Form(grammar="start: " + " | ".join(f'"a" "{index}."' for index in range(2500)))
    assert takes(tokenizer, form, "a2499.")
