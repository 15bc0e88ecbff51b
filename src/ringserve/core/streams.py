"""The core's state of a stream: its ring, and the commands that wait their turn.

A command starts when the stream is at rest: all its tokens but the last are computed. So what the
stream holds depends on its commands alone, never on their timing. Two things overlap without
changing that: plain appends join those under way, and appends go on beside an ask.
"""

from array import array
from collections import deque
from collections.abc import Callable

from ringserve.config import CacheLayout
from ringserve.core import messages
from ringserve.core.batch import Outbox
from ringserve.core.messages import Append, Done, Failed, Generate, Sampled, StreamCommand
from ringserve.core.requests import RequestState
from ringserve.core.sampling import Sampler, SamplerFactory
from ringserve.core.saved import SavedAsk, SavedReply, SavedStreamState
from ringserve.errors import OverloadedError, RequestError, RingserveError, safe_error
from ringserve.saved import require, restore_fields, save_fields
from ringserve.scheduling.fork import Fork
from ringserve.scheduling.ring import Ring
from ringserve.scheduling.scheduler import Scheduler
from ringserve.scheduling.sequence import Sequence
from ringserve.step import UNBOUNDED, ScoredToken
from ringserve.text.detokenizer import CONTEXT_TOKENS


class StreamState:
    num_prompt_logprobs = 0

    def __init__(
        self,
        command: messages.OpenStream,
        samplers: SamplerFactory,
        layout: CacheLayout,
        scheduler: Scheduler,
        outbox: Outbox,
        ended: Callable[[int], object],
    ) -> None:
        self.id = command.stream
        self.sampler: Sampler | None = None  # of the generate under way
        self._samplers = samplers
        self._scheduler = scheduler
        self._outbox = outbox
        self._ended = ended
        self._ring = Ring(scheduler.pool, layout, command.ring)
        self._sequence = Sequence(self._ring, array("i", command.token_ids))
        self._sequence.task, self._sequence.owner = self, command.owner
        self._queue: deque[StreamCommand] = deque()
        self._appending: deque[Done] = deque()  # each is sent when its position is reached
        self._pins: dict[int, int] = {}  # the ring's handles, by the id of the append
        self._generate_id = 0
        self._ask: RequestState | None = None
        self._most_evicted = 0

    def open(self, id: int) -> None:
        if self._scheduler.open(self._sequence):
            self._outbox.prompt_tokens += self._sequence.num_tokens
            self._outbox.add(Done(id))
            self._advance()
        else:
            error = OverloadedError(
                "The KV cache has no room for another stream. Close one, ask for a smaller "
                "window, or retry later.",
                retry_after=5,
                reason="kv_cache",
            )
            self._outbox.add(Failed.of(id, error))
            self._end(error)

    def enqueue(self, command: StreamCommand) -> None:
        if isinstance(command, messages.CloseStream) and command.at_once:
            self._start(command)
        else:
            self._queue.append(command)
            self._advance()

    def abort(self, id: int) -> None:
        if self._ask is not None and self._ask.id == id:
            self._ask.abort()
        elif self.sampler is not None and self._generate_id == id:
            self.sampler.finish_reason = "cancelled"
            self._send(Sampled(id))
        elif queued := [command for command in self._queue if command.id == id]:
            self._queue.remove(queued[0])
            self._outbox.add(Sampled(id, finish_reason="cancelled"))
        self._advance()

    def pause(self, paused: bool) -> None:
        self._sequence.paused = paused
        if self._ask is not None:
            self._ask.pause(paused)
        self._advance()

    def update(self, scores: list[ScoredToken] | None, token: ScoredToken | None) -> None:
        if scores and (logprobs := self._appending[0].logprobs) is not None:
            logprobs += [score.logprob for score in scores]
        if (sampler := self.sampler) is not None and token is not None:
            sampler.scheduled_at = sampler.scheduled_at or self._outbox.step_began
            output = sampler.accept(self._generate_id, token)
            if not output.is_stop_token:  # the chat template closes the turn itself
                self._sequence.append(token.token_id)
                self._outbox.generation_tokens += 1
            self._send(output)
        if self.sampler is None:
            self._advance()

    def fail(self, error: RingserveError) -> None:
        """A generate that fails ends alone. After any other failure the ring cannot be trusted."""
        if self.sampler is None:
            self._end(error)
            return
        self._outbox.add(Failed.of(self._generate_id, error))
        self._rest()
        self._advance()

    def release(self) -> None:
        if self._ask is not None:
            self._ask.release()
        self._scheduler.remove(self._sequence)

    def written_blocks(self) -> list[int]:
        return self._ring.written_blocks(self._sequence.num_computed)

    def save(self, num_parts: int) -> SavedStreamState:
        """All but the blocks' bytes. The stream is paused, with no step in flight."""
        reply = None
        if self._ask is not None:
            own, fork = self._ask.sequence, self._ask.sequence.memory
            assert isinstance(fork, Fork)
            tokens = own.tokens(fork.origin, own.num_tokens).tobytes()
            ask = SavedAsk(fork.origin, fork.spans, tokens)
            reply = SavedReply(self._ask.id, self._ask.sampler.save(), ask)
        elif self.sampler is not None:
            reply = SavedReply(self._generate_id, self.sampler.save(), None)
        return save_fields(SavedStreamState, self, reply=reply, num_parts=num_parts)

    def restore(self, saved: SavedStreamState) -> None:
        """Become the saved stream, paused. If this raises, it has taken none of the commands."""
        sequence, shape, reply = self._sequence, self._ring.shape, saved.reply
        sequence.paused = True
        restore_fields(sequence, saved.sequence)
        self._ring.list_spans()
        require(saved.num_parts or not sequence.num_computed, "blocks")
        if reply is not None:
            context = sequence.tokens(sequence.num_tokens - shape.window, sequence.num_tokens)
            own = array("i", reply.ask.tokens if reply.ask else b"")
            (sampler,) = self._samplers.make(reply.id, reply.sampler.params, context + own, shape)
            sampler.restore(reply.sampler)
            require(sampler.finish_reason is None, "reply")
            if reply.ask is None:
                self.sampler, self._generate_id, sequence.samples = sampler, reply.id, True
            else:
                fork = Fork(self._ring, reply.ask.origin)
                fork.spans = reply.ask.spans
                self._start_ask(reply.id, Sequence(fork, own), sampler)
        restore_fields(self, saved, "sequence", "reply", "num_parts")

    def _advance(self) -> None:
        """Report the appends that are computed, and start the commands that may start."""
        sequence = self._sequence
        while sequence.task is self:  # until the stream has ended
            while self._appending and self._appending[0].position <= sequence.num_computed + 1:
                done = self._appending.popleft()
                done.evicted_tokens = self._evicted(done.position)
                if done.logprobs is not None:
                    sequence.scored_from = UNBOUNDED
                self._outbox.add(done)
            if sequence.paused or not self._queue or not self._may_start(self._queue[0]):
                if sequence.remaining:
                    self._scheduler.wake(sequence)
                return
            command = self._queue.popleft()
            try:
                self._start(command)
            except Exception as error:
                self._queue.appendleft(command)
                self._end(safe_error(error))

    def _may_start(self, command: StreamCommand) -> bool:
        sequence, shape = self._sequence, self._ring.shape
        if self.sampler is not None:
            return False
        if sequence.remaining or self._appending:
            is_plain = isinstance(command, Append) and not (
                command.pin or command.logprobs or command.is_anchor
            )
            has_room = sequence.remaining <= shape.slack and sequence.scored_from == UNBOUNDED
            return is_plain and has_room and not shape.archive
        if self._ask is None or type(command) in (StreamCommand, messages.Unpin):
            return True
        # A pin that moves the others must wait, since the ask may be reading them.
        return isinstance(command, Append) and not (
            command.pin and self._ring.must_compact(len(array("i", command.token_ids)))
        )

    def _start(self, command: StreamCommand) -> None:
        match command:
            case Append():
                return self._start_append(command)
            case Generate():
                return self._start_generate(command)
            case messages.Rewind():
                first = self._sequence.first_held  # it stays, unless it is the stream's very first
                assert self._sequence.num_tokens - command.num_tokens >= first + (first > 0)
                self._rest(command.num_tokens)
            case messages.Unpin():
                self._ring.unpin(self._pins.pop(command.pin), self._sequence.num_computed)
            case messages.CloseStream():
                self._outbox.zero_first = True
                self._outbox.add(Done(command.id))
                return self._end(RequestError("The stream was closed.", code="closed"))
        position = self._sequence.num_tokens
        self._outbox.add(Done(command.id, position, self._evicted(position)))

    def _start_append(self, command: Append) -> None:
        sequence, tokens = self._sequence, array("i", command.lead_in + command.token_ids)
        start = sequence.num_tokens + len(array("i", command.lead_in))
        done = Done(command.id, sequence.num_tokens + len(tokens))
        if command.replaces_pin is not None:
            self._ring.unpin(self._pins.pop(command.replaces_pin), sequence.num_computed)
        if command.pin:
            self._pins[command.id] = self._ring.pin(start, done.position)
        if command.logprobs:
            done.logprobs = [None] if tokens and not start else []  # nothing predicts a first token
            sequence.scored_from = max(0, start - 1)
        if (state := self._ring.state) is not None:
            if tokens:
                state.begin_append(self._ring.held_from)
            if command.is_anchor:
                state.set_anchor(sequence.num_computed)
        sequence.extend(tokens)
        self._outbox.prompt_tokens += len(tokens)
        self._appending.append(done)

    def _start_generate(self, command: Generate) -> None:
        stream, prompt, shape = self._sequence, array("i", command.prompt), self._ring.shape
        position, outbox = stream.num_tokens, self._outbox
        context = stream.tokens(position - shape.window, position) + prompt
        (sampler,) = self._samplers.make(command.id, command.params, context, shape)
        outbox.prompt_tokens += len(prompt)
        outbox.add(messages.Started(command.id, context[-CONTEXT_TOKENS:].tobytes()))
        if command.is_ask:
            own = stream.tokens(stream.num_computed, position) + prompt
            fork = Sequence(Fork(self._ring, stream.num_computed), own)
            self._start_ask(command.id, fork, sampler)
            return
        self.sampler, self._generate_id, stream.samples = sampler, command.id, True
        if (state := self._ring.state) is not None:
            state.begin_reply(stream.num_computed, shape.slack // 2)
            if command.is_anchor:
                state.set_anchor(stream.num_computed)
        stream.extend(prompt)
        if sampler.finish_reason is not None:
            self._send(Sampled(command.id))

    def _start_ask(self, id: int, fork: Sequence, sampler: Sampler) -> None:
        fork.samples, fork.in_stream = sampler.finish_reason is None, True
        fork.parent = stream = self._sequence
        fork.owner, fork.paused = stream.owner, stream.paused
        self._ring.held_from = fork.memory.origin
        self._ask = RequestState(id, fork, sampler, self._scheduler, self._outbox, self._ask_ended)
        self._ask.start()

    def _ask_ended(self, _id: int) -> None:
        self._ask = self._ring.held_from = None
        self._advance()

    def _send(self, output: Sampled) -> None:
        assert self.sampler is not None
        if self.sampler.finish_reason is not None:
            self.sampler.finish(output)
            self._rest()
        output.position = self._sequence.num_tokens
        output.evicted_tokens = self._evicted(output.position)
        self._outbox.outputs.append(output)

    def _rest(self, num_dropped: int = 0) -> None:
        self.sampler = None
        self._sequence.truncate(self._sequence.num_tokens - num_dropped)

    def _evicted(self, position: int) -> int:
        evicted = self._ring.evicted(position)
        if evicted > self._most_evicted:  # after a rewind, tokens are not counted again
            self._outbox.evicted_tokens += evicted - self._most_evicted
            self._most_evicted = evicted
        return evicted

    def _end(self, error: RingserveError) -> None:
        """Release everything, and answer each command that is left with the error."""
        ids = [self.id, *(done.id for done in self._appending), *(each.id for each in self._queue)]
        ids += [self._ask.id] if self._ask else [self._generate_id] if self.sampler else []
        self.release()
        self._ask = self.sampler = None
        self._ended(self.id)
        for each in ids:
            self._samplers.grammars.pop(each, None)
            self._outbox.add(Failed.of(each, error))
