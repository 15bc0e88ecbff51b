"""The engine loop: read commands, schedule a step, run it, and send one list of outputs."""

import contextlib
import time
from array import array
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from threading import TIMEOUT_MAX

from ringserve.config import EngineConfig
from ringserve.core import messages
from ringserve.core.batch import InFlightBatch, Outbox
from ringserve.core.draft_model.loading import find_draft_model
from ringserve.core.draft_model.proposer import DraftModelProposer
from ringserve.core.messages import Command, Done, Failed, Ready, StepOutputs, Stopped
from ringserve.core.moves import run_move_command
from ringserve.core.requests import RequestState
from ringserve.core.sampling import SamplerFactory
from ringserve.core.startup import check_config, load_text, make_scheduler, plan_memory
from ringserve.core.streams import StreamState
from ringserve.errors import safe_error
from ringserve.execution.runner import Runner
from ringserve.privacy.residue import WipingExecutor, wipe_stack
from ringserve.scheduling.pacing import Pacer
from ringserve.scheduling.ring import Ring
from ringserve.scheduling.sequence import Sequence
from ringserve.scheduling.table import BlockTable
from ringserve.step import UNBOUNDED, Step
from ringserve.text.grammar import Grammar

WIPE_INTERVAL = 0.1  # seconds; a busy engine wipes what ended sequences left this often
MAX_COMPILING = 8  # grammars at once


