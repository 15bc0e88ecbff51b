"""Offline use, with the interface of vLLM's `LLM`."""

import itertools
import os
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self, Unpack

from ringserve.backends import resolve_backend
from ringserve.config import DEFAULT_MODEL, EngineConfig
from ringserve.errors import RequestError, StartupError
from ringserve.frontend.batch import run_batch
from ringserve.frontend.engine import Engine
from ringserve.frontend.llm_outputs import RequestOutput, assemble
from ringserve.frontend.outputs import Delta
from ringserve.frontend.rings import request_ring
from ringserve.progress import progress_bar
from ringserve.request import Request, SamplingParams
from ringserve.text import lark
from ringserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ringserve.client import OpenOptions, Stream

Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None

# vLLM's arguments that change nothing here, and why.
_IDLE_ARGUMENTS = {
    "swap_space": "the cache is never swapped",
    "trust_remote_code": "no remote code is ever run",
    "disable_log_stats": "statistics are never logged",
}
_IDLE_ON_A_CPU = {
    "gpu_memory_utilization": "kv_cache_memory_bytes sets the size of the cache",
    "enforce_eager": "there are no CUDA graphs on a CPU",
}
_PROMPT_FORMS = 'a string, a list of token ids, {"prompt": ...} or {"prompt_token_ids": ...}'


class LLM:
    """A model in this process. The keyword arguments are the fields of `EngineConfig`."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **flags: Any) -> None:
        self.engine = Engine(_engine_config(os.fspath(model), flags))
        self._request_ids = itertools.count()
        self._close = weakref.finalize(self, self.engine.close)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continue one prompt or many. Outputs come in the prompts' order."""
        listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if listed and isinstance(listed[0], int):
            listed = [listed]
        texts, requests = [], []
        for prompt, params in zip(listed, self._each(sampling_params, len(listed)), strict=True):
            text, token_ids, salt = self._read_prompt(prompt)
            texts.append(text)
            requests.append(Request(prompt_token_ids=token_ids, params=params, cache_salt=salt))
        if priority is not None and len(priority) != len(requests):
            raise RequestError("Give one priority for each prompt.", param="priority")
        for request, each in zip(requests, priority or (), strict=False):
            request.priority = each
        return self._run(texts, requests, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation or many, with the model's chat template."""
        chats: list[Any] = list(messages)
        if chats and not isinstance(chats[0], list | tuple):
            chats = [chats]
        texts, requests = [], []
        for chat, params in zip(chats, self._each(sampling_params, len(chats)), strict=True):
            prompt = self.engine.inputs.chat(
                chat,
                chat_template_kwargs,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            ids, pinned = prompt.token_ids, prompt.pinned_tokens
            texts.append(self.engine.tokenizer.decode(ids, skip_special_tokens=False))
            requests.append(Request(prompt_token_ids=ids, params=params, pinned_tokens=pinned))
        return self._run(texts, requests, use_tqdm)

    def stream(self, **options: "Unpack[OpenOptions]") -> "Stream":
        """Open a stream, with the interface of `ringserve.client.connect`."""
        from ringserve.frontend.sessions.local import open_stream

        stream = open_stream(self.engine, **options)
        # `LLM(model).stream()` leaves no other reference to keep the engine from closing.
        weakref.finalize(stream, lambda llm: None, self)
        return stream

    def get_tokenizer(self) -> Tokenizer:
        return self.engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's and the flags' defaults, which apply where a call gives no SamplingParams."""
        return self.engine.inputs.sampling_params({})

    def close(self) -> None:
        """End all work, zero the cache and stop the engine's thread."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _each(self, params: Params, count: int) -> Sequence[SamplingParams]:
        if params is None or isinstance(params, SamplingParams):
            return [params or self.get_default_sampling_params()] * count
        if len(params) != count or not all(isinstance(each, SamplingParams) for each in params):
            raise RequestError(
                f"Give one SamplingParams, or a list with one for each of the {count} prompts.",
                param="sampling_params",
            )
        return params

    def _read_prompt(self, prompt: Prompt) -> tuple[str | None, Sequence[int], str | None]:
        """Return its text, its token ids and its cache salt."""
        content: Any = prompt
        salt = None
        if isinstance(prompt, Mapping):
            if "multi_modal_data" in prompt:
                raise RequestError("Images and other media are not supported; give text alone.")
            content = prompt.get("prompt_token_ids", prompt.get("prompt"))
            salt = prompt.get("cache_salt")
        if isinstance(content, str):
            return content, self.engine.inputs.prompt(content), salt
        if not isinstance(content, Iterable) or isinstance(content, bytes):
            raise RequestError(f"A prompt must be {_PROMPT_FORMS}.", param="prompt")
        return None, list(content), salt

    def _run(
        self, texts: Sequence[str | None], requests: list[Request], use_tqdm: bool
    ) -> list[RequestOutput]:
        # Before any work, so that a long list does not fail at its end.
        for index, request in enumerate(requests):
            try:
                self._check(request)
            except RequestError as error:
                message = f"Prompt {index}: {error}"
                raise RequestError(message, param=error.param, code=error.code) from None
        forms = {id(form): form for each in requests if (form := each.params.structured_outputs)}
        for sentence in dict.fromkeys(s for each in forms.values() for s in lark.unenforced(each)):
            warnings.warn(sentence, stacklevel=3)
        names = [str(next(self._request_ids)) for _ in requests]
        outputs: dict[int, RequestOutput] = {}
        with progress_bar("Generating", len(requests), use_tqdm) as advance:

            def finished(index: int, deltas: list[Delta]) -> None:
                outputs[index] = assemble(
                    names[index], texts[index], requests[index], deltas, self.engine.tokenizer
                )
                advance(1)

            run_batch(self.engine, requests, finished)
        return [outputs[index] for index in range(len(requests))]

    def _check(self, request: Request) -> None:
        ids, size = request.prompt_token_ids, self.engine.vocab_size
        if not ids or not all(isinstance(token, Integral) and 0 <= token < size for token in ids):
            raise RequestError(
                f"It must have at least one token, and only ids from 0 to {size - 1}.",
                param="prompt",
            )
        request_ring(request, len(ids), self.engine.capacity)


def _engine_config(model: str, flags: dict[str, Any]) -> EngineConfig:
    known = {field.name for field in fields(EngineConfig)}
    if unknown := sorted(flags.keys() - known - _IDLE_ARGUMENTS.keys()):
        raise StartupError(f"LLM does not support the argument {unknown[0]}; remove it.")
    given = {name: value for name, value in flags.items() if value is not None}
    config = EngineConfig(model=model, **{name: given[name] for name in given.keys() & known})
    on_gpu = resolve_backend(config.backend) == "cuda"
    for name, why in (_IDLE_ARGUMENTS | ({} if on_gpu else _IDLE_ON_A_CPU)).items():
        if name in given:
            warnings.warn(f"{name} has no effect: {why}.", stacklevel=3)
    return config
