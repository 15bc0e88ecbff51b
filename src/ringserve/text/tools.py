"""Checks of tool definitions and `tool_choice`, for HTTP and streams alike."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ringserve.errors import RequestError

Tool = dict[str, Any]
ToolMode = Literal["none", "auto", "required", "named"]

MAX_TOOLS = 128
MAX_TOOLS_BYTES = 256 * 1024  # all definitions together, as JSON
MAX_NAME = 128  # characters
NAME = re.compile(rf"[\w.:-]{{1,{MAX_NAME}}}", re.ASCII)


def check_tools(tools: Sequence[Mapping[str, Any]] | None) -> list[Tool]:
    """The definitions as a list, if they have OpenAI's form."""
    if tools is None:
        return []
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise RequestError(f"tools must be a list of at most {MAX_TOOLS} tools.", param="tools")
    for index, tool in enumerate(tools):
        if problem := _problem(tool):
            raise RequestError(f"tools[{index}]{problem}.", param="tools")
    if len({tool["function"]["name"] for tool in tools}) < len(tools):
        raise RequestError("Two tools have the same name; give each its own.", param="tools")
    try:
        size = len(json.dumps(tools, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError, RecursionError):
        raise RequestError("tools must hold only valid JSON and Unicode.", param="tools") from None
    if size > MAX_TOOLS_BYTES:
        raise RequestError(
            f"tools take {size} bytes as JSON; send at most {MAX_TOOLS_BYTES}.", param="tools"
        )
    return [dict(tool) for tool in tools]


def _problem(tool: Any) -> str | None:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
        return ' must be {"type": "function", "function": {"name": ..., "parameters": ...}}'
    if not isinstance(function.get("name"), str) or not NAME.fullmatch(function["name"]):
        return f".function.name must be 1 to {MAX_NAME} letters, digits or characters of _-.:"
    if not isinstance(function.get("description"), str | None):
        return ".function.description must be a string"
    schema = function.get("parameters")
    if schema is not None and not (
        isinstance(schema, Mapping) and schema.get("type", "object") == "object"
    ):
        return ".function.parameters must be the JSON schema of an object"
    return None


def read_tool_choice(choice: Any, tools: list[Tool]) -> tuple[ToolMode, list[Tool]]:
    """How the model may call, and which tools."""
    if choice == "none" or (choice in (None, "auto") and not tools):
        return "none", []
    if choice in (None, "auto"):
        return "auto", tools
    function = choice.get("function") if isinstance(choice, Mapping) else None
    if choice != "required" and not isinstance(function, Mapping):
        raise RequestError(
            'tool_choice must be "none", "auto", "required" or '
            '{"type": "function", "function": {"name": ...}}.',
            param="tool_choice",
        )
    if not tools:
        raise RequestError("tool_choice asks for a call; define tools too.", param="tool_choice")
    if function is None:
        return "required", tools
    named = [tool for tool in tools if tool["function"]["name"] == function.get("name")]
    if not named:
        raise RequestError("tool_choice must name one of the tools.", param="tool_choice")
    return "named", named


def with_defaults(tool: Tool) -> Tool:
    """A definition with the optional fields that some templates cannot do without.

    gpt-oss's also joins a property's default to a string, so other defaults are written as JSON.
    """
    function = {key: value for key, value in tool["function"].items() if value is not None}
    schema = {"type": "object", "properties": {}, **function.get("parameters", {})}
    if isinstance(schema["properties"], Mapping):
        schema["properties"] = {
            name: {**field, "default": json.dumps(field["default"])}
            if isinstance(field, Mapping) and not isinstance(field.get("default", ""), str)
            else field
            for name, field in schema["properties"].items()
        }
    return {"type": "function", "function": {"description": "", **function, "parameters": schema}}
