"""Reads a stream's frames, and does their slow parts: tokenising, and compiling grammars."""

import time
from array import array
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from ringserve.errors import RequestError, RingserveError, safe_error
from ringserve.frontend.engine import Engine
from ringserve.frontend.inputs import InputProcessor
from ringserve.frontend.outputs import OutputProcessor
from ringserve.frontend.recall.selection import Selection
from ringserve.frontend.streams.reply_frames import ReplyFrames
from ringserve.protocol import frames
from ringserve.protocol.limits import MAX_SCORED_TOKENS
from ringserve.protocol.parsing import detached
from ringserve.protocol.wire import CommandId, Frame
from ringserve.text.replies import ReplyPlan
from ringserve.text.transcript import ROLES, Transcript


@dataclass(slots=True, eq=False)
class Command:
    core_id: int
    frame: frames.ClientFrame
    cost: int  # toward MAX_QUEUED_BYTES
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))  # content, or a question
    is_text: bool = False  # an append's content was text, not token ids
    queued_tokens: int = 0
    last_role: str = "user"  # of the turn that a reply follows
    reply: ReplyFrames | None = None  # of a generate or an ask
    status: Frame | None = None  # of the stream when that began
    is_cancelled: bool = False
    search: "Future[Selection | RingserveError] | None" = None
    time: float = field(default_factory=time.time)  # when it arrived

    @property
    def id(self) -> CommandId:
        return self.frame.id

    @property
    def is_read_append(self) -> bool:
        """Whether it appends text that the model reads."""
        return isinstance(self.frame, frames.AppendFrame) and not self.frame.recall_only

    def fail(self, error: Exception) -> None:
        self.frame = frames.BadFrame(id=self.id, error=detached(safe_error(error)))


def open_transcript(
    inputs: InputProcessor, frame: frames.OpenFrame
) -> "tuple[array[int], Transcript | None]":
    """A stream's first tokens, which are never evicted. A raw stream has none."""
    if frame.format == "chat" or (frame.format is None and inputs.tokenizer.chat_template):
        return inputs.transcript(frame.system, frame.tools, frame.chat_template_kwargs)
    if frame.system is not None or frame.tools or frame.chat_template_kwargs:
        raise RequestError(
            'A raw stream has no system prompt, tools or template. Open with format "chat", or '
            "append the text with `pin`.",
            param="tools" if frame.tools else "system" if frame.system is not None else "format",
        )
    return array("i"), None


def prepare(
    command: Command,
    engine: Engine,
    opening: frames.OpenFrame,
    transcript: Transcript | None,
    last_role: str,
    is_first: bool,
) -> None:
    """Fill in a command's tokens and reply. Only a chat has a `transcript`.

    Earlier commands may not have run yet, so where the chat will stand is known only from
    `last_role`, that of the append which was submitted just before.
    """
    frame, inputs = command.frame, engine.inputs
    match frame:
        case frames.AppendFrame():
            _require_one(frame, "text", "token_ids")
            if transcript is None and (frame.role or frame.tool_call_id):
                raise RequestError(
                    "A raw stream has no turns. Leave out role and tool_call_id, or use format "
                    '"chat".',
                    param="role",
                )
            if frame.recall_only:
                _check_recall_only(frame, opening)
            if frame.text is None:
                command.token_ids = inputs.token_array(frame.token_ids or (), "token_ids")
            elif transcript is None or frame.recall_only:
                is_start = is_first and not frame.recall_only
                command.token_ids = _tokenize(inputs, frame.text, is_start)
            else:
                ids = transcript.encode(frame.text, frame.role or "user")
                command.token_ids, command.is_text = inputs.token_array(ids, "text"), True
            if frame.logprobs and len(command.token_ids) > MAX_SCORED_TOKENS:
                raise RequestError(
                    f"An append with logprobs may have {MAX_SCORED_TOKENS} tokens; "
                    "send it in parts.",
                    param="logprobs",
                )
            # The array is far smaller. A tool's or an assistant's text may be written again.
            frame.token_ids = None
            if frame.role not in ("tool", "assistant") or frame.pin is not False:
                frame.text = None
            command.queued_tokens = len(command.token_ids)
        case frames.GenerateFrame():
            arrived_at = time.monotonic()
            if frame.recall_tokens:
                _require_recall(opening, "recall_tokens")
            if isinstance(frame, frames.AskFrame):
                command.token_ids = _tokenize(inputs, frame.text, is_first)
                last_role = "user" if frame.text else last_role
            command.last_role = last_role
            plan = plan_reply(inputs, frame, opening, transcript, last_role)
            params = plan.apply(inputs.sampling_params(_sampling_fields(frame, inputs)))
            params = engine.prepare(command.core_id, params)
            processor = OutputProcessor(engine.observer, params, plan, arrived_at, on_stream=True)
            command.reply = ReplyFrames(processor, inputs.tokenizer)
        case frames.RewindFrame():
            _require_one(frame, "keep_tokens", "keep_chars")
        case frames.OpenFrame() | frames.ResumeFrame():
            raise RequestError("This socket has a stream; use another socket.", code="already_open")


def plan_reply(
    inputs: InputProcessor,
    frame: frames.GenerateFrame,
    opening: frames.OpenFrame,
    transcript: Transcript | None,
    last_role: str,
) -> ReplyPlan:
    form = frame.structured_outputs
    return inputs.plan_reply(
        transcript.prompt_after(last_role) if transcript else None,
        tools=opening.tools,
        tool_choice=frame.tool_choice,
        response_format=frame.response_format,
        structured_outputs=form.params() if form else None,
    )


def _require_one(frame: frames.ClientFrame, first: str, second: str) -> None:
    if (getattr(frame, first) is None) == (getattr(frame, second) is None):
        raise RequestError(f"{frame.type} takes either {first} or {second}.", param=first)


def _require_recall(opening: frames.OpenFrame, param: str) -> None:
    if not opening.recall:
        raise RequestError(f"{param} needs a stream that was opened with `recall`.", param=param)


def _check_recall_only(frame: frames.AppendFrame, opening: frames.OpenFrame) -> None:
    _require_recall(opening, "recall_only")
    for name in ("pin", "logprobs", "tool_call_id"):
        if getattr(frame, name):
            message = f"The model does not read a recall_only append, so leave {name} out."
            raise RequestError(message, param=name)
    if frame.role not in (None, *ROLES):
        raise RequestError(f"role must be one of {', '.join(ROLES)}.", param="role")


def _tokenize(inputs: InputProcessor, text: str, is_first: bool) -> "array[int]":
    """A raw stream's first text is tokenised as the start of a document."""
    tokenizer = inputs.tokenizer
    if is_first and text:
        return inputs.token_array([*tokenizer.start_token_ids, *tokenizer.encode(text)], "text")
    return inputs.token_array(tokenizer.encode(text, continues=True), "text")


def _sampling_fields(frame: frames.GenerateFrame, inputs: InputProcessor) -> dict[str, Any]:
    fields = frame.sampling_values()
    # A stream's reply has no end but the operator's, whatever length the model's files suggest.
    if (limit := inputs.overrides.get("max_tokens")) is not None:
        limit = max(limit, frame.min_tokens)
    fields.setdefault("max_tokens", limit)
    if isinstance(frame.logprobs, bool):
        fields["logprobs"] = 0 if frame.logprobs else None
    if frame.logit_bias is not None:
        fields["logit_bias"] = {int(token): bias for token, bias in frame.logit_bias.items()}
    return fields
