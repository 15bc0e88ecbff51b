"""What a stream's commands add to its recall, and what its questions get from it.

Text is indexed when the core has answered its command, since only then is its position known. A
search waits for all earlier commands, and later ones wait for the search. So what is recalled
depends on the order of the commands, and never on their timing.
"""

from array import array
from collections.abc import Callable, Collection, Set
from concurrent.futures import Future
from functools import partial

from msgspec.structs import replace

from ringserve.errors import RingserveError
from ringserve.frontend.engine import Engine
from ringserve.frontend.recall.index import Passage
from ringserve.frontend.recall.passages import BLANK
from ringserve.frontend.recall.selection import View
from ringserve.frontend.recall.state import RecallState
from ringserve.frontend.recall.store import RecallStore
from ringserve.frontend.streams.commands import Command
from ringserve.protocol import frames
from ringserve.protocol.limits import DEFAULT_RECALL_TOKENS
from ringserve.scheduling.ring import RingShape
from ringserve.text.events import Reasoning
from ringserve.text.transcript import Transcript

MAX_QUESTION_TOKENS = 256  # the last ones of a question or a turn are searched for
_REPEATED_TOKENS = 64  # of a turn, after the passages, so that the model ends on the question
_REPLY_BATCH = 1024  # tokens of a long reply that are indexed at a time
_ANSWER_TOKENS = 256  # that are expected of a reply without `max_tokens`
_SMALL_BUDGET = 256


