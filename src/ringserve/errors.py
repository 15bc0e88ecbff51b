"""The errors that reach users. No message repeats what a user sent."""

import logging
import traceback


class RingserveError(Exception):
    """An error whose message is one line that names the cause and the remedy."""

    status = 500  # over HTTP
    code: str | None = None  # None if the fault is the server's
    param: str | None = None
    retry_after: float | None = None
    reason: str | None = None  # the limit that turned the work away, as the metrics name it


class StartupError(RingserveError, ValueError):
    """The model, the flags or the machine do not allow the engine to start."""


class RequestError(RingserveError, ValueError):
    """One request or stream command is refused; nothing else is affected."""

    status = 400
    code: str

    def __init__(
        self, message: str, *, param: str | None = None, code: str = "invalid_request"
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class OverloadedError(RequestError):
    """There is no room now; the same request may succeed after `retry_after` seconds."""

    status = 503
    retry_after: float
    reason: str

    def __init__(self, message: str, *, retry_after: float = 1.0, reason: str = "other") -> None:
        super().__init__(message, code="overloaded")
        self.reason = reason
        self.retry_after = retry_after


class EngineError(RingserveError):
    """The engine could not finish work that it had accepted."""


def safe_error(error: Exception) -> RingserveError:
    """Log where an unexpected exception arose, but not its message, which may hold users' text."""
    if isinstance(error, RingserveError):
        return error
    name, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("ringserve").error("%s in the engine:\n%s", name, frames)
    return EngineError(f"An internal error ({name}) ended this work; the server's log has more.")
