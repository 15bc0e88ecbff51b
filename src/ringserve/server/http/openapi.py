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


def error_responses() -> dict[int | str, dict[str, Any]]:
    """Every route's `responses`. With a default, FastAPI leaves out its own 422."""
    return {"default": {"description": "An error", "content": _json(ErrorReply)}}


class DocumentedApp(FastAPI):
    """Adds the bodies' schemas and the key to its document, when that is first wanted."""

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        if "security" not in document:
            _, definitions = models_json_schema(
                [(each, "validation") for each in (*BODIES, ErrorReply)], ref_template=_REFERENCE
            )
            components = document.setdefault("components", {})
            components.setdefault("schemas", {}).update(definitions["$defs"])
            components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            document["security"] = [{"key": []}, {}]
        return document


def _json(schema: type[BaseModel]) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=schema.__name__)}}}
