"""The routes of the Responses API."""

from typing import Any

from fastapi import APIRouter, Request, Response, WebSocket

from ringserve.errors import RequestError
from ringserve.scheduling.prefixes import Scope
from ringserve.server.http.access import Access
from ringserve.server.http.errors import HttpError
from ringserve.server.http.openapi import takes
from ringserve.server.openai.response import CompletionResponse, encode_event
from ringserve.server.openai.responses.job import ResponseJob
from ringserve.server.openai.responses.socket import ResponsesSocket
from ringserve.server.openai.schemas import ResponseBody
from ringserve.server.service import Service

PATH = "/v1/responses"


def response_routes(service: Service, access: Access) -> APIRouter:
    router = APIRouter(tags=["responses"])

    def not_found() -> HttpError:
        message = "This key has no such stored response. It may have expired."
        if not service.settings.stores_responses:
            message = "This server stores no responses. Start it with --enable-response-store."
        return HttpError(404, message, param="response_id", code="response_not_found")

    @router.post(PATH, openapi_extra=takes(ResponseBody, streams=True))
    async def create_response() -> Response:
        """Answer a conversation, in the form of the Responses API."""
        return CompletionResponse(service, ResponseBody, ResponseJob)

    @router.websocket(PATH)
    async def response_socket(socket: WebSocket) -> None:
        await socket.accept()
        with service.bodies.share() as share:
            await ResponsesSocket(service, access, socket, share).serve()

    @router.get(PATH + "/{response_id}")
    async def retrieve_response(request: Request, response_id: str) -> Response:
        """A stored response."""
        if request.query_params.get("stream", "false") != "false":
            message = "A stored response cannot be streamed again. Leave stream out."
            raise RequestError(message, param="stream", code="unsupported")
        if (stored := service.responses.get(Scope(request.state.owner), response_id)) is None:
            raise not_found()
        return Response(encode_event(stored.response), media_type="application/json")

    @router.delete(PATH + "/{response_id}")
    async def delete_response(request: Request, response_id: str) -> dict[str, Any]:
        """Forget a stored response. Those that continued it keep their own conversation."""
        if not service.responses.remove(Scope(request.state.owner), response_id):
            raise not_found()
        await service.wiper.wipe()
        return {"id": response_id, "object": "response", "deleted": True}

    return router
