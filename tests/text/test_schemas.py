"""Schemas as pydantic and zod write them."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import re
from typing import Annotated, Literal

import pydantic
import pytest

from ringserve.errors import RequestError
from ringserve.request import StructuredOutputsParams as Form
from ringserve.text.replies import plan_reply
from tests.text.walks import compiler_for, takes, wander

DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"  # as pydantic 2.12 writes it
UNIT = enum.Enum("Unit", {"C": "C", "F": "F"})


def string(**keywords):
    return {"type": "string", **keywords}


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"const": 1}}


def forcing(tokenizer, field):
    parameters = {"properties": {"value": field}, "required": ["value"]}
    tool = {"function": {"name": "order", "parameters": parameters}}
    return plan_reply(tokenizer, tools=[tool], tool_choice="required")


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (record(string()), {"any key": 1}, {"a": 2}),
        (record(string(enum=["a", "b"])), {"b": 1}, {"c": 1}),
        (record(string(pattern="^a+$")), {"aa": 1}, {"b": 1}),
        (record({"minLength": 2}), {"ab": 1}, {"a": 1}),
        (string(pattern=DECIMAL), "-1.50", "-."),
        (string(pattern=r"^(?=.*\d).{4,}$"), "abc1", "abcd"),
        (string(pattern=r"^[^()[\]]{[^]$"), "a{\n", "[{a"),
        (string(format="cuid2", pattern="^[0-9a-z]+$"), "a1", "A"),
        (string(format="password"), "a", 1),
        ({"anyOf": [{"not": {}}, string()]}, "a", 1),
        (string(nullable=True), None, 1),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 3e38}, 1.5, "a"),
        ({"type": "number", "exclusiveMinimum": 5e-324}, 0.5, 0),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**62, 2**63),
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
    ],
)
def test_what_can_be_restated_is_enforced_in_full(load, schema, valid, invalid):
    tokenizer, form = load("qwen3"), Form(json=schema)
    assert plan_reply(tokenizer, structured_outputs=form).warnings == ()
    assert takes(tokenizer, form, json.dumps(valid))
    assert not takes(tokenizer, form, json.dumps(invalid))


@pytest.mark.parametrize(
    ("field", "lost"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        (string(format="SECRET"), "format"),
        (string(pattern=r"^(SECRET)\1$"), "pattern"),
        (string(pattern=r"\bSECRET(?!a)"), "part of pattern"),
        (record({"format": "uuid"}), "propertyNames"),
        ({"properties": {"a": {}}, "minProperties": 1}, "minProperties"),
        ({"type": "number", "multipleOf": 1e-12}, "multipleOf"),
        ({"not": {"const": "SECRET"}}, "not"),
    ],
)
def test_what_cannot_be_enforced_is_served_and_named(load, field, lost):
    plan = forcing(load("qwen3"), field)
    assert plan.warnings == (f"Tool order, field value: {lost} is not enforced.",)
    assert not compiler_for(load("qwen3")).compile(plan.structured_outputs).finished


def test_pydantic_takes_back_what_its_schema_allowed(load):
    class Order(pydantic.BaseModel, extra="forbid"):
        id: pydantic.UUID4
        limits: dict[UNIT, bool]
        flags: dict[Literal["a"], None]
        pair: tuple[bool, Annotated[int, pydantic.Field(gt=0, le=9)]]
        host: ipaddress.IPv4Address

    tokenizer, rng = load("qwen3"), random.Random(0)
    grammar = compiler_for(tokenizer).compile(Form(json=Order.model_json_schema()))
    for _ in range(3):
        assert Order.model_validate_json(wander(tokenizer, grammar.copy(), rng)).id.version == 4


def test_pydantics_other_types_are_served(load):
    types = [
        *(decimal.Decimal, pydantic.condecimal(max_digits=5, decimal_places=2), bytes, set[int]),
        *(pathlib.Path, pydantic.FilePath, pydantic.SecretStr, pydantic.Base64Str, re.Pattern),
        *(pydantic.PostgresDsn, pydantic.IPvAnyNetwork, datetime.timedelta, pydantic.JsonValue),
    ]
    model = pydantic.create_model("All", **{f"f{i}": (kind, ...) for i, kind in enumerate(types)})
    form = Form(json=model.model_json_schema())
    assert not compiler_for(load("qwen3")).compile(form).finished


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"type": "SECRET"}, "Tool order, field value cannot .* type must be"),
        ({"$ref": "#/SECRET"}, r"Tool order, field value cannot .* \$ref"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Tool order, field value .* no value"),
        (string(pattern="(SECRET"), "Tool order, field value .* regular expression"),
        (string(pattern="[z-a]SECRET"), "Tool order cannot .* regular expression"),
        ({"properties": {"A SECRET": {"type": 1}}}, "Tool order, field value.#1 cannot"),
    ],
)
def test_a_refusal_names_the_tool_and_the_field_but_no_free_text(load, field, message):
    with pytest.raises(RequestError, match=message) as caught:
        compiler_for(load("qwen3")).compile(forcing(load("qwen3"), field).structured_outputs)
    assert "SECRET" not in str(caught.value)