class Recall:
    """The stream calls it under its lock. `wake` says that a command may no longer be held."""

    def __init__(
        self,
        engine: Engine,
        num_tokens: int,
        ring: RingShape,
        max_rewind: int,
        wake: Callable[[], None],
    ) -> None:
        self._store = RecallStore(engine.recall, num_tokens, wake)
        self._engine = engine
        self._num_tokens = num_tokens
        self._ring = ring
        self._max_rewind = max_rewind
        self._recalled_at: dict[int, int] = {}
        self._turn = array("i")  # what a generate searches for
        self._turn_start = 0
        self._turn_is_feed = False
        # The end of the latest reply stays out of the index while a rewind can take it back.
        self._reply = array("i")
        self._reply_source = Passage("", 0)
        self._reply_end = 0
        self._is_reasoning = False

    def holds(
        self,
        command: Command,
        unanswered: Collection[Command],
        position: int,
        pins: Set[int],
        transcript: Transcript | None,
    ) -> bool:
        """Whether the next command must wait. This starts the work that it waits for."""
        frame = command.frame
        if isinstance(frame, frames.CloseFrame):
            return not self.close().done()
        if self._store.is_closed:
            return False
        if not isinstance(frame, frames.GenerateFrame) or frame.recall_tokens == 0:
            return self._store.is_behind
        if command.search is None:
            if not all(isinstance(each.frame, frames.AskFrame) for each in unanswered):
                return True
            self._search(command, frame, position, pins, transcript)
        return command.search is not None and not command.search.done()

    def question(self, command: Command, is_raw: bool) -> "array[int]":
        """The command's question, with the recalled passages before it."""
        found = command.search.result() if command.search else None
        if isinstance(found, RingserveError):
            raise found
        if found is None or not found.hits:
            return command.token_ids
        assert command.reply is not None
        command.reply.recalled = found.hits
        tokenizer, question = self._engine.tokenizer, command.token_ids or self._repeated_turn()
        start = array("i", tokenizer.start_token_ids)
        if not is_raw:
            return found.token_ids + question
        if question[: len(start)] != start:  # only a stream's first text has these tokens
            del start[:]
        line_break = tokenizer.encode("\n", continues=True)
        return start + line_break + found.token_ids + question[len(start) :]

    def answered(self, command: Command, position: int) -> None:
        """The core has done a command other than a generate or an ask."""
        if self._store.is_closed:
            return
        if isinstance(command.frame, frames.AppendFrame):
            self._appended(command, command.frame, position)
        elif isinstance(command.frame, frames.RewindFrame):
            del self._reply[max(0, len(self._reply) - (self._reply_end - position)) :]
            self._reply_end = position

    def reply_started(self, command: Command, position: int, is_raw: bool) -> None:
        assert command.reply is not None
        self._index_reply()
        self._end_turn()
        oldest = position - self._ring.window
        in_view = {number: at for number, at in self._recalled_at.items() if at >= oldest}
        self._recalled_at = in_view | {hit.number: position for hit in command.reply.recalled}
        self._reply_end = position + command.reply.processor.prompt_tokens
        role = None if is_raw else "assistant"
        self._reply_source = Passage("", 0, command.time, command.id, role)
        self._is_reasoning = False

    def add_to_reply(self, command: Command, token_id: int | None, is_last: bool) -> None:
        assert command.reply is not None
        if events := command.reply.events:
            self._is_reasoning = isinstance(events[-1], Reasoning)
        if token_id is not None:
            self._reply.append(BLANK if self._is_reasoning else token_id)
            self._reply_end += 1
        if is_last or len(self._reply) >= self._max_rewind + _REPLY_BATCH:
            self._index_reply(keep=self._max_rewind)

    def export(self) -> "Future[RecallState]":
        """A copy of all that the answered commands have left. This recall goes on unchanged.

        Do not wait for it under the stream's lock, which the jobs before it take to call `wake`.
        """
        with_index = partial(
            RecallState,
            recalled_at=self._recalled_at,
            turn=self._turn.tolist(),
            turn_start=self._turn_start,
            turn_is_feed=self._turn_is_feed,
            reply=self._reply.tolist(),
            reply_source=self._reply_source,
            reply_end=self._reply_end,
            is_reasoning=self._is_reasoning,
        )
        return self._store.export(with_index)

    def restore(self, state: RecallState) -> None:
        """Take over an exported state, before any command. It is indexed in the background."""
        max_held_tokens = MAX_QUESTION_TOKENS + self._max_rewind + _REPLY_BATCH
        state.check(self._num_tokens, self._engine.recall.splitter.token_ids, max_held_tokens)
        self._store.restore(state.index)
        self._recalled_at = state.recalled_at
        self._turn, self._turn_start = array("i", state.turn), state.turn_start
        self._turn_is_feed = state.turn_is_feed
        self._reply, self._reply_end = array("i", state.reply), state.reply_end
        self._reply_source, self._is_reasoning = state.reply_source, state.is_reasoning

    def close(self) -> "Future[None]":
        del self._turn[:], self._reply[:]
        self._reply_source = Passage("", 0)
        return self._store.close()

    def _search(
        self,
        command: Command,
        frame: frames.GenerateFrame,
        position: int,
        pins: Set[int],
        transcript: Transcript | None,
    ) -> None:
        assert command.reply is not None
        if not (question := command.token_ids or self._repeated_turn()):
            return
        try:
            # A raw stream's prompt gains a line break.
            length = len(question) + 1 if transcript is None else len(transcript.ask(question))
        except RingserveError:
            return  # the stream meets the same error next, and reports it
        window = self._ring.window
        length += min(command.reply.processor.params.max_tokens or _ANSWER_TOKENS, window // 4)
        limit = self._engine.capacity.max_ask_len - 1
        room = (min(window, limit) if isinstance(frame, frames.AskFrame) else window) - length
        # Recalled text pushes the latest text out of the window, so by default it leaves half.
        budget = frame.recall_tokens or min(DEFAULT_RECALL_TOKENS, max(room // 2, _SMALL_BUDGET))
        view = View(position + length - window, self._ring.sinks, set(pins), self._recalled_at)
        command.search = self._store.recall(
            command.token_ids[-MAX_QUESTION_TOKENS:] or self._turn[:],
            None if command.token_ids else self._turn_start,
            view,
            min(budget, room),
        )

    def _appended(self, command: Command, frame: frames.AppendFrame, position: int) -> None:
        token_ids, role = command.token_ids, None if frame.role == "user" else frame.role
        source = Passage("", 0, command.time, command.id, role)
        if not frame.recall_only:
            self._index_reply()
            source.position = position - len(token_ids)
            if frame.pin is not False:
                source.pin = command.core_id
            if role is not None:
                self._end_turn()
            elif frame.pin is False:
                self._extend_turn(token_ids, source.position)
        self._store.add(token_ids, source)

    def _extend_turn(self, token_ids: "array[int]", position: int) -> None:
        """A long turn is a feed, whose latest append is taken to be the question."""
        self._turn_is_feed |= len(self._turn) + len(token_ids) > MAX_QUESTION_TOKENS
        if token_ids and (self._turn_is_feed or not self._turn):
            self._turn = token_ids[-MAX_QUESTION_TOKENS:]
            self._turn_start = position + len(token_ids) - len(self._turn)
        else:
            self._turn += token_ids

    def _end_turn(self) -> None:
        self._turn, self._turn_is_feed = array("i"), False

    def _repeated_turn(self) -> "array[int]":
        text = self._engine.recall.splitter.text(self._turn[-_REPEATED_TOKENS:])
        return self._engine.tokenizer.encode(text.lstrip("\ufffd"), continues=True)

    def _index_reply(self, keep: int = 0) -> None:
        """Index the reply, but for the passages that reach into its last `keep` tokens."""
        count = len(self._reply)
        if keep:
            passages = self._engine.recall.splitter.split(self._reply[:-keep], is_complete=False)
            count = sum(map(len, passages))
        if count:
            start = self._reply_end - len(self._reply)
            self._store.add(self._reply[:count], replace(self._reply_source, position=start))
            del self._reply[:count]
