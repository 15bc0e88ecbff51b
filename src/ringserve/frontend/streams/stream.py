"""An open stream: from its frames to the core's commands, and from the core's outputs to replies.

Commands go to the core at once, which runs them in order. Only those behind a `generate` wait
here, because the next turn's template tokens and a rewind's length depend on how it ended, and
those that the stream's recall holds back.
"""

import threading
from array import array
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from msgspec import msgpack

from ringserve.core import messages
from ringserve.core.saved import SavedStreamState
from ringserve.errors import RequestError, RingserveError
from ringserve.frontend.engine import Engine
from ringserve.frontend.outputs import LOWEST_LOGPROB
from ringserve.frontend.recall.index import recall_bytes
from ringserve.frontend.rings import check_spans_are_seen, stream_ring
from ringserve.frontend.streams import saved as saving
from ringserve.frontend.streams.commands import Command, open_transcript, prepare
from ringserve.frontend.streams.pins import Pins
from ringserve.frontend.streams.recall import Recall
from ringserve.frontend.streams.reply_frames import done_frame
from ringserve.frontend.streams.rewind import RewindLog
from ringserve.protocol import frames
from ringserve.protocol.limits import MAX_QUEUED_BYTES, MAX_QUEUED_COMMANDS
from ringserve.protocol.parsing import error_reply
from ringserve.protocol.wire import CommandId, Frame
from ringserve.request import limited_to
from ringserve.saved import require, restore_fields, save_fields
from ringserve.text.turns import Turns


