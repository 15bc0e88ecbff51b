"""The Python client of the stream protocol. docs/client.md is its manual."""

from ringserve.client.async_stream import AsyncGeneration, AsyncStream, connect_async
from ringserve.client.errors import ConnectionFailedError, StreamEndedError, StreamError
from ringserve.client.options import AppendOptions, ConnectOptions, GenerateOptions, OpenOptions
from ringserve.client.results import (
    Appended,
    Rebuilt,
    Recalled,
    Reply,
    StreamInfo,
    Token,
    ToolCall,
    Usage,
)
from ringserve.client.stream import Generation, Stream, connect

__all__ = [
    "AppendOptions",
    "Appended",
    "AsyncGeneration",
    "AsyncStream",
    "ConnectOptions",
    "ConnectionFailedError",
    "GenerateOptions",
    "Generation",
    "OpenOptions",
    "Rebuilt",
    "Recalled",
    "Reply",
    "Stream",
    "StreamEndedError",
    "StreamError",
    "StreamInfo",
    "Token",
    "ToolCall",
    "Usage",
    "connect",
    "connect_async",
]
