"""The core's part of a stream as one value, and the checks that it must pass to be restored."""

from array import array

from ringserve.core import messages
from ringserve.core.capacity import Capacity
from ringserve.request import SamplingParams
from ringserve.saved import Count, Saved, require
from ringserve.scheduling.saved import SavedSequence
from ringserve.scheduling.spans import Span
from ringserve.text.saved import SavedReplyText


class SavedSampler(Saved):
    params: SamplingParams
    num_sampled: Count
    text: SavedReplyText | None
    penalized: bytes  # the tokens that penalties count, oldest first
    grammar_tokens: bytes  # a grammar is compiled again, and follows these


class SavedAsk(Saved):
    """Its own blocks stay behind. It is computed again, as it is after a preemption."""

    origin: Count
    spans: tuple[Span, ...]  # of the ring, when the ask began
    tokens: bytes


class SavedReply(Saved):
    """The generate or the ask that is under way."""

    id: Count
    sampler: SavedSampler
    ask: SavedAsk | None


class SavedStreamState(Saved):
    sequence: SavedSequence
    queue: list[messages.QueuedCommand]
    appending: list[messages.Done]
    pins: dict[Count, Count]
    most_evicted: Count
    reply: SavedReply | None
    num_parts: Count  # in which its blocks travel

    @property
    def unanswered(self) -> list[int]:
        """The ids of the commands that have yet to get their final output."""
        ids = [each.id for each in self.appending] + [each.id for each in self.queue]
        return [*ids, self.reply.id] if self.reply else ids

    def check(self, capacity: Capacity, vocab_size: int) -> None:
        """Refuse what could harm other work. A fault that ends only this stream may pass."""

        def tokens(data: bytes) -> "array[int]":
            require(len(data) % 4 == 0, "tokens")
            require(max(array("I", data), default=0) < vocab_size, "tokens")
            return array("i", data)

        def check_reply(params: SamplingParams, asked: int | None) -> None:
            listed = [*(params.stop_token_ids or ()), *(params.logit_bias or ())]
            require(all(0 <= each < vocab_size for each in listed), "sampling parameters")
            require(params.seed is not None and params.n == 1, "sampling parameters")
            require((params.logprobs or 0) <= capacity.config.max_logprobs, "logprobs")
            if asked is not None:
                most, limit = params.max_tokens, capacity.max_ask_len
                require(most is not None and asked + most <= limit, "ask (--max-model-len)")

        sequence, reply = self.sequence, self.reply
        tokens(sequence.tokens)
        sequence.check()
        ring, spec = sequence.memory, capacity.layout.state
        require((ring.state is None) == (spec is None), "recurrent state")
        if ring.state is not None and spec is not None:
            fork = reply.ask.origin if reply and reply.ask else None
            ring.state.check(spec, sequence.num_computed, fork)
        require(len(set(self.unanswered)) == len(self.unanswered), "commands")
        for command in self.queue:
            if isinstance(command, messages.Append):
                tokens(command.lead_in + command.token_ids)
            elif isinstance(command, messages.Generate):
                length = len(tokens(command.prompt))
                check_reply(command.params, length if command.is_ask else None)
            elif isinstance(command, messages.Rewind):
                require(command.num_tokens >= 0, "commands")
        if reply is None:
            return
        sampler, asked = reply.sampler, None
        tokens(sampler.penalized)
        tokens(sampler.grammar_tokens)
        if (ask := reply.ask) is not None:
            asked = len(tokens(ask.tokens)) - sampler.num_sampled
            ahead = sequence.num_computed - ask.origin
            require(asked > 0 and 0 <= ahead <= sequence.memory.shape.slack, "ask")
            require(sequence.memory.floor <= ask.origin, "ask")
            sequence.check_spans(ask.spans)
            require(list(ask.spans) == sorted(ask.spans, key=lambda span: span.start), "ask")
        check_reply(sampler.params, asked)
