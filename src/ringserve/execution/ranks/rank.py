"""One rank: it loads its shard, and then does what the server asks, in order."""

import sys
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from ringserve import __version__
from ringserve.backends import default_threads
from ringserve.backends.device import disabled_fast_paths
from ringserve.config import EngineConfig
from ringserve.errors import StartupError
from ringserve.execution.ranks import wire
from ringserve.execution.ranks.channel import Arrays, MessageKind, from_json, to_json, zero
from ringserve.execution.worker import Checkpoint, Worker
from ringserve.models.decoder import Peers
from ringserve.models.sharding import Shard, plan_shards
from ringserve.privacy import process
from ringserve.step import StepResult, ZeroBlocks

if TYPE_CHECKING:
    from ringserve.backends.torch.collectives import Collectives


@dataclass(frozen=True, kw_only=True)
class RankAssignment:
    version: str
    hardened: bool  # as the server is
    flags: dict[str, Any]  # of EngineConfig
    device_index: int
    local_rank: int
    ranks_on_host: int
    stage_on_one_host: bool
    store_address: tuple[str, int] | None


@dataclass(frozen=True, kw_only=True)
class RankReport:
    description: str
    on_gpu: bool
    weight_bytes: int
    block_bytes: int
    max_logits_requests: int


class Rank:
    _worker: Worker
    _links: "Collectives"
    _worker_resolves_placeholders: bool

    def __init__(self, rank: int, store: int | None) -> None:
        """`store` is a file descriptor: the file to meet through, or the socket to serve it on."""
        self._rank, self._store = rank, store
        self._thread = threading.get_ident()
        self._gpu_links: Collectives | None = None
        self._num_blocks = 0
        self._in_flight: deque[tuple[Callable[[], StepResult], Arrays]] = deque()
        self._sampled = array("i")  # by the latest step, unless the worker keeps track of that

    def answer(self, kind: MessageKind, message: Arrays) -> Arrays:
        match kind:
            case MessageKind.LOAD:
                return to_json(asdict(self._load(from_json(message))))
            case MessageKind.MEASURE:
                return [array("q", [self._worker.pool_bytes()])]
            case MessageKind.ALLOCATE:
                self._worker.allocate(message[0][0])
                self._num_blocks = message[0][0]
                if process.is_hardened():
                    process.settle()
            case MessageKind.STEP:
                return self._step(message)
            case MessageKind.COLLECT:
                wait, step = self._in_flight.popleft()
                try:
                    result = wait()
                finally:
                    zero(step)
                return wire.encode_result(result.tokens, result.attention)
            case MessageKind.READ_BLOCKS:
                return [array("B", self._worker.read_blocks(message[0].tolist()))]
            case MessageKind.WRITE_BLOCKS:
                self._worker.write_blocks(message[0].tolist(), message[1].tobytes())
            case MessageKind.WIPE_SCRATCH:
                self._wipe_scratch()
        return []

    def launch(self, message: Arrays) -> None:
        """Start a step. A backend may read its message until COLLECT, which then zeroes it."""
        try:
            edits, batch = wire.decode_step(message)
            assert batch is not None
            if self._worker_resolves_placeholders:
                self._in_flight.append((self._worker.launch(edits, batch), message))
                return
            self._resolve_placeholders(batch.token_ids)
            result = self._worker.launch(edits, batch)()
        except BaseException:
            zero(message)
            raise
        self._in_flight.append((lambda: result, message))
        zero([self._sampled])
        self._sampled = array("i", [0]) * len(batch.logits_requests)
        for number, token in enumerate(result.tokens):
            self._sampled[number] = token.token_id

    def progress(self) -> int:
        """A number that keeps changing while the rank works, and not while it waits."""
        if self._gpu_links is None:
            return time.clock_gettime_ns(time.pthread_getcpuclockid(self._thread))
        # A thread spins while it waits for a GPU, so its CPU time tells nothing.
        frame = sys._current_frames()[self._thread]
        return hash((self._gpu_links.device_progress(), frame.f_code, frame.f_lasti))

    def zero_everything(self) -> None:
        while self._in_flight:
            zero(self._in_flight.popleft()[1])
        if self._num_blocks:
            self._wipe_scratch()
            self._worker.launch([ZeroBlocks(list(range(self._num_blocks)))], None)
            self._worker.read_blocks([0])  # waits for a GPU

    def _load(self, settings: dict[str, Any]) -> RankReport:
        if settings["version"] != __version__:
            raise StartupError(
                f"It has ringserve {__version__} and the server has {settings['version']}; "
                "install the same version on every host."
            )
        assignment = RankAssignment(**settings)
        if assignment.hardened:
            process.harden()
        config = EngineConfig(**assignment.flags)
        if config.backend != "cuda":
            share, spare = divmod(config.threads or default_threads(), assignment.ranks_on_host)
            config = replace(config, threads=max(1, share + (assignment.local_rank < spare)))
        checkpoint = Checkpoint.open(config)
        sizes = config.tensor_parallel_size, config.pipeline_parallel_size
        shards = plan_shards(checkpoint.model, *sizes)
        self._worker = worker = Worker(
            config,
            checkpoint,
            shards[self._rank],
            assignment.device_index,
            lambda device: self._connect(device, assignment, shards),
        )
        self._worker_resolves_placeholders = worker.share_sampled_tokens(self._links.broadcast)
        wanted = assignment.stage_on_one_host and "symmetric_memory" not in disabled_fast_paths()
        symmetric = self._links.try_symmetric_memory(wanted)
        return RankReport(
            description=worker.description + " with symmetric memory" * symmetric,
            on_gpu=worker.on_gpu,
            weight_bytes=worker.weight_bytes,
            block_bytes=worker.layout.block_bytes,
            max_logits_requests=worker.max_logits_requests,
        )

    def _connect(self, device: str, assignment: RankAssignment, shards: list[Shard]) -> Peers:
        if find_spec("torch") is None:
            raise StartupError("It needs PyTorch, for torch.distributed: install ringserve[torch].")
        from ringserve.backends.torch.collectives import Collectives, file_store, tcp_store

        if assignment.store_address is None:
            store = file_store(f"/proc/self/fd/{self._store}")
        else:
            store = tcp_store(*assignment.store_address, self._store)
        vocabulary = [shard.vocabulary for shard in shards if shard.stage == 0]
        self._links = links = Collectives(
            store, device, self._rank, shards[-1].stage + 1, vocabulary
        )
        if device != "cpu":
            self._gpu_links = links
        return choose_links(links, shards, self._rank)

    def _resolve_placeholders(self, token_ids: "array[int]") -> None:
        if min(token_ids) < 0:  # every rank has the same placeholders, so all get here
            shared = np.frombuffer(self._sampled, np.int32)
            self._links.broadcast(shared, shared)
            for row, token_id in enumerate(token_ids):
                if token_id < 0:  # a failed sample is -1, and its step is discarded
                    token_ids[row] = max(0, self._sampled[~token_id])

    def _wipe_scratch(self) -> None:
        if not self._in_flight:
            zero([self._sampled])
        self._links.wipe()  # first, since the worker's wipe waits for the GPU
        self._worker.wipe_scratch()

    def _step(self, message: Arrays) -> Arrays:
        edits, batch = wire.decode_step(message)
        result = self._worker.launch(edits, batch)()
        if batch is None and self._worker.on_gpu:
            self._worker.read_blocks([0])  # the answer promises that the edits are done
        return wire.encode_result(result.tokens, result.attention)


def choose_links(links: "Collectives", shards: list[Shard], rank: int) -> Peers:
    shard, last = shards[rank], shards[-1]
    shared, leads = last.tensor_rank > 0, shard.tensor_rank == 0
    return Peers(
        all_reduce=links.all_reduce if shared else None,
        receive=links.receive if shard.stage > 0 else None,
        send=links.send if shard.stage < last.stage else None,
        gather_logits=links.gather_logits if shared and leads else None,
        give_logits=None if leads else links.give_logits,
    )
