"""Answers questions about a JSON schema, which may be malformed in any way."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_MAX_VISITS = 256  # subschemas that one question looks at, as references may form cycles
_INDEX = re.compile("[0-9]{1,9}")
_STRING_LIMITS = {"enum", "const", "pattern", "format", "minLength", "maxLength", "allOf"}
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def resolve(reference: Any, root: Schema) -> Any:
    """What a `$ref` with a JSON pointer points to, or None."""
    if not is_pointer(reference):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, Mapping):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and _INDEX.fullmatch(step) and int(step) < len(target):
            target = target[int(step)]
        else:
            return None
    return target


def is_pointer(reference: Any) -> bool:
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schema as a union of schemas that each have one type at most."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MAX_VISITS):
        if not waiting:
            return found
        if (each := waiting.pop()) is False:
            continue
        rest = dict(each) if isinstance(each, Mapping) else {}
        if isinstance(target := resolve(rest.get("$ref"), root), Mapping):
            del rest["$ref"]
            branches = [target]
        elif isinstance(rest.get("type"), list):
            branches = [{"type": kind} for kind in rest.pop("type")]
        elif isinstance(rest.get("allOf"), list) and len(rest["allOf"]) == 1:
            branches = rest.pop("allOf")
        elif union := next((k for k in ("anyOf", "oneOf") if isinstance(rest.get(k), list)), None):
            branches = rest.pop(union)
        else:
            found.append(rest)
            continue
        if len(branches) > _MAX_VISITS:
            break
        waiting += [rest | dict(b) if isinstance(b, Mapping) else b for b in reversed(branches)]
    return [schema]


def listed_values(schema: Schema) -> list[Any] | None:
    """The values of an `enum` or a `const`."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types_of(choices: Iterable[Schema]) -> set[str]:
    """The JSON types that some alternative allows. An integer counts as a number."""
    types = set()
    for choice in choices:
        if (values := listed_values(choice)) is not None:
            types |= {_TYPES.get(type(value), "array") for value in values}
        elif isinstance(kind := choice.get("type"), str):
            types.add("number" if kind == "integer" else kind)
        else:
            types.update(_TYPES.values())
    return types


def is_plain_string(schema: Schema) -> bool:
    """Whether it allows every string."""
    return schema.get("type", "string") == "string" and not schema.keys() & _STRING_LIMITS


def properties_of(schema: Schema) -> dict[str, Any]:
    """The properties that an object's schema lists, in any of its alternatives."""
    listed = (choice.get("properties") for choice in alternatives(schema, schema))
    return {k: v for each in listed if isinstance(each, Mapping) for k, v in each.items()}


def required_of(schema: Schema) -> set[str]:
    names = schema.get("required")
    return {name for name in names if isinstance(name, str)} if isinstance(names, list) else set()