class StreamProcessor:
    """Each submitted command gets exactly one final reply, through the listener.

    Any thread may call. Opening waits for the core, and so does submitting a grammar.
    """

    def __init__(
        self,
        engine: Engine,
        frame: frames.OpenFrame,
        listener: Callable[[Frame], None],
        owner: str = "",
        saved_sinks: int | None = None,
    ) -> None:
        """With `saved_sinks`, those of a saved stream's ring, it opens empty for `restore`."""
        token_ids, transcript = open_transcript(engine.inputs, frame)
        if saved_sinks is not None:
            del token_ids[:]
        sinks = frame.attention_sinks
        sinks = engine.config.attention_sinks if sinks is None else sinks
        self._ring = ring = stream_ring(
            engine.capacity,
            max(sinks, saved_sinks or len(token_ids)),
            **frame.model_dump(include={"window", "pin_budget", "archive", "max_rewind"}),
        )
        recall = engine.config.recall if frame.recall is None else frame.recall
        self.shape = {
            "format": "raw" if transcript is None else "chat",
            "window": ring.window,
            "attention_sinks": sinks,
            "pin_budget": ring.pin_budget,
            "archive": ring.archive,
            "max_rewind": frame.max_rewind,
            "kv_bytes": ring.num_blocks(engine.layout) * engine.layout.block_bytes,
            "recall": recall,
            "recall_bytes": recall_bytes(recall),
        }
        self.position = len(token_ids)  # as of the latest reply
        self.evicted = 0
        self.queued_commands = self.queued_bytes = self.queued_tokens = 0  # not yet answered
        self._engine = engine
        self._listener = listener
        self._opening = frame.model_copy(update={"recall": recall})
        self._transcript = transcript  # as it opened, for preparing commands on any thread
        self._turns = Turns(transcript, ring.reach(engine.layout)) if transcript else None
        self._last_role = "user"  # of the latest append, unless a generate was submitted since
        self._is_empty = not token_ids
        self._pins = Pins(ring.pin_budget)
        self._rewind_log: RewindLog | None = None
        self._lock = threading.RLock()
        self._sent: dict[int, Command] = {}  # and not yet answered
        self._queue: deque[Command] = deque()
        self._barrier: Command | None = None  # the generate or close that the queue waits for
        self._end: RingserveError | None = None  # what later commands get
        self._recall: Recall | None = None
        self._is_frozen = False
        engine.streams.take()
        try:
            if recall:
                self._recall = Recall(engine, recall, ring, frame.max_rewind, self._wake)
        except BaseException:
            engine.streams.give_back()
            raise
        id, self._id = engine.core.new_ids(2)
        opening = messages.OpenStream(id, self._id, token_ids.tobytes(), ring, owner)
        engine.core.call(opening, {self._id: self._receive}).result()

    @property
    def is_full(self) -> bool:
        return self.queued_commands >= MAX_QUEUED_COMMANDS or self.queued_bytes >= MAX_QUEUED_BYTES

    def submit(self, frame: frames.ClientFrame, cost: int = 0) -> None:
        """Queue a command. An unreadable frame is queued too, so that its error is in order."""
        command = Command(self._engine.core.new_ids().start, frame, cost)
        try:
            state = self._transcript, self._last_role, self._is_first()
            prepare(command, self._engine, self._opening, *state)
            if isinstance(frame, frames.AppendFrame) and not frame.recall_only:
                self._last_role = frame.role or "user"
            elif type(frame) is frames.GenerateFrame:
                self._last_role = "user"
        except Exception as error:
            command.fail(error)
        with self._lock:
            self._enqueue(command)
            self._dispatch()

    def cancel(self, target: CommandId) -> None:
        with self._lock:
            for command in (*self._sent.values(), *self._queue):
                if command.id == target and command.reply and not command.is_cancelled:
                    command.is_cancelled = True
                    self._engine.core.send(messages.Abort([command.core_id], self._id))
                    if command in self._queue:
                        self._queue.remove(command)
                        self._reply(command, done_frame("cancelled") | self._status())
                        self._dispatch()
                    return

    def pause(self, paused: bool) -> None:
        """While paused, no step or command starts, so at most a few more replies come."""
        self._engine.core.send(messages.Pause([self._id], paused))

    def erase(self) -> "Future[None]":
        """Drop all work without a reply. The future is done once the memory is zeroed."""
        erased: Future[None] = Future()
        erased.set_running_or_notify_cancel()
        with self._lock:
            self._listener = lambda reply: None
            self._shut(RequestError("The stream was erased; open another.", code="erased"))
        command = messages.CloseStream(self._engine.core.new_ids().start, self._id, at_once=True)
        # An engine that has stopped refuses the command, but zeroes everything as it stops.
        send = partial(
            self._engine.core.send, command, {command.id: lambda *_: erased.set_result(None)}
        )
        if self._recall is None:
            send()
        else:
            self._recall.close().add_done_callback(lambda _: send())
        return erased

    def freeze(self) -> "Future[bytes]":
        """Stop all work, and send no reply once the future is done. It has the core's state."""
        with self._lock:
            self._is_frozen = self._end is None
            return self._move(messages.SaveStream)

    def thaw(self, paused: bool) -> None:
        with self._lock:
            self._is_frozen = False
            self.pause(paused)
            self._dispatch()

    def read_part(self, index: int) -> "Future[bytes]":
        return self._move(messages.ReadPart, index)

    def write_part(self, index: int, is_last: bool, data: bytes) -> "Future[bytes]":
        return self._move(messages.WritePart, index, is_last, data)

    def save(self, core_state: bytes) -> saving.SavedStream:
        """All of a frozen stream but its blocks. This waits for the recall's index."""
        with self._lock:
            if self._end is not None:
                raise RequestError("The stream has ended.", code="closed")
            defaults = self.shape.keys() & frames.OpenFrame.model_fields.keys()
            opening = self._opening.model_copy(update={key: self.shape[key] for key in defaults})
            saved = save_fields(
                saving.SavedStream,
                self,
                opening=saving.write_frame(opening),
                core=msgpack.decode(core_state, type=SavedStreamState),
                turns=self._turns.save() if self._turns else None,
                recall=None,
                sent=[saving.save_command(each) for each in self._sent.values()],
                queue=[saving.save_command(each) for each in self._queue],
                barrier=self._barrier.core_id if self._barrier else None,
            )
            recall = self._recall.export() if self._recall else None
        saved.recall = recall.result() if recall else None
        return saved

    def restore(self, saved: saving.SavedStream) -> None:
        """Become the saved stream, frozen. This waits for grammars. If it raises, `erase`."""
        core, state = self._engine.core, saved.core
        require(state.sequence.memory.shape == self._ring, "shape")
        state.check(self._engine.capacity, self._engine.vocab_size)
        sent_ids, unanswered = [each.core_id for each in saved.sent], set(state.unanswered)
        require(len(unanswered.intersection(sent_ids)) == len(sent_ids), "commands")
        require(not any(map(core.awaits, unanswered)), "commands, which are here already")
        self._is_frozen = True
        followed = {state.reply.id: state.reply.sampler.grammar_tokens} if state.reply else {}
        ids = [*sent_ids, *core.new_ids(len(saved.queue))]
        for each, id in zip(saved.sent + saved.queue, ids, strict=True):
            self._enqueue(command := saving.restore_command(each, id, self._engine))
            if each.reply is not None:
                chat = self._opening, self._transcript
                saving.restore_reply(
                    command, each.reply, self._engine, *chat, followed.get(id, b"")
                )
        with self._lock:
            self._sent = {id: self._queue.popleft() for id in sent_ids}
            self._barrier = None if saved.barrier is None else self._sent[saved.barrier]
            self._rewind_log = RewindLog(self._opening.max_rewind)
            restore_fields(
                self, saved, "opening", "core", "turns", "recall", "sent", "queue", "barrier"
            )
            if self._turns is not None and saved.turns is not None:
                reply = self._barrier.reply if self._barrier else None
                plan = reply.processor.plan if reply else None
                self._turns.restore(saved.turns, plan.reasoning_syntax if plan else None)
            if self._recall is not None and saved.recall is not None:
                self._recall.restore(saved.recall)
        fields = core.new_ids().start, self._id, msgpack.encode(state), state.unanswered
        core.call(
            messages.RestoreStream(*fields), dict.fromkeys(unanswered, self._receive)
        ).result()

    def _move(self, kind: type[messages.MoveCommand], *fields: Any) -> "Future[bytes]":
        core = self._engine.core
        return core.call(kind(core.new_ids().start, self._id, *fields))  # type: ignore[arg-type]

    def _is_first(self) -> bool:
        """Whether no text comes before a command that is submitted now."""
        with self._lock:
            return self._is_empty and not any(
                each.is_read_append and each.token_ids for each in self._queue
            )

    def _enqueue(self, command: Command) -> None:
        self.queued_commands += 1
        self.queued_bytes += command.cost
        self.queued_tokens += command.queued_tokens
        self._queue.append(command)

    def _wake(self) -> None:
        with self._lock:
            self._dispatch()

    def _is_held(self, command: Command) -> bool:
        if self._recall is None:
            return False
        transcript = self._turns.transcript if self._turns else None
        state = self._sent.values(), self.position, self._pins.core_ids, transcript
        return self._recall.holds(command, *state)

    def _dispatch(self) -> None:
        if self._is_frozen:
            return
        while self._queue and self._barrier is None and not self._is_held(self._queue[0]):
            command = self._queue.popleft()
            if self._end is not None and not isinstance(command.frame, frames.CloseFrame):
                self._refuse(command, self._end)
                continue
            try:
                message = self._translate(command)
            except Exception as error:
                command.fail(error)
                message = messages.StreamCommand(command.core_id, self._id)
            self._sent[command.core_id] = command
            self._engine.core.send(message, {command.core_id: self._receive})

    def _translate(self, command: Command) -> messages.StreamCommand:
        frame, ids = command.frame, (command.core_id, self._id)
        match frame:
            case frames.AppendFrame(recall_only=False):
                return self._append(command, frame)
            case frames.GenerateFrame():
                return self._generate(command, isinstance(frame, frames.AskFrame))
            case frames.RewindFrame() if self._rewind_log is not None:
                count = asked = self._rewind_log.take_back(frame)
                if self._turns is not None and (count := self._turns.rewind(asked)) > asked:
                    self._rewind_log = RewindLog(self._opening.max_rewind)  # nothing is left
                return messages.Rewind(*ids, count)
            case frames.RewindFrame():
                raise RequestError(
                    "There is nothing to rewind: only the latest generate can be, and only if "
                    "nothing was appended since.",
                    code="cannot_rewind",
                )
            case frames.UnpinFrame():
                return messages.Unpin(*ids, self._pins.remove(frame.target))
            case frames.CloseFrame():
                self._barrier = command
                return messages.CloseStream(*ids, at_once=False)
        return messages.StreamCommand(*ids)

    def _append(self, command: Command, frame: frames.AppendFrame) -> messages.Append:
        is_pin, replaced, core = frame.pin is not False, None, self._engine.core

        def add_pin(num_tokens: int) -> None:
            nonlocal replaced
            if is_pin:
                check_spans_are_seen(self._ring, self._engine.capacity, "pin")
                replaced = self._pins.add(frame, num_tokens, command.core_id)

        is_anchor = False
        if self._turns is None:
            add_pin(len(command.token_ids))
            num_dropped, lead_in, content = 0, array("i"), command.token_ids
        else:
            turn = frame.role or "user", frame.tool_call_id, command.token_ids
            were_held = self._turns.are_held
            num_dropped, lead_in, content = self._turns.append(
                *turn, is_text=command.is_text, result=frame.text, check=add_pin
            )
            is_anchor = self._turns.are_held and not were_held
        if num_dropped:
            rewind = messages.Rewind(core.new_ids().start, self._id, num_dropped)
            core.send(rewind, {rewind.id: lambda *_: None})  # a failure fails the append too
        self._rewind_log = None
        self._is_empty &= not command.token_ids
        tokens = lead_in.tobytes(), content.tobytes()
        return messages.Append(
            command.core_id, self._id, *tokens, frame.logprobs, is_pin, replaced, is_anchor
        )

    def _generate(self, command: Command, is_ask: bool) -> messages.Generate:
        assert command.reply is not None
        prompt, params = command.token_ids, command.reply.processor.params
        if self._recall is not None:
            prompt = self._recall.question(command, is_raw=self._turns is None)
        if self._turns is not None:
            # With no question, this is the generation prompt.
            prompt = self._turns.transcript.ask(prompt)
        if self._is_empty and not prompt:
            if is_ask:
                raise RequestError("The stream and the question are both empty.", param="text")
            raise RequestError("The stream is empty. Append some text before you generate.")
        if is_ask:
            # An ask computes the stream's last token itself.
            length, limit = len(prompt) + (not self._is_empty), self._engine.capacity.max_ask_len
            if length >= limit:
                raise RequestError(
                    f"The question has {length} tokens, and with its answer may have {limit} "
                    "(--max-model-len). Append the long part to the stream, then ask.",
                    param="text",
                    code="context_length_exceeded",
                )
            if params.max_tokens is None or params.max_tokens > limit - length:
                params = limited_to(params, limit - length)
        else:
            self._barrier = command
        command.reply.processor.prompt_tokens = len(prompt)
        is_anchor = self._turns is not None and not self._turns.are_held
        return messages.Generate(
            command.core_id, self._id, prompt.tobytes(), params, is_ask, is_anchor
        )

    def _receive(self, output: messages.Output, now: float) -> None:
        with self._lock:
            if output.id == self._id and isinstance(output, messages.Failed):
                self._engine.streams.give_back()
                self._shut(output.error())
            elif (command := self._sent.get(output.id)) is not None and (
                self._answer(command, output, now)
            ):
                self._sent.pop(output.id, None)
                if command is self._barrier:
                    self._barrier = None
                    self._dispatch()
                elif self._recall is not None and isinstance(output, messages.Done):
                    self._dispatch()  # a search may have waited for this command

    def _answer(self, command: Command, output: messages.Output, now: float) -> bool:
        """Send the replies for one output, and say whether it was the command's last."""
        frame, is_generate = command.frame, command is self._barrier
        match output:
            case messages.Sampled() if command.reply is not None:
                if not command.status:  # it was cancelled before it began
                    self._reply(command, done_frame("cancelled") | self._status())
                    return True
                replies = command.reply.add(output, now)
                if is_generate:
                    self.position, self.evicted = output.position, output.evicted_tokens
                    token_id = None if output.is_stop_token else output.token_id
                    if self._rewind_log and token_id is not None:
                        self._rewind_log.add(command.reply.num_chars)
                    if self._turns is not None:
                        self._turns.add_to_reply(token_id, command.reply.events)
                    if self._recall is not None:
                        self._recall.add_to_reply(command, token_id, bool(output.finish_reason))
                if output.finish_reason is not None:
                    replies[-1] |= self._status() if is_generate else command.status
                for reply in replies:
                    self._reply(command, reply)
                return output.finish_reason is not None
            case messages.Started() if command.reply is not None:
                command.reply.processor.start(self._engine.tokenizer, array("i", output.context))
                command.status = self._status()
                if is_generate:
                    self._rewind_log = RewindLog(self._opening.max_rewind)
                    if self._turns is not None and (plan := command.reply.processor.plan):
                        self._turns.start_reply(plan.reasoning_syntax)
                    if self._recall is not None:
                        self._recall.reply_started(command, self.position, self._turns is None)
                return False
            case _ if isinstance(frame, frames.CloseFrame):
                del self._sent[command.core_id]
                self._shut(RequestError("The stream was closed; open another.", code="closed"))
                self._reply(command, {"type": "closed"})
                self._listener = lambda reply: None  # it would hold both ends in a cycle
            case messages.Failed():
                self._refuse(command, output.error())
            case _ if isinstance(frame, frames.BadFrame):
                self._refuse(command, frame.error)
            case messages.Done():
                self.position, self.evicted = output.position, output.evicted_tokens
                if self._recall is not None:
                    self._recall.answered(command, output.position)
                self._reply(command, self._done(command, output))
        return True

    def _done(self, command: Command, output: messages.Done) -> Frame:
        if isinstance(command.frame, frames.UnpinFrame):
            return {"type": "unpinned", **self._status()}
        if isinstance(command.frame, frames.RewindFrame):
            return {"type": "rewound", **self._status()}
        behind = self.queued_tokens - command.queued_tokens
        reply: Frame = {"type": "appended", **self._status(), "queued_tokens": behind}
        if output.logprobs is not None:
            reply["logprobs"] = [each and max(each, LOWEST_LOGPROB) for each in output.logprobs]
        return reply

    def _status(self) -> Frame:
        return {
            "position": self.position,
            "evicted": self.evicted,
            "kv_bytes": self.shape["kv_bytes"],
        }

    def _reply(self, command: Command, reply: Frame) -> None:
        if reply["type"] not in ("token", "tool_call"):
            self.queued_commands -= 1
            self.queued_bytes -= command.cost
            self.queued_tokens -= command.queued_tokens
        if command.id is not None:
            reply["id"] = command.id
        self._listener(reply)

    def _refuse(self, command: Command, error: RingserveError) -> None:
        if command.reply is not None:  # the core may hold its grammar
            self._engine.core.send(messages.Abort([command.core_id]))
        self._reply(command, error_reply(error))

    def _shut(self, error: RingserveError) -> None:
        """Answer each command that is left with the error, but for a close after a failure."""
        if self._end is None:
            self._end, self._is_frozen = error, False
            if self._recall is not None:
                self._recall.close()
            for command in reversed(self._sent.values()):
                command.core_id = self._engine.core.new_ids().start  # a close is sent again
                self._queue.appendleft(command)
            self._opening = frames.OpenFrame(type="open")  # the text goes before the socket does
            self._sent.clear()
            self._barrier = self._transcript = self._turns = None
            self._pins = Pins(0)
            self._dispatch()
