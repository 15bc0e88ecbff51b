"""A stream and its unanswered commands as plain values."""

import json
import time
from array import array
from typing import TypeVar

from ringserve.core.messages import CompileGrammar, Failed
from ringserve.core.saved import SavedStreamState
from ringserve.frontend.engine import Engine
from ringserve.frontend.outputs import OutputProcessor
from ringserve.frontend.recall.search import Hit
from ringserve.frontend.recall.state import RecallState
from ringserve.frontend.streams.commands import Command, plan_reply
from ringserve.frontend.streams.pins import Pin
from ringserve.frontend.streams.reply_frames import ReplyFrames
from ringserve.protocol import frames
from ringserve.request import SamplingParams
from ringserve.saved import Count, Saved, require, restore_fields, save_fields
from ringserve.text import lark
from ringserve.text.saved import SavedParser, SavedReplyText, SavedTurns
from ringserve.text.transcript import Transcript

_Frame = TypeVar("_Frame", bound=frames.ClientFrame)


class SavedProcessor(Saved):
    params: SamplingParams  # with the seed and the defaults of the replica that took the command
    prompt_tokens: Count
    completion_tokens: Count
    called_tool: bool
    text: SavedReplyText | None  # None until the reply has started
    parser: SavedParser | None


class SavedReplyFrames(Saved):
    processor: SavedProcessor
    recalled: list[Hit]
    content_chars: Count
    held: list[dict[str, object]]


class SavedCommand(Saved):
    core_id: Count
    frame: str  # JSON
    cost: Count
    error: Failed | None  # of a frame that is to be refused in its turn
    token_ids: bytes
    is_text: bool
    queued_tokens: Count
    last_role: str
    reply: SavedReplyFrames | None
    status: dict[str, int] | None
    is_cancelled: bool
    time: float


class SavedPins(Saved):
    pins: dict[Count, Pin]


class SavedRewindLog(Saved):
    tokens: Count
    ends: list[Count]


class SavedStream(Saved):
    opening: str  # JSON, with every default filled in
    core: SavedStreamState
    position: Count
    evicted: Count
    last_role: str
    is_empty: bool
    turns: SavedTurns | None
    pins: SavedPins
    rewind_log: SavedRewindLog | None
    recall: RecallState | None
    sent: list[SavedCommand]  # the core has these
    queue: list[SavedCommand]
    barrier: Count | None


def write_frame(frame: frames.ClientFrame) -> str:
    left_out = {"api_key", "error"}
    return json.dumps(frame.model_dump(by_alias=True, exclude=left_out, exclude_defaults=True))


def read_frame(text: str, kind: type[_Frame]) -> _Frame:
    fields = json.loads(text)
    frame = frames.FRAMES[fields["type"]].model_validate(fields)
    require(isinstance(frame, kind), "frames")
    return frame  # type: ignore[return-value]


def save_command(command: Command) -> SavedCommand:
    frame, reply, error = command.frame, None, None
    if isinstance(frame, frames.BadFrame):
        error = Failed.of(0, frame.error)
    elif command.reply is not None:
        source = command.reply.processor
        text = save_fields(SavedReplyText, source.text) if command.status else None
        parser = source.parser.save() if command.status and source.parser else None
        processor = save_fields(SavedProcessor, source, text=text, parser=parser)
        reply = save_fields(SavedReplyFrames, command.reply, processor=processor)
    return save_fields(SavedCommand, command, frame=write_frame(frame), error=error, reply=reply)


def restore_command(saved: SavedCommand, core_id: int, engine: Engine) -> Command:
    """All but its reply, which may have a grammar to compile."""
    if saved.error is None:
        frame = read_frame(saved.frame, frames.ClientFrame)
    else:
        frame = frames.BadFrame(**json.loads(saved.frame), error=saved.error.error())
    require(isinstance(frame, frames.GenerateFrame) == (saved.reply is not None), "commands")
    command = Command(core_id, frame, saved.cost)
    restore_fields(command, saved, "core_id", "frame", "error", "reply")
    engine.inputs.token_array(command.token_ids, "token_ids")
    return command


def restore_reply(
    command: Command,
    saved: SavedReplyFrames,
    engine: Engine,
    opening: frames.OpenFrame,
    transcript: Transcript | None,
    grammar_tokens: bytes,
) -> None:
    assert isinstance(command.frame, frames.GenerateFrame)
    plan = plan_reply(engine.inputs, command.frame, opening, transcript, command.last_role)
    state, now = saved.processor, time.monotonic()
    params = engine.inputs.for_core(state.params)
    require(params == state.params and params.n == 1, "sampling parameters")
    processor = OutputProcessor(engine.observer, params, plan, now, on_stream=True)
    processor.last_token_at = now
    processor.start(engine.tokenizer, array("i"))
    restore_fields(processor, state, "parser", *["text"] * (state.text is None))
    if processor.parser is not None and state.parser is not None:
        processor.parser.restore(state.parser)
    command.reply = ReplyFrames(processor, engine.tokenizer)
    restore_fields(command.reply, saved, "processor")
    if plan.structured_outputs is not None:
        source = lark.grammar_source(plan.structured_outputs)
        engine.core.call(CompileGrammar(command.core_id, source, grammar_tokens)).result()
