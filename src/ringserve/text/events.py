"""What a reply is sorted into."""

from dataclasses import dataclass

from ringserve.tool_call import ToolCall as ToolCall


@dataclass(slots=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    """A call has begun. Its `ToolCall` follows only if the model completes it."""

    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """More of the JSON of the latest call's arguments."""

    text: str


Event = Content | Reasoning | CallStart | CallArguments | ToolCall
