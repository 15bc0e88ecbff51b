"""From the fields that the generating routes share to the engine's Request."""

from array import array
from typing import Any

from ringserve.errors import RequestError
from ringserve.request import Request, SamplingParams, StructuredOutputsParams
from ringserve.server.openai.job import Caller
from ringserve.server.openai.schemas import GenerationBody
from ringserve.server.openai.scores import ScoreWriter
from ringserve.server.service import Service
from ringserve.text.pieces import LengthCheck


def sampling_params(
    service: Service, body: GenerationBody, prompt_length: int, **chosen: Any
) -> SamplingParams:
    """`chosen` wins over the body."""
    engine = service.engine
    default_length = engine.inputs.defaults.get("max_tokens")
    values = body.sampling_values() | chosen
    if values["max_tokens"] is None and default_length is not None:
        # A default must not be the reason that a request is too long.
        left = max(1, engine.max_model_len - prompt_length)
        room = default_length if may_roll(service, body) else left
        values["max_tokens"] = max(min(default_length, room), body.min_tokens)
    if body.top_p == 0:  # OpenAI allows it, and only the likeliest token is then left
        values |= {"top_p": 1.0, "top_k": 1}
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or ()
    values |= {"stop": [stop for stop in stops if stop] or None, "logit_bias": _logit_bias(body)}
    return engine.inputs.sampling_params(values)


def may_roll(service: Service, body: GenerationBody) -> bool:
    """Whether a ring lifts the limit on the request's length."""
    asks = body.window is not None or body.truncation == "auto"
    return asks or service.engine.config.roll_context


def score_writer(service: Service, body: GenerationBody) -> ScoreWriter:
    as_ids = body.return_tokens_as_token_ids
    if as_ids is None:
        as_ids = service.settings.names_tokens_by_id
    return ScoreWriter(service.engine.tokenizer, as_ids)


def structured_outputs(body: GenerationBody) -> StructuredOutputsParams | None:
    older = {
        "json": body.guided_json if body.json_schema is None else body.json_schema,
        "regex": body.guided_regex,
        "choice": body.guided_choice,
        "grammar": body.grammar or body.guided_grammar,
    }
    form = {name: value for name, value in older.items() if value is not None}
    if body.structured_outputs is None:
        return StructuredOutputsParams(**form) if form else None  # type: ignore[arg-type]
    if form:
        raise RequestError(
            "Set only one of structured_outputs, grammar, json_schema and the guided_ fields.",
            param="structured_outputs",
        )
    return body.structured_outputs.params()


def length_check(service: Service, body: GenerationBody) -> LengthCheck | None:
    """Stops the tokenising of a prompt as soon as it cannot fit."""
    engine = service.engine

    def check(tokens: int) -> None:
        if tokens > engine.max_model_len:
            raise RequestError(
                f"This model's maximum context length is {engine.max_model_len} tokens, and the "
                f"prompt has at least {tokens}. The prompt is too long: shorten it, set `window` "
                "in the request, or start the server with --roll-context.",
                param="prompt",
                code="context_length_exceeded",
            )

    return None if may_roll(service, body) or body.truncate_prompt_tokens is not None else check


def truncated(service: Service, body: GenerationBody, token_ids: "array[int]") -> "array[int]":
    length = body.truncate_prompt_tokens
    if length is None:
        return token_ids
    if length == -1:
        length = max(1, service.engine.max_model_len - (body.max_tokens or 1))
    if body.truncation_side == "right":
        return token_ids[:length]
    return token_ids[max(0, len(token_ids) - length) :]


def engine_request(
    body: GenerationBody,
    caller: Caller,
    token_ids: "array[int]",
    params: SamplingParams,
    pinned_tokens: int = 0,
) -> Request:
    return Request(
        prompt_token_ids=token_ids,
        params=params,
        pinned_tokens=pinned_tokens,
        owner=caller.owner,
        cache_salt=body.cache_salt,
        user=body.user,
        priority=body.priority,
        connection=caller.connection,
        roll_context=body.truncation == "auto",
    )


def _logit_bias(body: GenerationBody) -> dict[int, float] | None:
    """vLLM clamps a bias that is out of range."""
    biases = (body.logit_bias or {}).items()
    try:
        return {int(key): min(max(bias, -100.0), 100.0) for key, bias in biases} or None
    except ValueError:
        raise RequestError(
            "The keys of logit_bias must be token ids.", param="logit_bias"
        ) from None
