"""A LangChain chat model that keeps one stream for each LangGraph thread."""

import asyncio
import json
import queue
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import asdict
from operator import itemgetter
from typing import Any, Literal, Self, cast

try:
    from langchain_core.language_models import BaseChatModel, LanguageModelInput
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        "ringserve.client.langgraph needs LangChain. Install ringserve with its [langgraph] extra."
    ) from missing
from langchain_core.language_models.chat_models import agenerate_from_stream, generate_from_stream
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    convert_to_openai_messages,
)
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import (
    Runnable,
    RunnableConfig,
    RunnableMap,
    RunnablePassthrough,
    ensure_config,
)
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, SecretStr

from ringserve.client.async_stream import DEFAULT_URL
from ringserve.client.errors import StreamError
from ringserve.client.options import ConnectOptions, GenerateOptions
from ringserve.client.results import Token, ToolCall
from ringserve.client.threads import StreamPool, ThreadReply, ThreadRequest, Turn


class ChatRingserve(BaseChatModel):
    """A chat model without a context limit. docs/langgraph.md is its manual.

    Each call sends only the messages that its thread's stream has not seen. If the history no
    longer starts with what the stream holds, the stream is closed and another is filled.
    """

    model_config = ConfigDict(extra="forbid")

    url: str = DEFAULT_URL
    api_key: SecretStr | None = None
    window: int | None = None
    recall: int | None = None
    """Tokens of each thread that stay searchable after they have left the window."""
    max_threads: int = Field(default=8, ge=1)
    """Streams kept open. Past it, the one that was used least recently is closed."""
    connect_options: dict[str, Any] = Field(default_factory=dict, repr=False)
    """More arguments of `ringserve.client.connect`, such as `pin_budget` or `ssl`."""
    call_format: Literal["hermes", "llama3_json"] = "hermes"
    """How earlier tool calls are written when a history is sent to a new stream."""
    max_tokens: int | None = 1024
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    recall_tokens: int | None = None

    _threads: StreamPool = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        key = self.api_key.get_secret_value() if self.api_key else None
        given = {"api_key": key, "window": self.window, "recall": self.recall}
        options = cast(ConnectOptions, given | self.connect_options)
        write_calls = _hermes_calls if self.call_format == "hermes" else _json_calls
        self._threads = StreamPool(self.url, options, self.max_threads, write_calls)

    @property
    def _llm_type(self) -> str:
        return "ringserve"

    def close(self, thread_id: object = None) -> None:
        """Erase one thread's stream from the server, or those of all threads."""
        self._threads.close(_name(thread_id)).result()

    async def aclose(self, thread_id: object = None) -> None:
        await asyncio.wrap_future(self._threads.close(_name(thread_id)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: str | bool | dict[str, Any] | None = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Offer tools. `tool_choice` is "auto", "none", "any" (or "required") or a tool's name."""
        if tool_choice is True or tool_choice == "any":
            tool_choice = "required"
        elif isinstance(tool_choice, str) and tool_choice not in ("auto", "none", "required"):
            tool_choice = {"type": "function", "function": {"name": tool_choice}}
        definitions = [convert_to_openai_tool(tool, strict=strict) for tool in tools]
        return self.bind(tools=definitions, tool_choice=tool_choice or None, **kwargs)

    def with_structured_output(
        self,
        schema: dict[str, Any] | type,
        *,
        include_raw: bool = False,
        method: Literal["json_schema", "function_calling"] = "json_schema",
        strict: bool | None = None,  # ignored, since a grammar always enforces the schema
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """Constrain replies to a Pydantic model, a TypedDict or a JSON schema."""
        if method != "json_schema":
            return super().with_structured_output(schema, include_raw=include_raw, **kwargs)
        parser: Runnable[Any, Any] = JsonOutputParser()
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            parser = PydanticOutputParser(pydantic_object=schema)
        form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": _schema(schema)}}
        model = self.bind(response_format=form, **kwargs)
        read: Runnable[Any, Any] = _check_complete | parser
        if not include_raw:
            return model | read
        parsed = RunnablePassthrough.assign(
            parsed=itemgetter("raw") | read,
            parsing_error=lambda _: None,
        )
        failed = RunnablePassthrough.assign(parsed=lambda _: None)
        return RunnableMap(raw=model) | parsed.with_fallbacks(
            [failed], exception_key="parsing_error"
        )

    # LangChain does not hand the config on to `_generate` and `_stream`, so these four do.

    def invoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        return super().invoke(input, config, **_with_thread(config, kwargs))

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        return await super().ainvoke(input, config, **_with_thread(config, kwargs))

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        return super().stream(input, config, **_with_thread(config, kwargs))

    def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        return super().astream(input, config, **_with_thread(config, kwargs))

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: object = None,
        **kwargs: Any,
    ) -> ChatResult:
        return generate_from_stream(self._stream(messages, stop, **kwargs))

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: object = None,
        **kwargs: Any,
    ) -> ChatResult:
        return await agenerate_from_stream(self._astream(messages, stop, **kwargs))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: object = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        tokens: queue.SimpleQueue[Token | None] = queue.SimpleQueue()
        future = self._threads.answer(self._conversation(messages, stop, kwargs), tokens.put)
        future.add_done_callback(lambda _: tokens.put(None))
        try:
            while (token := tokens.get()) is not None:
                if token.text or token.reasoning:
                    yield _token_chunk(token)
            yield _last_chunk(future.result())
        finally:
            future.cancel()

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: object = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        tokens: asyncio.Queue[Token | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        future = asyncio.wrap_future(
            self._threads.answer(
                self._conversation(messages, stop, kwargs),
                lambda token: loop.call_soon_threadsafe(tokens.put_nowait, token),
            )
        )
        future.add_done_callback(lambda _: tokens.put_nowait(None))
        try:
            while (token := await tokens.get()) is not None:
                if token.text or token.reasoning:
                    yield _token_chunk(token)
            yield _last_chunk(future.result())
        finally:
            future.cancel()

    def _conversation(
        self, messages: list[BaseMessage], stop: list[str] | None, kwargs: dict[str, Any]
    ) -> ThreadRequest:
        defaults = ("max_tokens", "temperature", "top_p", "seed", "recall_tokens")
        options: dict[str, Any] = {name: getattr(self, name) for name in defaults}
        options |= {"stop": stop} | _with_thread(None, kwargs)
        thread_id, tools = options.pop("thread_id"), options.pop("tools", None)
        turns = [_turn(message) for message in messages]
        leading = next((i for i, turn in enumerate(turns) if turn.role != "system"), len(turns))
        system = "\n\n".join(turn.text for turn in turns[:leading])
        return ThreadRequest(
            thread_id=_name(thread_id),
            open_options={"system": system or None, "tools": tools or None},
            turns=turns[leading:],
            options=cast(GenerateOptions, options),
            # Graphs mostly keep a structured reply in their state, and not among the messages.
            keep_reply=options.get("response_format") is None,
        )


def _with_thread(config: RunnableConfig | None, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {"thread_id": ensure_config(config).get("configurable", {}).get("thread_id")} | kwargs


def _name(thread_id: object) -> str | None:
    return None if thread_id is None else str(thread_id)


def _turn(message: BaseMessage) -> Turn:
    plain = convert_to_openai_messages(message)
    if any(
        block["type"] not in ("text", "tool_call", "reasoning") for block in message.content_blocks
    ):
        raise StreamError(
            "A message holds more than text. Images, audio and files are not supported."
        )
    calls = [
        ToolCall(call["id"] or "", call["name"], json.dumps(call["args"], ensure_ascii=False))
        for call in getattr(message, "tool_calls", ())
    ]
    return Turn(
        role="system" if plain["role"] == "developer" else plain["role"],
        text=message.text,
        tool_calls=calls,
        tool_call_id=getattr(message, "tool_call_id", None),
        pin=message.additional_kwargs.get("pin"),
    )


def _hermes_calls(turn: Turn) -> str:
    return "\n".join(
        f'<tool_call>\n{{"name": "{call.name}", "arguments": {call.arguments}}}\n</tool_call>'
        for call in turn.tool_calls
    )


def _json_calls(turn: Turn) -> str:
    return "; ".join(
        f'{{"name": "{call.name}", "parameters": {call.arguments}}}' for call in turn.tool_calls
    )


def _schema(schema: dict[str, Any] | type) -> dict[str, Any]:
    if isinstance(schema, dict) and "name" not in schema and "function" not in schema:
        return schema
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        fields = schema.model_json_schema()
    else:
        fields = convert_to_openai_tool(schema)["function"]["parameters"]
    # Forbid extra fields, or a small model invents them until it runs out of tokens.
    return {"additionalProperties": False, **fields} if "properties" in fields else fields


def _check_complete(message: AIMessage) -> AIMessage:
    """Refuse a truncated reply, since LangChain's parsers would silently complete its JSON."""
    if message.response_metadata.get("finish_reason") == "length":
        raise StreamError("The structured reply was cut short. Raise max_tokens.", "length")
    return message


def _token_chunk(token: Token) -> ChatGenerationChunk:
    extra = {"reasoning_content": token.reasoning} if token.reasoning else {}
    return ChatGenerationChunk(message=AIMessageChunk(content=token.text, additional_kwargs=extra))


def _last_chunk(answer: ThreadReply) -> ChatGenerationChunk:
    reply = answer.reply
    message = AIMessageChunk(
        content="",
        chunk_position="last",
        tool_call_chunks=[
            tool_call_chunk(name=call.name, args=call.arguments, id=call.id, index=index)
            for index, call in enumerate(reply.tool_calls)
        ],
        usage_metadata={
            "input_tokens": answer.input_tokens,
            "output_tokens": reply.usage.completion_tokens,
            "total_tokens": answer.input_tokens + reply.usage.completion_tokens,
        },
        response_metadata={
            "finish_reason": reply.finish_reason,
            "stream_id": answer.stream_id,
            "position": reply.position,
            "evicted": reply.evicted,
            "recalled": list(map(asdict, reply.recalled)),
            "sent_messages": answer.sent_messages,
        },
    )
    return ChatGenerationChunk(message=message)
