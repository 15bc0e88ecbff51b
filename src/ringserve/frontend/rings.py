"""Chooses the ring of a request or a stream, within what the model and the pool allow."""

from dataclasses import replace

from ringserve.core.capacity import DEFAULT_WINDOW, SMALL_WINDOW, Capacity, largest
from ringserve.errors import OverloadedError, RequestError
from ringserve.request import Request, check_count
from ringserve.scheduling.archive import MIN_WINDOW, UNIT
from ringserve.scheduling.ring import DEFAULT_SLACK, RingShape

MAX_REWIND = 4096
KEPT_REWIND = 1024  # the least that a kept ring tries to have
MAX_WINDOWED_TOKENS = 1 << 24  # a windowed prompt's length times n: each choice has its own copy


def request_ring(
    request: Request, length: int, capacity: Capacity, stream_blocks: int = 0
) -> RingShape | None:
    """The ring that a request asks for or that --roll-context gives it; None if it has none."""
    if not length:
        raise RequestError("The prompt is empty. Send at least one token.", param="prompt")
    if (shape := _choose_ring(request, length, capacity)) is None:
        return None
    if length * request.params.n > MAX_WINDOWED_TOKENS:
        raise RequestError(
            f"The prompt's tokens times n may be at most {MAX_WINDOWED_TOKENS}. Use a stream.",
            param="prompt",
        )
    if stream_blocks + shape.num_blocks(capacity.layout) > capacity.reservable_blocks:
        raise OverloadedError(
            "Open streams hold the KV cache that this window needs. Retry later, or ask for a "
            "smaller window.",
            retry_after=5,
            reason="kv_cache",
        )
    if capacity.config.enable_prefix_caching or request.connection is not None:
        roomy = _with_room_to_rewind(shape, capacity)
        if stream_blocks + roomy.num_blocks(capacity.layout) <= capacity.reservable_blocks:
            return roomy
    return shape


def _with_room_to_rewind(shape: RingShape, capacity: Capacity) -> RingShape:
    """The next turn of a kept ring may take back a whole reply, or the reasoning in it.

    The room changes no output, and never makes a ring take over half of what rings may have.
    """

    def fits(larger: RingShape) -> bool:
        return 2 * larger.num_blocks(capacity.layout) <= capacity.reservable_blocks

    if capacity.layout.state is not None and fits(replace(shape, snapshots=1)):
        shape = replace(shape, snapshots=1)
    wanted = min(max(shape.window, KEPT_REWIND), MAX_REWIND)
    slack = largest(lambda n: fits(replace(shape, slack=n)), wanted)
    return replace(shape, slack=max(shape.slack, slack))


def _choose_ring(request: Request, length: int, capacity: Capacity) -> RingShape | None:
    params, config, limit = request.params, capacity.config, capacity.max_model_len
    sinks = config.attention_sinks if params.attention_sinks is None else params.attention_sinks
    wanted = 1 if params.max_tokens is None else params.max_tokens
    if params.window is not None:
        pinned = max(sinks, request.pinned_tokens)
        return capacity.check(RingShape(window=params.window, sinks=pinned))
    # A reply of no set length is not to be cut short by a prompt that nearly fills the context.
    expected = limit // 4 if params.max_tokens is None else wanted
    rolls = config.roll_context or request.roll_context
    if rolls and length + expected > limit:
        # Half the context stays a window, however long the system prompt is.
        pinned = min(max(sinks, request.pinned_tokens), limit // 2)
        return capacity.shrink(RingShape(window=limit - pinned, sinks=pinned))
    if length + wanted > limit:
        needs = f"needs {length + wanted}: {length} in the prompt and {wanted} to generate"
        raise too_long(limit, f"the request {needs}", "prompt" if length >= limit else "max_tokens")
    if params.attention_sinks is not None and not rolls:
        raise RequestError("attention_sinks needs `window`; set both.", param="attention_sinks")
    return None


def too_long(limit: int, cause: str, param: str) -> RequestError:
    message = (
        f"This model's maximum context length is {limit} tokens, and {cause}. The prompt is too "
        "long: shorten it, set `window` in the request, or start the server with --roll-context."
    )
    return RequestError(message, param=param, code="context_length_exceeded")


def stream_ring(
    capacity: Capacity,
    sinks: int,
    window: int | None,
    pin_budget: int | None,
    archive: int = 0,
    max_rewind: int = 0,
) -> RingShape:
    """What the caller chose is kept or refused; the defaults shrink to fit."""
    check_count("max_rewind", max_rewind, 0, MAX_REWIND)
    if 0 < archive < UNIT:
        raise RequestError(f"archive must be 0 or at least {UNIT}.", param="archive")
    chosen = window or capacity.config.window
    shape = RingShape(
        window=chosen or DEFAULT_WINDOW,
        sinks=sinks,
        pin_budget=pin_budget or 0,
        archive=archive // UNIT * UNIT,
        slack=max(DEFAULT_SLACK, max_rewind),
    ).for_stream(capacity.layout)
    if pin_budget is None:
        budget = capacity.largest_pin_budget(replace(shape, window=chosen or SMALL_WINDOW))
        shape = replace(shape, pin_budget=budget)
    shape = capacity.shrink(shape) if window is None else capacity.check(shape)
    if archive:
        check_spans_are_seen(shape, capacity, "archive")
        if shape.window < MIN_WINDOW:
            raise RequestError(
                f"An archive needs a window of at least {MIN_WINDOW} tokens, in which to "
                "measure attention. Widen the window, or leave `archive` out.",
                param="archive",
            )
    return shape


def check_spans_are_seen(shape: RingShape, capacity: Capacity, param: str) -> None:
    own = capacity.layout.group_windows[0]
    if own is not None and own <= shape.window:
        raise RequestError(
            f"No layer of this model sees more than {own} tokens, so `{param}` would have no "
            "effect. Open the stream with a smaller window.",
            param=param,
        )
