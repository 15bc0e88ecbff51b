"""ringserve as its users reach it: a server process, a WebSocket and HTTP."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import httpx

from ringserve.client import connect_async
from ringserve.measure.speed import RingSubject
from tests.support.server import Server, serve


class Ringserve(RingSubject):
    def __init__(self, server: Server, http: httpx.AsyncClient) -> None:
        super().__init__(lambda: connect_async(server.url, format="raw"))
        self.server = server
        self.http = http

    async def complete(self, prompts: list[list[int]], max_tokens: int) -> None:
        async def one(prompt: list[int]) -> None:
            body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
            reply = await self.http.post("/v1/completions", json=body | {"ignore_eos": True})
            assert reply.raise_for_status().json()["usage"]["completion_tokens"] == max_tokens

        await asyncio.gather(*map(one, prompts))

    async def logprobs(self, token_ids: list[int]) -> list[float]:
        body = {"prompt": token_ids, "max_tokens": 0, "echo": True, "logprobs": 0}
        reply = await self.http.post("/v1/completions", json=body)
        return reply.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"][1:]


@asynccontextmanager
async def start_ringserve(model: str, flags: Sequence[object]) -> AsyncIterator[Ringserve]:
    with serve(*flags, model=model) as server:
        async with httpx.AsyncClient(base_url=server.url, timeout=None) as http:
            subject = Ringserve(server, http)
            try:
                yield subject
            finally:
                await subject.close()
