"""Rewrites a JSON schema into what llguidance can enforce, and says what had to be left out."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, TypeGuard

from ringserve.errors import RequestError
from ringserve.text import patterns
from ringserve.text.json_schema import (
    Schema,
    alternatives,
    is_pointer,
    listed_values,
    required_of,
    resolve,
)

MAX_PATTERN = 4096  # characters; a longer pattern goes to llguidance untranslated

_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "discriminator"}
_UNSUPPORTED = {
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("not", "if", "then", "else", "propertyNames"),
}
_NAMED_SUBSCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_SUBSCHEMAS = {
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("anyOf", "oneOf", "allOf"),
}
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_FORMATS = {
    *("date-time", "date", "time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
}
_ANY_STRING_FORMATS = {"password", "binary", "path"}
_HEX = "[0-9a-fA-F]"
_FORMAT_PATTERNS = {
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    "base64url": "^([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2}==|[A-Za-z0-9_-]{3}=)?$",
    **{
        f"uuid{v}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{v}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        for v in range(1, 9)
    },
}
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_LARGEST, _SMALLEST = 9 * 10**18, 1e-30  # of the bounds that llguidance takes
_MULTIPLES = (1e-9, 1e9)
_RANGES = (
    ("minimum", "maximum"),
    ("minLength", "maxLength"),
    ("minItems", "maxItems"),
    ("minProperties", "maxProperties"),
)
# Only a name that a programmer would write is repeated in a message, and never free text.
_IDENTIFIER = re.compile(r"[A-Za-z_$][\w$-]{0,63}", re.ASCII)


def enforceable(schema: Schema, owner: str, param: str) -> tuple[Schema, list[str]]:
    """The schema for a grammar, and a sentence for each constraint that it lacks.

    `owner` starts each sentence and each refusal: "The schema", or "Tool weather".
    """
    rewriter = _Rewriter(schema, owner, param)
    try:
        result = rewriter.rewrite(schema, ())
    except RecursionError:
        rewriter.refuse((), "it nests too deeply")
    if result is False:
        rewriter.refuse((), "no value satisfies it")
    return result, list(dict.fromkeys(rewriter.unenforced))


class _Rewriter:
    def __init__(self, root: Schema, owner: str, param: str) -> None:
        self.unenforced: list[str] = []
        self._root = root
        self._owner = owner
        self._param = param

    def refuse(self, path: tuple[str, ...], cause: str) -> NoReturn:
        message = f"{self._place(path)} cannot be enforced: {cause}. Correct or simplify it."
        raise RequestError(message, param=self._param) from None

    def rewrite(self, schema: Any, path: tuple[str, ...]) -> Any:
        """The schema without annotations, or False if it plainly allows nothing."""
        if isinstance(schema, list | tuple):
            return [self.rewrite(each, path) for each in schema]
        if not isinstance(schema, Mapping):
            return schema
        result = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
        self._check(result, path)
        if result.get("not") in ({}, True) or _is_empty_range(result):
            return False
        for key in result.keys() & _SUBSCHEMAS:
            result[key] = self.rewrite(result[key], path)
        for key in sorted(result.keys() & _NAMED_SUBSCHEMAS):
            if not isinstance(result[key], Mapping):
                self.refuse(path, f"{key} must be an object")
            result[key] = {
                name: self.rewrite(each, (*path, _shown(name, index)))
                for index, (name, each) in enumerate(result[key].items())
            }
        lost = [*self._object(result), *_string(result), *_number(result)]
        lost += [key for key in sorted(result.keys() & _UNSUPPORTED) if result.pop(key)]
        self.unenforced += [f"{self._place(path)}: {key} is not enforced." for key in lost]
        if result.pop("nullable", False) is True and isinstance(result.get("type"), str):
            result["type"] = [result["type"], "null"]  # OpenAPI's spelling
        required = required_of(result)
        for index, (name, each) in enumerate(result.get("properties", {}).items()):
            if each is False and name in required:
                self.refuse((*path, _shown(name, index)), "no value satisfies it")
        return result

    def _check(self, schema: dict[str, Any], path: tuple[str, ...]) -> None:
        types = schema.get("type", [])
        if any(each not in _TYPES for each in (types if isinstance(types, list) else [types])):
            self.refuse(path, f"type must be one of {', '.join(_TYPES)}")
        for key in ("required", "enum", "anyOf", "oneOf", "allOf"):
            if not isinstance(schema.get(key, []), list | tuple):
                self.refuse(path, f"{key} must be a list")
        if _is_translated(pattern := schema.get("pattern", "")) and not patterns.is_balanced(
            pattern
        ):
            self.refuse(path, "its pattern is not a valid regular expression")
        if is_pointer(schema.get("$ref")) and resolve(schema["$ref"], self._root) is None:
            self.refuse(path, "its $ref does not point into the schema itself")

    def _object(self, schema: dict[str, Any]) -> Iterable[str]:
        """Restate `propertyNames` as a pattern that all properties must match."""
        listed, values = schema.get("properties", {}), schema.get("additionalProperties", True)
        if listed.keys() - required_of(schema):
            yield from (key for key in ("minProperties", "maxProperties") if schema.pop(key, None))
        choices = alternatives(schema.get("propertyNames", False), self._root)
        if len(choices) != 1:
            return
        if names := {k: v for k, v in choices[0].items() if k not in {"type", *_ANNOTATIONS}}:
            pattern = None if listed or "patternProperties" in schema else _name_pattern(names)
            if pattern is None:
                return
            schema |= {"patternProperties": {pattern: values}, "additionalProperties": False}
            if (allowed := listed_values(names)) is not None:
                schema.setdefault("maxProperties", len(allowed))  # a name could repeat without end
        del schema["propertyNames"]

    def _place(self, path: tuple[str, ...]) -> str:
        return f"{self._owner}, field {'.'.join(path)}" if path else self._owner


def _string(schema: dict[str, Any]) -> Iterable[str]:
    kind, pattern = schema.get("format"), schema.get("pattern")
    if kind is not None and str(kind) not in _FORMATS:
        del schema["format"]
        # Beside a pattern, a format only names what the pattern says.
        if pattern is None and str(kind) in _FORMAT_PATTERNS:
            schema["pattern"] = _FORMAT_PATTERNS[kind]
        elif pattern is None and schema.get("type") == "string":
            yield from () if str(kind) in _ANY_STRING_FORMATS else ("format",)
    if _is_translated(pattern):
        translated, exact = patterns.translate(schema.pop("pattern"))
        if translated:
            schema["pattern"] = translated[0]
        if others := [{"pattern": each} for each in translated[1:]]:
            schema["allOf"] = [*schema.get("allOf", ()), *others]
        if not exact:
            yield "part of pattern" if translated else "pattern"


def _number(schema: dict[str, Any]) -> Iterable[str]:
    """Bounds at the ends of a machine type's range are moved inwards, which stays valid."""
    for key in _BOUNDS:
        if not _is_number(bound := schema.get(key)):
            continue
        inward = 1 if "min" in key.lower() else -1
        if bound * inward < -_LARGEST:
            schema[key] = -inward * _LARGEST
        elif 0 < abs(bound) < _SMALLEST:
            schema[key] = inward * _SMALLEST
        elif abs(bound) > _LARGEST:
            del schema[key]
            yield key
    if _is_number(step := schema.get("multipleOf")) and not _MULTIPLES[0] <= step <= _MULTIPLES[1]:
        del schema["multipleOf"]
        yield "multipleOf"


def _name_pattern(names: Schema) -> str | None:
    """One pattern that says all that a schema of property names does."""
    if (allowed := listed_values(names)) is not None:
        pattern = patterns.any_of(map(str, allowed[:MAX_PATTERN]))
        return f"^{pattern}$" if len(pattern) <= MAX_PATTERN else None
    if names.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    translated = dict(names)
    is_exact = not list(_string(translated))
    return str(translated["pattern"]) if is_exact and translated.keys() == {"pattern"} else None


def _is_empty_range(schema: Schema) -> bool:
    if isinstance(schema.get("type"), str):
        for low, high in ((schema.get(low), schema.get(high)) for low, high in _RANGES):
            if _is_number(low) and _is_number(high) and low > high:
                return True
    return schema.get("enum") == []


def _is_translated(pattern: Any) -> bool:
    return isinstance(pattern, str) and len(pattern) <= MAX_PATTERN


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _shown(name: Any, index: int) -> str:
    return name if isinstance(name, str) and _IDENTIFIER.fullmatch(name) else f"#{index + 1}"
