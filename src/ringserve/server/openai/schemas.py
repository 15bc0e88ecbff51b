"""The bodies of requests. Ranges that the engine checks are not checked again here."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ringserve.errors import RequestError
from ringserve.protocol.sampling import (
    Objects,
    SamplingFields,
    Strings,
    StructuredOutputFields,
    TokenIds,
)
from ringserve.request import MAX_COUNT, MOST_LOGPROBS
from ringserve.server.http import limits
from ringserve.text.messages import MAX_MESSAGES
from ringserve.text.tools import MAX_TOOLS

Label = Annotated[str, Field(max_length=limits.MAX_LABEL_LENGTH)]
TopLogprobs = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
ToolChoice = Literal["none", "auto", "required"] | dict[str, Any]

# For the OpenAPI document. The chat template checks them, with a better message.
_ROLES = ("system", "developer", "user", "assistant", "tool")

# OpenAI's and vLLM's fields that we cannot honour, with the values that ask for nothing. So do
# null and an empty string, list or object. Fields that neither of them knows are passed over, and
# so are those that cannot change a reply, such as `prediction`, `stream_interval` and `store`.
UNSUPPORTED_FIELDS: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": (),
    "best_of": (1,),
    "chat_template": (),
    "ec_transfer_params": (),
    "function_call": ("none",),
    "functions": (),
    "guided_whitespace_pattern": (),
    "kv_transfer_params": (),
    "logits_processors": (),
    "logprob_token_ids": (),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "return_weight_versions": (False,),
    "structural_tag": (),
    "suffix": (),
    "thinking_token_budget": (),
    "use_beam_search": (False,),
    "vllm_xargs": (),
    "watermarking": (False,),
    "web_search_options": (),
}


class Fields(BaseModel):
    """An object in which null means the same as leaving the field out."""

    model_config = ConfigDict(cache_strings=False, hide_input_in_errors=True)
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    meaningful_nulls: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, neutral in cls.unsupported.items():
            if data.get(name) not in (None, "", [], {}, *neutral):
                raise RequestError(
                    f"{name} is not supported. Leave it out.", param=name, code="unsupported"
                )
        return {
            name: value
            for name, value in data.items()
            if value is not None or name in cls.meaningful_nulls
        }


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class StructuredOutputs(StructuredOutputFields, Fields):
    unsupported = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }


class Body(Fields):
    unsupported = UNSUPPORTED_FIELDS

    model: Label | None = None


class GenerationBody(SamplingFields, Body):
    """What the generating routes share."""

    n: int = 1
    prompt_logprobs: int | None = None
    window: int | None = None
    attention_sinks: int | None = None
    truncation: Literal["auto", "disabled"] = "disabled"  # "auto" acts as --roll-context

    structured_outputs: StructuredOutputs | None = None
    # vLLM's older spellings of structured_outputs.
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = None
    # And llama.cpp's.
    json_schema: dict[str, Any] | str | None = None
    grammar: str | None = None

    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    request_id: Label | None = None
    cache_salt: Label | None = None
    priority: int = 0
    user: Label | None = None


class CompletionBody(GenerationBody):
    meaningful_nulls = ("max_tokens",)  # to the end of the context

    prompt: (
        str
        | TokenIds
        | Annotated[Strings, Field(max_length=limits.MAX_PROMPTS)]
        | Annotated[list[TokenIds], Field(max_length=limits.MAX_PROMPTS, fail_fast=True)]
    )
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class Message(BaseModel):
    """Other fields, such as `name` and `reasoning`, reach the chat template as they are."""

    model_config = ConfigDict(cache_strings=False, extra="allow")

    role: Annotated[str, Field(json_schema_extra={"enum": [*_ROLES]})]
    content: str | Objects | None = None
    tool_calls: Objects | None = None
    tool_call_id: str | None = None


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class Conversation(Body):
    """What the chat template reads."""

    tools: Annotated[Objects, Field(max_length=MAX_TOOLS)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Objects | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None


class ChatBody(GenerationBody, Conversation):
    unsupported = UNSUPPORTED_FIELDS | {"echo": (False,), "add_special_tokens": (False,)}

    messages: Messages
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


class TextOptions(Fields):
    format: dict[str, Any] = {"type": "text"}
    verbosity: Verbosity | None = None


class ReasoningOptions(Fields):
    effort: Effort | None = None


class ResponseBody(GenerationBody):
    """A request of the Responses API, which takes vLLM's sampling fields too."""

    unsupported = UNSUPPORTED_FIELDS | {
        **dict.fromkeys(("conversation", "prompt", "context_management", "moderation"), ()),
        **dict.fromkeys(("response_format", "max_tokens", "prompt_logprobs"), ()),
        "background": (False,),
        "return_token_ids": (False,),
        "n": (1,),
    }

    input: str | Annotated[Objects, Field(max_length=MAX_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: Label | None = None
    store: bool = True
    generate: bool = True
    tools: Annotated[Objects, Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = None  # counts hosted tools only
    max_output_tokens: Annotated[int, Field(ge=1, le=MAX_COUNT)] | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] | None = None
    include: Strings = []
    top_logprobs: TopLogprobs = 0
    metadata: Annotated[dict[Label, Label], Field(max_length=16)] = {}
    prompt_cache_key: Label | None = None
    safety_identifier: Label | None = None


class TokenizeBody(Conversation):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: TokenIds


BODIES = (CompletionBody, ChatBody, ResponseBody, TokenizeBody, DetokenizeBody)
_PARTS = (Message, StreamOptions, StructuredOutputs, TextOptions, ReasoningOptions)
FIELD_NAMES = frozenset(
    field.alias or name for each in BODIES + _PARTS for name, field in each.model_fields.items()
)
