"""The bodies of requests. Ranges that the engine checks are not checked again here."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ringserve.errors import RequestError
from ringserve.request import MAX_LISTED_TOKENS, MAX_LOGPROBS, MAX_STOP_STRINGS
from ringserve.server.http import limits
from ringserve.text.messages import MAX_MESSAGES
from ringserve.text.tools import MAX_TOOLS

TokenId = Annotated[int, Field(strict=True, ge=0, lt=1 << 31)]
# fail_fast: a million wrong entries must not become a million error records.
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
Label = Annotated[str, Field(max_length=limits.MAX_LABEL_LENGTH)]

# For the OpenAPI document. The chat template checks them, with a better message.
_ROLES = ("system", "developer", "user", "assistant", "tool")

# OpenAI's and vLLM's fields that we cannot honour, with the values that ask for nothing. So do
# null and an empty string, list or object. Fields that neither of them knows are passed over.
UNSUPPORTED_FIELDS: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": (),
    "best_of": (1,),
    "chat_template": (),
    "documents": (),
    "ec_transfer_params": (),
    "function_call": ("none",),
    "functions": (),
    "guided_whitespace_pattern": (),
    "kv_transfer_params": (),
    "length_penalty": (1,),
    "logits_processors": (),
    "logprob_token_ids": (),
    "media_io_kwargs": (),
    "mm_processor_kwargs": (),
    "modalities": (["text"],),
    "prediction": (),
    "prompt_embeds": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "return_weight_versions": (False,),
    "store": (False,),
    "stream_interval": (1,),
    "structural_tag": (),
    "suffix": (),
    "thinking_token_budget": (),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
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


class StructuredOutputs(Fields):
    unsupported = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Strings | None = None
    grammar: str | None = None


class Body(Fields):
    unsupported = UNSUPPORTED_FIELDS

    model: Label | None = None


class GenerationBody(Body):
    """What the two completion routes share."""

    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=MAX_LISTED_TOKENS)] | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: str | Annotated[Strings, Field(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = None
    window: int | None = None
    attention_sinks: int | None = None

    response_format: dict[str, Any] | None = None
    structured_outputs: StructuredOutputs | None = None
    # vLLM's older spellings of structured_outputs.
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = None

    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: Label | None = None
    cache_salt: Label | None = None
    priority: int = 0
    user: Label | None = None


class CompletionBody(GenerationBody):
    meaningful_nulls = ("max_tokens",)  # to the end of the context, where the default is 16

    prompt: (
        str
        | TokenIds
        | Annotated[Strings, Field(max_length=limits.MAX_PROMPTS)]
        | Annotated[list[TokenIds], Field(max_length=limits.MAX_PROMPTS, fail_fast=True)]
    )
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
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )


class ChatBody(GenerationBody, Conversation):
    unsupported = UNSUPPORTED_FIELDS | {"echo": (False,), "add_special_tokens": (False,)}

    messages: Messages
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


class TokenizeBody(Conversation):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: TokenIds


BODIES = (CompletionBody, ChatBody, TokenizeBody, DetokenizeBody)
FIELD_NAMES = frozenset(
    field.alias or name
    for schema in (*BODIES, Message, StreamOptions, StructuredOutputs)
    for name, field in schema.model_fields.items()
)
