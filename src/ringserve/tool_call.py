"""A call that the model makes, as the reply parser reads it and as the client returns it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str  # the `tool_call_id` of the message or the append that carries the result
    name: str
    arguments: str  # a JSON object