class EngineCore:
    """One thread calls `run`, and it alone touches the scheduler and the runner."""

    def __init__(
        self,
        config: EngineConfig,
        on_ready: Callable[[Ready], None] = lambda ready: None,
        wipe_residue: Callable[[], None] = wipe_stack,
    ) -> None:
        check_config(config)
        draft_model = find_draft_model(config)
        self.runner = runner = Runner(config)
        self.proposer: DraftModelProposer | None = None
        try:
            if draft_model is not None:  # after the target, whose profiling pass then counts it
                self.proposer = DraftModelProposer(*draft_model)
            self.ready = ready = plan_memory(config, runner, self.proposer)
            on_ready(ready)  # so that a front end in another process loads its tokenizer meanwhile
            self.tokenizer, stop_token_ids, self._compiler = load_text(ready, config, runner)
        except BaseException:
            self._close_runners()
            raise
        self.scheduler = make_scheduler(ready.capacity, runner)
        if self.proposer is not None:
            self.scheduler.budget.propose = self.proposer.propose
        self._samplers = SamplerFactory(config, self.tokenizer, stop_token_ids)
        self._pacer = None
        if config.target_token_time_ms is not None:
            self._pacer = Pacer(self.scheduler.budget, config.target_token_time_ms / 1000)
        self._wipe_residue = wipe_residue
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._outbox = Outbox()
        self._compiling = WipingExecutor(MAX_COMPILING, "grammar")
        self._requests: dict[int, RequestState] = {}
        self._streams: dict[int, StreamState] = {}
        self._in_flight: deque[InFlightBatch] = deque()
        self._commands_read = 0
        self._removed_at_wipe = 0
        self._wiped_at = 0.0
        self._stopped: str | None = None
        for each in self._runners:
            each.on_failure = self.stop
            if each.failure is not None:
                self.stop(each.failure)

    @property
    def _runners(self) -> list[Runner]:
        return [self.runner, self.proposer.runner] if self.proposer else [self.runner]

    def submit(self, command: Command) -> None:
        self.call_soon(partial(self._handle, command))

    def call_soon(self, action: Callable[[], object]) -> None:
        """Run `action` on the core's thread, between two steps. Any thread may call this."""
        self._inbox.put(action)

    def stop(self, reason: str = "The engine has shut down.") -> None:
        self._stopped = self._stopped or reason
        self.call_soon(lambda: None)  # wakes the loop

    def run(self, send: Callable[[StepOutputs | Stopped], None]) -> None:
        self._send = send
        try:
            while self._stopped is None:
                self._read_inbox()
                self._flush(idle=False)
                if self._stopped is None and not self._step():
                    self._zero()
                    self._flush(idle=True)
                    self._wait()
        except Exception as error:
            self.stop(f"The engine has failed: {safe_error(error)}")
        self._send(Stopped(str(self._stopped)))
        self._release_everything()

    def _wait(self) -> None:
        """Sleep until a command comes or a cached prefix expires."""
        timeout = self.scheduler.seconds_to_expiry()
        with contextlib.suppress(Empty):
            self._inbox.get(timeout=timeout and min(timeout, TIMEOUT_MAX))()

    def _read_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):  # later ones wait, so that steps are never starved
            self._inbox.get()()

    def _step(self) -> bool:
        """Submit a step if the runner has room for one; otherwise finish the oldest."""
        batches, runner, proposer = self._in_flight, self.runner, self.proposer
        placeholders: dict[Sequence, int] | None = {} if len(batches) < runner.depth else None
        runs_ahead = runner.overlaps and not (proposer and proposer.is_drafting)
        if placeholders is None and runs_ahead and len(batches) == 1:
            placeholders = batches[0].placeholders()
        if placeholders is not None and (scheduled := self.scheduler.schedule(placeholders)):
            batches.append(InFlightBatch(scheduled, self.scheduler))
            runner.submit(batches[-1].step)
            if runner.overlaps or len(batches) < runner.depth:
                return True
        if not batches:
            return False
        self._finish_step()
        return True

    def _finish_step(self) -> None:
        batches, runner, proposer = self._in_flight, self.runner, self.proposer
        batch, result = batches.popleft(), runner.collect()
        now = time.monotonic()
        if self._pacer is not None:
            self._pacer.observe(batch.scheduled, now - batch.began)
            if batches and runner.overlaps:  # the next step has only waited so far
                batches[0].began = now
        self._outbox.step_began = batch.began
        batch.deliver(result, self._outbox)
        if proposer is not None:
            proposer.observe(batch.scheduled, batch.began, now)
        if now > self._wiped_at + WIPE_INTERVAL and self._scratch_is_stale:
            self._zero()
        self._flush(idle=False, always=True)

    def _flush(self, idle: bool, always: bool = False) -> None:
        outbox = self._outbox
        if not (idle or always or outbox.outputs):
            return
        if outbox.zero_first:  # an output among these promises that memory is zeroed
            self._zero()
        outputs, outbox.outputs, outbox.zero_first = outbox.outputs, [], False
        stats = outbox.stats(self.scheduler, self.runner.layout.block_size)
        self._send(
            StepOutputs(outputs, stats, time.monotonic(), self._commands_read if idle else None)
        )

    def _handle(self, command: Command) -> None:
        self._commands_read += 1
        scheduler, outbox, layout = self.scheduler, self._outbox, self.runner.layout
        match command:
            case messages.StreamCommand() if command.stream in self._streams:
                self._streams[command.stream].enqueue(command)
            case messages.StreamCommand():
                self._samplers.grammars.pop(command.id, None)
                outbox.zero_first = True  # it may be a close, after a failure ended the stream
                outbox.add(Failed(command.id, "The stream has ended.", "closed"))
            case messages.AddRequest():
                self._add_request(command)
            case messages.OpenStream():
                self._streams[command.stream] = stream = StreamState(
                    command, self._samplers, layout, scheduler, outbox, self._streams.pop
                )
                stream.open(command.id)
            case messages.MoveCommand():
                self._move(command)
            case messages.Abort():
                for each in command.ids:
                    self._samplers.grammars.pop(each, None)
                    if command.stream in self._streams:
                        self._streams[command.stream].abort(each)
                    elif each in self._requests:
                        self._requests[each].abort()
            case messages.Pause():
                for each in command.ids:
                    if task := self._requests.get(each) or self._streams.get(each):
                        task.pause(command.paused)
            case messages.CompileGrammar():
                self._compiling.submit(self._compile, command)
            case messages.ErasePrefixes():
                scheduler.erase_prefixes(command.owner, command.user, command.connection)
                self._zero()
                outbox.add(Done(command.id))
            case messages.Wipe():
                self._zero()
                self._wipe_residue()
                outbox.add(Done(command.id))

    def _add_request(self, request: messages.AddRequest) -> None:
        """Start one sequence for each choice."""
        params, prompt, shape = request.params, array("i", request.prompt), request.ring
        pool, layout, siblings = self.scheduler.pool, self.runner.layout, list[Sequence]()
        samplers = self._samplers.make(request.id, params, prompt, shape)
        for id, sampler in enumerate(samplers, request.id):
            memory = BlockTable(pool, layout) if shape is None else Ring(pool, layout, shape)
            sequence = Sequence(memory, prompt, samples=sampler.finish_reason is None)
            sequence.scope, sequence.siblings = request.scope if request.caches else None, siblings
            sequence.owner, sequence.priority = request.scope.owner, request.priority
            siblings.append(sequence)
            self._requests[id] = state = RequestState(
                id, sequence, sampler, self.scheduler, self._outbox, self._requests.pop
            )
            if id == request.id:
                state.uncounted_prompt = len(prompt)
                sequence.scored_from = UNBOUNDED if params.prompt_logprobs is None else 0
            state.start()

    def _move(self, command: messages.MoveCommand) -> None:
        if isinstance(command, messages.SaveStream) and command.stream in self._streams:
            self._streams[command.stream].pause(True)
            while self._in_flight:
                self._finish_step()
        self._zero()
        self._outbox.outputs += run_move_command(command, self._streams, self.runner)
        self._flush(idle=False)  # part by part, so that the front end passes each on meanwhile

    def _compile(self, command: messages.CompileGrammar) -> None:
        """Runs off the loop, since a large grammar can take seconds."""
        try:
            grammar = self._compiler.compile_source(command.source)
            for token_id in array("i", command.accepted):
                grammar.accept(token_id)
        except Exception as error:
            self.call_soon(partial(self._outbox.add, Failed.of(command.id, safe_error(error))))
        else:
            self.call_soon(partial(self._keep_grammar, command.id, grammar))

    def _keep_grammar(self, id: int, grammar: Grammar) -> None:
        self._samplers.grammars[id] = grammar
        self._outbox.add(Done(id))

    @property
    def _scratch_is_stale(self) -> bool:
        """Whether the activations and logits may hold something of a sequence that has ended."""
        return self.scheduler.num_removed != self._removed_at_wipe

    def _zero(self) -> None:
        """Zero the freed blocks and the scratch memory without waiting for the next step."""
        if self.proposer is not None and self._scratch_is_stale:
            self.proposer.wipe()
        if self.runner.failure is not None:  # the ranks and their memory are gone
            return
        if edits := self.scheduler.pool.take_edits():
            self.runner.execute(Step(edits))
        if self._scratch_is_stale:
            self.runner.wipe_scratch()
            wipe_stack()
            self._removed_at_wipe, self._wiped_at = self.scheduler.num_removed, time.monotonic()

    def _release_everything(self) -> None:
        self._compiling.shutdown(wait=False, cancel_futures=True)
        for request in self._requests.values():
            request.release()
        for stream in self._streams.values():
            stream.release()
        while self._in_flight and self.runner.overlaps:  # a step holds its tokens until collected
            self._in_flight.popleft()
            with contextlib.suppress(Exception):
                self.runner.collect()
        self._in_flight.clear()
        self.scheduler.erase_prefixes(None)
        try:
            self._zero()
        finally:
            self._close_runners()

    def _close_runners(self) -> None:
        for runner in self._runners:
            runner.close()
