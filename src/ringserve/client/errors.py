"""What the client raises."""

from ringserve.errors import RingserveError
from ringserve.protocol.wire import Frame


class StreamError(RingserveError):
    """A command failed. Unless this is a subclass, the stream is unchanged and still open."""

    code: str

    def __init__(
        self,
        message: str,
        code: str = "invalid_request",
        *,
        param: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
        self.retry_after = retry_after

    @classmethod
    def from_frame(cls, frame: Frame) -> "StreamError":
        return cls(
            frame["message"],
            frame["code"],
            param=frame.get("param"),
            retry_after=frame.get("retry_after"),
        )


class StreamEndedError(StreamError):
    """The stream is gone for good; `code` says why."""


class ConnectionFailedError(StreamEndedError):
    """The server could not be reached, or not again within `reconnect_timeout`."""

    def __init__(self, message: str, code: str = "connection_failed") -> None:
        super().__init__(message, code)
