"""The frames that a client may send: their fields, and their types."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from ringserve.errors import RingserveError
from ringserve.protocol.limits import MAX_NAME_LENGTH
from ringserve.protocol.sampling import (
    JsonObject,
    Objects,
    SamplingFields,
    StructuredOutputFields,
    TokenIds,
)
from ringserve.request import MAX_COUNT

Count = Annotated[int, Field(ge=0, le=MAX_COUNT)]
Seq = Annotated[int, Field(ge=-1, le=MAX_COUNT)]
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
Id = Name | Annotated[int, Field(ge=-MAX_COUNT, le=MAX_COUNT)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", cache_strings=False)


class ClientFrame(_Strict):
    type: str
    id: Id | None = None


class BadFrame(ClientFrame, arbitrary_types_allowed=True):
    """Stands for a refused frame, so that its error is answered in the frame's turn."""

    type: str = ""
    api_key: str | None = None
    error: RingserveError


class OpenFrame(ClientFrame):
    api_key: str | None = None
    format: Literal["chat", "raw"] | None = None
    system: str | None = None
    tools: Objects | None = None
    chat_template_kwargs: JsonObject | None = None
    window: Annotated[Count, Field(ge=1)] | None = None
    attention_sinks: Count | None = None
    pin_budget: Count | None = None
    archive: Count = 0
    recall: Count | None = None
    max_rewind: Count = 256
    acks: bool = False
    user: Name | None = None


class ResumeFrame(ClientFrame):
    api_key: str | None = None
    stream_id: Name
    after: Seq


class AppendFrame(ClientFrame):
    text: str | None = None
    token_ids: TokenIds | None = None
    role: Name | None = None
    tool_call_id: Name | None = None
    pin: bool | Name = False
    logprobs: bool = False
    recall_only: bool = False


class StructuredOutputsField(StructuredOutputFields, _Strict):
    pass


class GenerateFrame(SamplingFields, ClientFrame):
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] | None = None
    logprobs: bool | int | None = None
    structured_outputs: StructuredOutputsField | None = None
    tool_choice: str | JsonObject | None = None
    recall_tokens: Count | None = None


class AskFrame(GenerateFrame):
    text: str


class CancelFrame(ClientFrame):
    target: Id


class RewindFrame(ClientFrame):
    keep_tokens: Count | None = None
    keep_chars: Count | None = None


class UnpinFrame(ClientFrame):
    target: Id


class AckFrame(ClientFrame):
    seq: Seq


class CloseFrame(ClientFrame):
    pass


FRAMES: dict[str, type[ClientFrame]] = {
    "open": OpenFrame,
    "resume": ResumeFrame,
    "append": AppendFrame,
    "generate": GenerateFrame,
    "ask": AskFrame,
    "cancel": CancelFrame,
    "rewind": RewindFrame,
    "unpin": UnpinFrame,
    "ack": AckFrame,
    "close": CloseFrame,
}
