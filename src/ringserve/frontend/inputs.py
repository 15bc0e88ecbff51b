"""The input processor: defaults, chat templates, tokenising and grammars, for every API."""

import random
import secrets
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ringserve.config import EngineConfig
from ringserve.core.messages import Ready
from ringserve.errors import RequestError
from ringserve.frontend.prompt_cache import EncodedPrompt, PromptCache
from ringserve.frontend.scoped_cache import ScopedCache
from ringserve.request import SamplingParams, sampling_overrides
from ringserve.scheduling.prefixes import Scope
from ringserve.text.chat_template import ChatPrompt
from ringserve.text.replies import ReplyPlan, plan_reply
from ringserve.text.tokenizer import Tokenizer
from ringserve.text.transcript import Transcript


class InputProcessor:
    """A request's own fields win over the operator's flags, and those over the model's files."""

    def __init__(
        self,
        config: EngineConfig,
        ready: Ready,
        tokenizer: Tokenizer | None,
        prompts: ScopedCache[EncodedPrompt],
    ) -> None:
        folder = Path(ready.tokenizer_folder)
        self.tokenizer = tokenizer or Tokenizer.load(folder, config.chat_template)
        self.overrides = sampling_overrides(config)
        # The unary plus makes a number of a JSON `true`.
        self.defaults = {k: +v for k, v in (ready.sampling_defaults | self.overrides).items()}
        self._config = config
        self._prompts = PromptCache(self.tokenizer, prompts)
        self._vocab_size = ready.vocab_size
        self._seeds = None if config.seed is None else random.Random(config.seed)

    def sampling_params(self, given: Mapping[str, Any]) -> SamplingParams:
        return SamplingParams(**self.defaults | dict(given))

    def prompt(self, text: str, add_special_tokens: bool = True, **options: Any) -> "array[int]":
        """The one place where control markers are read as such: the caller wrote the template."""
        return self.tokenizer.encode(
            text, add_special_tokens=add_special_tokens, allow_markers=True, **options
        )

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        template_kwargs: Mapping[str, Any] | None,
        scope: Scope | None = None,
        **options: Any,
    ) -> ChatPrompt:
        """A whole conversation. `options` are those of `ChatTemplate.encode`."""
        if (template := self.tokenizer.chat_template) is None:
            raise RequestError(
                "This model has no chat template. Send a plain prompt, or set --chat-template.",
                param="messages",
            )
        if scope is not None and self.caches(scope):
            options["tokenize"] = partial(self._prompts.encode, scope)
        return template.encode(messages, template_kwargs=self._kwargs(template_kwargs), **options)

    def caches(self, scope: Scope) -> bool:
        """Whether a request's work is kept for the next one."""
        return self._config.enable_prefix_caching or scope.connection is not None

    def transcript(
        self,
        system: str | None,
        tools: Sequence[Mapping[str, Any]] | None,
        template_kwargs: Mapping[str, Any] | None,
    ) -> "tuple[array[int], Transcript]":
        """The opening of a conversation that goes on turn by turn."""
        return Transcript.open(self.tokenizer, system, tools, self._kwargs(template_kwargs))

    def plan_reply(self, chat_prompt: Sequence[int] | None, **fields: Any) -> ReplyPlan:
        """The grammar and the parser of a reply. Only a chat's reply is parsed for reasoning."""
        config = self._config
        plan = plan_reply(
            self.tokenizer,
            tool_parser=config.tool_call_parser,
            reasoning_parser=None if chat_prompt is None else config.reasoning_parser,
            prompt_token_ids=chat_prompt or (),
            **fields,
        )
        if plan.tool_mode == "auto" and not config.enable_auto_tool_choice:
            raise RequestError(
                "This server runs with --no-enable-auto-tool-choice. Set tool_choice to "
                '"required", "none" or a tool.',
                param="tool_choice",
            )
        return plan

    def token_array(self, token_ids: Iterable[int], param: str) -> "array[int]":
        """A copy of ids that a user sent, checked against the vocabulary."""
        try:
            tokens = array("i", token_ids)
        except (OverflowError, TypeError):
            tokens = array("i", [-1])
        # Read unsigned, a negative id is too large. Python's own max would hold the GIL for long.
        if tokens and np.frombuffer(tokens, np.uint32).max() >= self._vocab_size:
            raise RequestError(
                f"{param} has a token id outside the model's vocabulary; use ids from 0 to "
                f"{self._vocab_size - 1}.",
                param=param,
            )
        return tokens

    def for_core(self, params: SamplingParams) -> SamplingParams:
        """Check what depends on the model, and choose a seed. The grammar travels apart."""
        self.token_array(params.stop_token_ids or (), "stop_token_ids")
        self.token_array(params.logit_bias or (), "logit_bias")
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > (most := self._config.max_logprobs):
                message = f"{name} must be from 0 to {most}, the server's --max-logprobs."
                raise RequestError(message, param=name)
        seed = params.seed
        if seed is None:
            seed = self._seeds.getrandbits(64) if self._seeds else secrets.randbits(64)
        return replace(params, seed=seed, structured_outputs=None)

    def _kwargs(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        return {**(self._config.default_chat_template_kwargs or {}), **(given or {})}
