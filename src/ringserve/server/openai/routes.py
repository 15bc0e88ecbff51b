"""The HTTP routes, other than those of streams."""

import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from ringserve import __version__
from ringserve.server.http.body import Schema, parse_body, read_body
from ringserve.server.http.openapi import takes
from ringserve.server.openai.chat import ChatJob
from ringserve.server.openai.completions import CompletionJob
from ringserve.server.openai.response import CompletionResponse, json_bytes
from ringserve.server.openai.schemas import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from ringserve.server.openai.tokenization import detokenize, tokenize
from ringserve.server.service import Service, shutting_down

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"  # the version that all scrapers read


def model_routes(service: Service) -> APIRouter:
    router = APIRouter()
    created = int(time.time())

    @router.post("/v1/chat/completions", openapi_extra=takes(ChatBody, streams=True))
    async def chat_completions() -> Response:
        """Answer a conversation."""
        return CompletionResponse(service, ChatBody, ChatJob)

    @router.post("/v1/completions", openapi_extra=takes(CompletionBody, streams=True))
    async def completions() -> Response:
        """Continue or score one or more prompts."""
        return CompletionResponse(service, CompletionBody, CompletionJob)

    async def answer(
        request: Request, schema: type[Schema], work: Callable[[Service, Schema], dict[str, Any]]
    ) -> Response:
        with service.under_way() as share:
            body = await read_body(request, share)
            content = await service.off_loop(
                len(body), lambda: json_bytes(work(service, parse_body(body, schema)))
            )
        return Response(content, media_type="application/json")

    @router.post("/tokenize", openapi_extra=takes(TokenizeBody))
    async def tokenize_text(request: Request) -> Response:
        """The token ids of a prompt or a conversation."""
        return await answer(request, TokenizeBody, tokenize)

    @router.post("/detokenize", openapi_extra=takes(DetokenizeBody))
    async def detokenize_ids(request: Request) -> Response:
        """The text of token ids."""
        return await answer(request, DetokenizeBody, detokenize)

    def card(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "ringserve",
            "root": service.engine.config.model,
            "parent": None,
            "max_model_len": service.engine.max_model_len,
        }

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """The model, under each of its names."""
        return {"object": "list", "data": [card(name) for name in service.settings.model_names]}

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        """The model under one name."""
        if not name:
            return await list_models()
        service.check_model(name)
        return card(name)

    return router


def status_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/health", response_class=Response)
    @router.head("/health", include_in_schema=False)
    @router.api_route("/ping", methods=["GET", "POST"], include_in_schema=False)
    async def health() -> Response:
        """200 while the engine works, and 503 once it has failed."""
        service.check_healthy()
        return Response()

    @router.get("/ready", response_class=Response)
    @router.head("/ready", include_in_schema=False)
    async def ready() -> Response:
        """As /health, and 503 also from the start of a shutdown."""
        service.check_ready()
        if service.leaving:
            raise shutting_down()
        return Response()

    @router.get("/version")
    async def version() -> dict[str, str]:
        """ringserve's version."""
        return {"version": __version__}

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(service.metrics.render(), media_type=_PROMETHEUS_TEXT)

    return router
