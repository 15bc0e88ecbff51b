"""The OpenAPI document of routes that read their own bodies, as FastAPI would on the event loop."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from ringserve.server.openai.schemas import BODIES

_REFERENCE = "#/components/schemas/{model}"


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(BaseModel):
    error: Error


def takes(schema: type[BaseModel], *, streams: bool = False) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    extra: dict[str, Any] = {"requestBody": {"required": True, "content": _json(schema)}}
    if streams:
        extra["responses"] = {"200": {"content": {"text/event-stream": {}}}}
    return extra


class DocumentedApp(FastAPI):
    """Writes its document when that is first wanted, which start-up need not wait for."""

    _document: dict[str, Any] | None = None

    def openapi(self) -> dict[str, Any]:
        if self._document is None:
            self._document = super().openapi()
            complete_document(self._document)
        return self._document


def complete_document(document: dict[str, Any]) -> None:
    """Add the bodies' schemas and the key, and put our errors in place of FastAPI's 422."""
    _, definitions = models_json_schema(
        [(schema, "validation") for schema in (*BODIES, ErrorReply)], ref_template=_REFERENCE
    )
    components = document.setdefault("components", {})
    schemas = components.setdefault("schemas", {})
    schemas.update(definitions["$defs"])
    for name in ("HTTPValidationError", "ValidationError"):
        schemas.pop(name, None)
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}, {}]
    for path in document["paths"].values():
        for operation in path.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {
                "description": "An error",
                "content": _json(ErrorReply),
            }


def _json(schema: type[BaseModel]) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=schema.__name__)}}}
