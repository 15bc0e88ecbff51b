"""Runs the scheduler's steps on a model, in this process or on several ranks."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from ringserve.backends import resolve_attention_backend
from ringserve.config import EngineConfig
from ringserve.errors import RequestError, StartupError
from ringserve.execution.inputs import prepare_inputs
from ringserve.execution.ranks.channel import zero
from ringserve.execution.ranks.group import RankGroup
from ringserve.execution.rope_table import RopeTable
from ringserve.execution.worker import Checkpoint, Worker
from ringserve.models.generation import read_generation_config
from ringserve.models.sharding import plan_shards
from ringserve.request import check_count
from ringserve.step import Step, StepResult


class Runner:
    """Call `allocate` once, then run steps, from one thread at a time.

    Every call takes effect on every rank in the order of the calls, whatever is in flight. Once
    `failure` is set, every call but `close` raises an EngineError, and so does one that waits.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.failure: str | None = None  # set from another thread when a rank dies or hangs
        self.on_failure: Callable[[str], None] = lambda failure: None  # called there, once
        _check_parallel_flags(config)
        attention = resolve_attention_backend(config.attention_backend)
        config = replace(config, attention_backend=attention)
        checkpoint = Checkpoint.open(config)
        self.folder, self.layout = checkpoint.folder, checkpoint.layout
        self.model_config = model = checkpoint.model
        for warning in model.warnings:
            logging.getLogger("ringserve").warning("%s", warning)
        self.stop_token_ids, self.sampling_defaults = read_generation_config(
            self.folder, config.generation_config, model.vocab_size
        )
        self._tables = [RopeTable(group.rope) for group in model.groups]
        self._in_flight: deque[Callable[[], StepResult]] = deque()

        shards = plan_shards(model, config.tensor_parallel_size, config.pipeline_parallel_size)
        self._workers = workers = (
            RankGroup(config, checkpoint, shards, self._fail)
            if len(shards) > 1 or config.distributed_executor_backend in ("mp", "ray")
            else Worker(config, checkpoint, shards[0])
        )
        # The most that one rank holds of a block, and what all hold together.
        self.rank_block_bytes = max(each.layout(model, self.layout).block_bytes for each in shards)
        self.block_bytes = sum(each.layout(model, self.layout).block_bytes for each in shards)
        self.max_logits_requests = workers.max_logits_requests
        self.depth = workers.depth  # pipeline stages, each of which may have a step in flight
        self.overlaps = workers.overlaps  # async scheduling: one more, with placeholder tokens
        self.on_gpu = workers.on_gpu
        if attention != "auto" and not self.on_gpu:
            logging.getLogger("ringserve").warning("--attention-backend has no effect on a CPU.")
        self.weight_bytes = workers.weight_bytes
        self.formats = checkpoint.formats
        self.weight_format = checkpoint.formats.weights
        self.backend = workers.description.split()[0]
        self.fell_back = self.on_gpu and self.backend == "torch"  # a kernel failed the self-check
        self.description = (
            f"{self.weight_format} weights and {self.layout.dtype} cache on {workers.description}"
        )

    def pool_bytes(self) -> int:
        """The memory that is left for blocks of `layout`. On a GPU this runs the profiling pass."""
        return self._workers.pool_bytes()

    def allocate(self, num_blocks: int) -> None:
        self._workers.allocate(num_blocks)

    def submit(self, step: Step) -> None:
        """Start a step. It is not read after this returns."""
        self._in_flight.append(self._launch(step))

    def collect(self) -> StepResult:
        """Wait for the oldest step that was submitted."""
        return self._in_flight.popleft()()

    def execute(self, step: Step) -> StepResult:
        """Run a step to its end. While others are in flight, it may only hold edits."""
        return self._launch(step)()

    def read_blocks(self, blocks: Sequence[int]) -> bytes:
        """Each rank's bytes of the blocks, one rank after another."""
        return self._workers.read_blocks(blocks)

    def write_blocks(self, blocks: Sequence[int], data: bytes) -> None:
        """The reverse of `read_blocks`."""
        self._workers.write_blocks(blocks, data)

    def wipe_scratch(self) -> None:
        self._workers.wipe_scratch()

    def close(self) -> None:
        """End the ranks' processes. It may be called twice, and from any thread."""
        self._workers.close()

    def _launch(self, step: Step) -> Callable[[], StepResult]:
        if not step.chunks:
            return self._workers.launch(step.edits, None)
        batch = prepare_inputs(step, self._tables, self.layout.block_size)
        try:
            return self._workers.launch(step.edits, batch)
        finally:
            zero([batch.token_ids])

    def _fail(self, failure: str) -> None:
        self.failure = failure
        self.on_failure(failure)


def _check_parallel_flags(config: EngineConfig) -> None:
    try:
        check_count("--tensor-parallel-size", config.tensor_parallel_size, 1)
        check_count("--pipeline-parallel-size", config.pipeline_parallel_size, 1)
    except RequestError as error:
        raise StartupError(str(error)) from None
    executor = config.distributed_executor_backend
    if executor not in (None, "mp", "ray", "uni"):
        raise StartupError(
            f"--distributed-executor-backend {executor} is not supported; use mp or ray."
        )
    if executor == "uni" and config.tensor_parallel_size * config.pipeline_parallel_size > 1:
        raise StartupError(
            "--distributed-executor-backend uni is one process, and the parallel sizes ask for "
            "more; use mp or ray."
        )
