"""From the fields that the generating routes share to the engine's Request."""

from array import array
from dataclasses import dataclass
from typing import Any

from ringserve.errors import RequestError
from ringserve.frontend.rings import too_long
from ringserve.request import Request, StructuredOutputsParams
from ringserve.server.openai.schemas import GenerationBody
from ringserve.server.openai.scores import ScoreWriter
from ringserve.server.service import Service
from ringserve.text.replies import ReplyPlan


@dataclass(frozen=True)
class Caller:
    owner: str
    request_id: str
    connection: str | None = None  # a socket, which has a cache of its own


@dataclass(frozen=True)
class RequestBuilder:
    service: Service
    body: GenerationBody
    caller: Caller

    @property
    def may_roll(self) -> bool:
        """Whether a ring lifts the limit on the request's length."""
        asks = self.body.window is not None or self.body.truncation == "auto"
        return asks or self.service.engine.config.roll_context

    def check_length(self, tokens: int) -> None:
        """Stops the tokenising of a prompt as soon as it cannot fit."""
        limit = self.service.engine.max_model_len
        if tokens > limit and not self.may_roll and self.body.truncate_prompt_tokens is None:
            raise too_long(limit, f"the prompt has at least {tokens}", "prompt")

    def truncated(self, token_ids: "array[int]") -> "array[int]":
        if (length := self.body.truncate_prompt_tokens) is None:
            return token_ids
        if length == -1:
            length = max(1, self.service.engine.max_model_len - (self.body.max_tokens or 1))
        if self.body.truncation_side == "right":
            return token_ids[:length]
        return token_ids[max(0, len(token_ids) - length) :]

    def plan(self, chat_prompt: "array[int] | None", **fields: Any) -> ReplyPlan:
        fields |= {"response_format": self.body.response_format}
        form = _structured_outputs(self.body)
        return self.service.engine.inputs.plan_reply(chat_prompt, structured_outputs=form, **fields)

    def request(self, token_ids: "array[int]", plan: ReplyPlan, **chosen: Any) -> Request:
        """`chosen` are sampling parameters, which win over the body's."""
        body, engine = self.body, self.service.engine
        values = body.sampling_values() | chosen
        default_length = engine.inputs.defaults.get("max_tokens")
        if values["max_tokens"] is None and default_length is not None:
            # A default must not be the reason that a request is too long.
            left = max(1, engine.max_model_len - len(token_ids))
            room = default_length if self.may_roll else left
            values["max_tokens"] = max(min(default_length, room), body.min_tokens)
        if body.top_p == 0:  # OpenAI allows it, and only the likeliest token is then left
            values |= {"top_p": 1.0, "top_k": 1}
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or ()
        values |= {"stop": list(filter(None, stops)) or None, "logit_bias": _logit_bias(body)}
        return Request(
            prompt_token_ids=token_ids,
            params=plan.apply(engine.inputs.sampling_params(values)),
            owner=self.caller.owner,
            cache_salt=body.cache_salt,
            user=body.user,
            priority=body.priority,
            connection=self.caller.connection,
            roll_context=body.truncation == "auto",
        )

    def score_writer(self) -> ScoreWriter:
        if (as_ids := self.body.return_tokens_as_token_ids) is None:
            as_ids = self.service.settings.names_tokens_by_id
        return ScoreWriter(self.service.engine.tokenizer, as_ids)


def _structured_outputs(body: GenerationBody) -> StructuredOutputsParams | None:
    older = {
        "json": body.guided_json if body.json_schema is None else body.json_schema,
        "regex": body.guided_regex,
        "choice": body.guided_choice,
        "grammar": body.grammar or body.guided_grammar,
    }
    form: dict[str, Any] = {name: value for name, value in older.items() if value is not None}
    if body.structured_outputs is None:
        return StructuredOutputsParams(**form) if form else None
    if form:
        message = "Set only one of structured_outputs, grammar, json_schema and the guided_ fields."
        raise RequestError(message, param="structured_outputs")
    return body.structured_outputs.params()


def _logit_bias(body: GenerationBody) -> dict[int, float] | None:
    """vLLM clamps a bias that is out of range."""
    biases = (body.logit_bias or {}).items()
    try:
        return {int(key): min(max(bias, -100.0), 100.0) for key, bias in biases} or None
    except ValueError:
        message = "The keys of logit_bias must be token ids."
        raise RequestError(message, param="logit_bias") from None
