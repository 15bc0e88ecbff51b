"""The keyword arguments of the client's calls. They are the fields of the protocol's frames."""

from collections.abc import Callable, Mapping, Sequence
from ssl import SSLContext
from typing import Any, Literal, TypedDict

from ringserve.client.results import Rebuilt


class OpenOptions(TypedDict, total=False):
    format: Literal["chat", "raw"] | None
    system: str | None
    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    window: int | None
    attention_sinks: int | None
    pin_budget: int | None
    archive: int | None
    recall: int | None
    max_rewind: int | None
    user: str | None


class ConnectOptions(OpenOptions, total=False):
    api_key: str | None
    ssl: SSLContext | None  # for a private authority or a client certificate
    proxy: str | bool  # True, the default: the environment's, but never for loopback
    open_timeout: float
    reconnect_timeout: float
    rebuild: bool
    on_rebuild: Callable[[Rebuilt], object] | None


class AppendOptions(TypedDict, total=False):
    token_ids: Sequence[int] | None
    role: str | None
    tool_call_id: str | None
    pin: bool | str | None
    recall_only: bool | None


class GenerateOptions(TypedDict, total=False):
    max_tokens: int | None
    min_tokens: int | None
    ignore_eos: bool | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None
    logprobs: int | None
    response_format: Mapping[str, Any] | None
    structured_outputs: Mapping[str, Any] | None
    tool_choice: str | Mapping[str, Any] | None
    recall_tokens: int | None
