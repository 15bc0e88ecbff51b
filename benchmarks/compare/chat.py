"""Greedy replies to chat prompts, with and without a draft model.

A draft is of no use on random tokens, so this work has real prompts, and replies may end early.
"""

import argparse
import json
import re
import time
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

import httpx

from benchmarks.compare.llama import start_llama
from benchmarks.compare.ours import start_ringserve
from benchmarks.compare.settings import LLAMA, OURS, PAUSE, Setting
from ringserve.models.checkpoint import resolve_model
from ringserve.text.tokenizer import Tokenizer

PROMPTS = (
    "Explain why the sky is blue to a curious ten-year-old.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "I have three days in Lisbon in March. What should I see, and where should I eat?",
    "Draft a polite email that asks my landlord to repair a leaking kitchen tap.",
    "A train leaves at 9:15 and covers 210 km at 84 km/h. When does it arrive? Show your steps.",
    "Write the opening of a short story about a lighthouse keeper who finds a letter.",
)
MAX_TOKENS, CONTEXT = 96, 1024
# Each engine's draft is the same model in 8 bits.
OUR_DRAFT_TOKENS = 8
LLAMA_DRAFTS = {
    "a draft of 3": "--spec-draft-n-max 3",
    "a draft of up to 8": "--spec-draft-n-max 8 --spec-draft-p-min 0.5",
}
SETTINGS = (
    *(Setting(OURS, weights, "int8 cache") for weights in ("int8", "int4")),
    Setting(LLAMA, "Q4_K_M", "f16 cache"),
)


@dataclass
class Contender:
    setting: Setting
    draft: str | None
    tokens: int = 0
    seconds: float = 0.0
    replies: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.setting}, {self.draft or 'no draft'}"

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds

    def start(self, args: argparse.Namespace) -> AbstractAsyncContextManager[Any]:
        setting = self.setting
        if setting.engine == LLAMA:
            flags = ["--spec-type", "draft-simple", "-md", args.peer_draft] if self.draft else []
            return start_llama(
                args.llama_cpp,
                setting,
                args.peer_models,
                threads=args.threads,
                slots=1,
                length=CONTEXT,
                contexts=None,
                flags=[*flags, *LLAMA_DRAFTS.get(self.draft or "", "").split()],
            )
        flags = [*setting.weight_flags, *setting.cache_flags, "--threads", args.threads]
        if self.draft:
            flags += ["--spec-model", args.draft_model, "--spec-tokens", OUR_DRAFT_TOKENS]
        pool = ["--max-model-len", CONTEXT, "--kv-cache-memory-bytes", "512M"]
        return start_ringserve(args.model, [*flags, *pool])

    async def reply(self, http: httpx.AsyncClient, prompt: list[int]) -> None:
        """Time the tokens after the first, as they reach the client."""
        body = {"prompt": prompt, "max_tokens": MAX_TOKENS, "temperature": 0, "top_k": 1}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with http.stream("POST", "/v1/completions", json=body) as response:
            events = [
                (time.perf_counter(), line.removeprefix("data: "))
                async for line in response.raise_for_status().aiter_lines()
                if line.startswith("data: {")
            ]
        chunks = [json.loads(event) for _, event in events]
        self.tokens += chunks[-1]["usage"]["completion_tokens"] - 1
        self.seconds += events[-1][0] - events[0][0]
        self.replies.append("".join(each["text"] for chunk in chunks for each in chunk["choices"]))


async def time_chat(args: argparse.Namespace) -> None:
    contenders = _contenders(args)
    template = Tokenizer.load(resolve_model(args.model)).chat_template
    assert template is not None, "the model has no chat template"
    chats = ([{"role": "user", "content": text}] for text in PROMPTS)
    prompts = [list(template.encode(messages).token_ids) for messages in chats]
    async with AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(each.start(args)) for each in contenders]
        for server in servers:
            await server.complete([prompts[0][:8]], 8)
        for prompt in prompts:
            for contender, server in zip(contenders, servers, strict=True):
                time.sleep(PAUSE)
                await contender.reply(server.http, prompt)
    _report(contenders)


def _contenders(args: argparse.Namespace) -> list[Contender]:
    drafts = {OURS: [None, f"a draft of up to {OUR_DRAFT_TOKENS}"]}
    if args.llama_cpp:
        drafts[LLAMA] = [None, *(LLAMA_DRAFTS if args.peer_draft else ())]
    every = [Contender(each, draft) for each in SETTINGS for draft in drafts.get(each.engine, ())]
    return [each for each in every if re.search(args.settings or "", str(each))]


def _report(contenders: list[Contender]) -> None:
    plain = {each.setting: each for each in contenders if each.draft is None}
    peer = max((each.rate for each in plain.values() if each.setting.engine != OURS), default=None)
    print(f"\n### {len(PROMPTS)} greedy chat replies of up to {MAX_TOKENS} tokens, one at a time\n")
    print("| | tokens/s | over no draft | over the peer with no draft | same replies as no draft |")
    print("|---|--:|--:|--:|--:|")
    for each in contenders:
        cells = [str(each), f"{each.rate:.1f}", "", f"{each.rate / peer:.2f}" if peer else "", ""]
        if each.draft and (own := plain.get(each.setting)):
            same = sum(a == b for a, b in zip(each.replies, own.replies, strict=True))
            cells[2], cells[4] = f"{each.rate / own.rate:.2f}", f"{same} of {len(PROMPTS)}"
        print(f"| {' | '.join(cells)} |", flush=True)
