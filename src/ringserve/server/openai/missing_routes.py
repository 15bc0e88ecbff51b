"""vLLM's routes that we lack. Each is refused by name, so that nobody hunts for a typing error."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter

from ringserve.server.http.errors import HttpError

MISSING_ROUTES = {
    "embeddings": ["/v1/embeddings", "/v2/embed", "/pooling"],
    "scoring, reranking or classification": [
        "/classify",
        "/score",
        "/v1/score",
        "/generative_scoring",
        "/rerank",
        "/v1/rerank",
        "/v2/rerank",
    ],
    "compaction; a conversation on a ring needs none": ["/v1/responses/compact"],
    "background responses; close the connection to cancel": ["/v1/responses/{id}/cancel"],
    "list of a response's input": ["/v1/responses/{id}/input_items"],
    "count of a response's input; use /tokenize": ["/v1/responses/input_tokens"],
    "conversation objects; use previous_response_id": [
        "/v1/conversations",
        "/v1/conversations/{rest:path}",
    ],
    "Anthropic or Cohere API; use /v1/chat/completions": [
        "/v1/messages",
        "/v1/messages/{rest:path}",
        "/cohere/v2/chat",
    ],
    "audio": ["/v1/audio/transcriptions", "/v1/audio/translations", "/v1/realtime"],
    "LoRA adapters": ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"],
    "batch route; send the requests side by side": ["/v1/chat/completions/batch"],
    "render routes; use /tokenize": ["/v1/chat/completions/render", "/v1/completions/render"],
    "such alias; use /v1/completions": ["/invocations", "/inference/v1/generate"],
    "reset route; DELETE /v1/streams erases a key's prefixes": ["/reset_prefix_cache"],
    "sleep mode": ["/sleep", "/wake_up", "/is_sleeping"],
    "profiler": ["/start_profile", "/stop_profile"],
    "such report; see /metrics and /v1/models": ["/load", "/server_info", "/tokenizer_info"],
    "page of API docs; see /openapi.json": ["/docs", "/redoc"],
}


def missing_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    for feature, paths in MISSING_ROUTES.items():
        for path in paths:
            name = path.removesuffix("/{rest:path}")
            refuse = _refusal(f"{name} is not supported: ringserve has no {feature}.")
            router.add_api_route(path, refuse, methods=["GET", "POST", "DELETE"])
    return router


def _refusal(message: str) -> Callable[[], Awaitable[None]]:
    async def refuse() -> None:
        raise HttpError(404, message, code="unsupported")

    return refuse
