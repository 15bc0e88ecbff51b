"""Errors as HTTP replies, in OpenAI's shape."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Scope

from ringserve.errors import RequestError, RingserveError
from ringserve.protocol.json_checks import expectations

REFUSAL = "refusal"  # the key in a request's state for why there was no room for it

# vLLM's names for the types.
_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_ROUTING_ERRORS = {
    404: ("There is no such route. /openapi.json lists the routes.", "not_found"),
    405: ("This route takes another method; see the Allow header.", "method_not_allowed"),
}


class HttpError(RequestError):
    """A refusal whose status is not 400."""

    def __init__(self, status: int, message: str, *, code: str, param: str | None = None) -> None:
        super().__init__(message, param=param, code=code)
        self.status = status
        if status in (429, 503):
            self.reason = code


def audit_unavailable() -> HttpError:
    message = "The server cannot write its audit log, and so takes no work. Retry later."
    return HttpError(503, message, code="audit_unavailable")


def error_body(error: RingserveError) -> dict[str, Any]:
    kind, code = _TYPES.get(error.status, "BadRequestError"), error.code or "internal_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": code}}


def error_response(error: RingserveError, scope: Scope | None = None) -> JSONResponse:
    response = JSONResponse(error_body(error), error.status)
    if error.reason is not None:
        if scope is not None:
            scope["state"][REFUSAL] = error.reason
        response.headers["Retry-After"] = str(math.ceil(error.retry_after or 1))
    elif response.status_code == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def invalid_field(problems: Sequence[Mapping[str, Any]], names: frozenset[str]) -> RequestError:
    """The most exact of pydantic's problems. Only `names` appear, since keys are users' text."""
    paths = [
        [part for part in problem["loc"] if isinstance(part, int) or part in names]
        for problem in problems
    ]
    path = max(paths, key=len)
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:]
    expected = expectations(each for each, at in zip(problems, paths, strict=True) if at == path)
    return RequestError(f"{param or 'The body'}: {expected}.", param=param or None)


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RingserveError)
    async def refused(request: Request, error: RingserveError) -> JSONResponse:
        return error_response(error, request.scope)

    @app.exception_handler(RequestValidationError)
    async def invalid_parameter(_: Request, error: RequestValidationError) -> JSONResponse:
        # Bodies are validated elsewhere, so these are the names of declared parameters.
        names = frozenset(str(problem["loc"][1]) for problem in error.errors())
        return error_response(invalid_field(error.errors(), names))

    @app.exception_handler(HTTPException)
    async def unrouted(_: Request, error: HTTPException) -> JSONResponse:
        message, code = _ROUTING_ERRORS.get(error.status_code, (error.detail, "invalid_request"))
        response = error_response(HttpError(error.status_code, message, code=code))
        response.headers.update(error.headers or {})
        return response
