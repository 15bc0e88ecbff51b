"""`/tokenize` and `/detokenize`, and the prompt of a conversation."""

from typing import Any

from ringserve.errors import RequestError
from ringserve.scheduling.prefixes import Scope
from ringserve.server.http.limits import MAX_TOKENIZED
from ringserve.server.openai.schemas import Conversation, DetokenizeBody, Message, TokenizeBody
from ringserve.server.service import Service
from ringserve.text.chat_template import ChatPrompt
from ringserve.text.pieces import LengthCheck


def chat_prompt(
    service: Service,
    body: Conversation,
    messages: list[Message],
    check_length: LengthCheck | None,
    scope: Scope | None = None,
) -> ChatPrompt:
    kwargs: dict[str, Any] = {}
    if effort := body.reasoning_effort:
        kwargs = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    kwargs |= {name: value for name in ("documents", "verbosity") if (value := getattr(body, name))}
    opens_turn = body.add_generation_prompt
    return service.engine.inputs.chat(
        [dict(message) for message in messages],
        kwargs | (body.chat_template_kwargs or {}),
        scope,
        tools=body.tools,
        add_generation_prompt=not body.continue_final_message if opens_turn is None else opens_turn,
        continue_final_message=body.continue_final_message,
        check_length=check_length,
    )


def tokenize(service: Service, body: TokenizeBody) -> dict[str, Any]:
    """The ids that the matching completion route would give the engine."""
    service.check_model(body.model)
    tokenizer = service.engine.tokenizer
    if body.prompt is not None and body.messages is None:
        token_ids = service.engine.inputs.prompt(
            body.prompt, body.add_special_tokens is not False, check_length=_check_tokenized
        )
    elif body.prompt is not None or body.messages is None:
        raise RequestError("Send either prompt or messages.", param="prompt")
    elif body.add_special_tokens:
        raise RequestError(
            "add_special_tokens is not supported with messages. Leave it out.",
            param="add_special_tokens",
            code="unsupported",
        )
    else:
        token_ids = chat_prompt(service, body, body.messages, _check_tokenized).token_ids
    names = list(map(tokenizer.token_text, token_ids)) if body.return_token_strs else None
    return {
        "count": len(token_ids),
        "max_model_len": service.engine.max_model_len,
        "tokens": token_ids.tolist(),
        "token_strs": names,
    }


def _check_tokenized(tokens: int) -> None:
    if tokens > MAX_TOKENIZED:
        raise RequestError(
            f"/tokenize lists at most {MAX_TOKENIZED} tokens. Send the text in parts.",
            code="reply_too_large",
        )


def detokenize(service: Service, body: DetokenizeBody) -> dict[str, Any]:
    service.check_model(body.model)
    size = max(service.engine.vocab_size, service.engine.tokenizer.vocab_size)
    if max(body.tokens, default=0) >= size:
        raise RequestError(
            f"tokens has an id outside the model's vocabulary; use ids from 0 to {size - 1}.",
            param="tokens",
        )
    return {"prompt": service.engine.tokenizer.decode(body.tokens, skip_special_tokens=False)}
