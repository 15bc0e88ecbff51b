"""All the ranks, standing in for one worker. The server's own process holds no weights."""

import logging
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cache
from importlib.util import find_spec
from itertools import accumulate, pairwise
from operator import add

from ringserve import __version__
from ringserve.backends.protocol import Batch
from ringserve.config import EngineConfig
from ringserve.errors import StartupError
from ringserve.execution.ranks import wire
from ringserve.execution.ranks.channel import Arrays, MessageKind, from_json, to_json, zero
from ringserve.execution.ranks.local import LocalSpawner
from ringserve.execution.ranks.monitor import Monitor
from ringserve.execution.ranks.process import Spawner
from ringserve.execution.ranks.rank import RankAssignment, RankReport
from ringserve.execution.worker import Checkpoint
from ringserve.models.sharding import Shard
from ringserve.privacy.process import is_hardened
from ringserve.step import CacheEdit, StepResult


class RankGroup:
    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        shards: list[Shard],
        on_failure: Callable[[str], None],
    ) -> None:
        self.depth = config.pipeline_parallel_size
        # In a pipeline, the stage that embeds would have to wait for the one that samples.
        self.overlaps = self.depth == 1
        self._shards = shards
        self._sampler = len(shards) - config.tensor_parallel_size
        self._block_bytes = checkpoint.layout.block_bytes
        spawner = _spawn(config, len(shards))
        self._hosts = [placement.host for placement in spawner.placements]
        self._monitor = Monitor(spawner, on_failure)
        try:
            messages = [to_json(asdict(a)) for a in _assign(config, checkpoint, spawner)]
            answers = self._monitor.ask(MessageKind.LOAD, messages)()
            self._reports = reports = [RankReport(**from_json(answer)) for answer in answers]
            _check_alike(reports)
        except BaseException:
            self.close()
            raise
        self.max_logits_requests = reports[0].max_logits_requests
        self.on_gpu = reports[0].on_gpu
        self.weight_bytes = sum(report.weight_bytes for report in reports)
        self.description = _describe(config, reports, len(set(self._hosts)))

    def pool_bytes(self) -> int:
        """As many blocks as the fullest GPU, or the fullest host, has room for its part of."""
        rooms = [answer[0][0] for answer in self._ask_all(MessageKind.MEASURE)]
        free: dict[object, int] = {}
        block_bytes: Counter[object] = Counter()
        for rank, (room, report) in enumerate(zip(rooms, self._reports, strict=True)):
            memory = rank if self.on_gpu else self._hosts[rank]
            # A rank's room allows for its own weights, but not for its neighbours'.
            free[memory] = free[memory] - report.weight_bytes if memory in free else room
            block_bytes[memory] += report.block_bytes
        return min(free[memory] // block_bytes[memory] for memory in free) * self._block_bytes

    def allocate(self, num_blocks: int) -> None:
        self._ask_all(MessageKind.ALLOCATE, array("q", [num_blocks]))
        self._monitor.serving = True

    def launch(self, edits: Sequence[CacheEdit], batch: Batch | None) -> Callable[[], StepResult]:
        head = wire.encode_edits(edits)

        @cache
        def message(embeds: bool, samples: bool) -> Arrays:
            if batch is None:
                return head
            return head + wire.encode_batch(batch, token_ids=embeds, sampling=samples)

        roles = [(s.embeds, rank == self._sampler) for rank, s in enumerate(self._shards)]
        messages = [message(*role) for role in roles]
        if self.overlaps and batch is not None:
            # A rank waits for its GPU only when asked to, so it can launch the next step first.
            self._monitor.tell(MessageKind.LAUNCH, messages)
            return lambda: self._merge(self._ask_all(MessageKind.COLLECT))
        wait = self._monitor.ask(MessageKind.STEP, messages)
        return lambda: self._merge(wait())

    def read_blocks(self, blocks: Sequence[int]) -> bytes:
        return b"".join(a[0] for a in self._ask_all(MessageKind.READ_BLOCKS, array("q", blocks)))

    def write_blocks(self, blocks: Sequence[int], data: bytes) -> None:
        edges = accumulate((len(blocks) * each.block_bytes for each in self._reports), initial=0)
        messages = [[array("q", blocks), array("B", data[a:b])] for a, b in pairwise(edges)]
        self._monitor.ask(MessageKind.WRITE_BLOCKS, messages)()

    def wipe_scratch(self) -> None:
        self._ask_all(MessageKind.WIPE_SCRATCH)

    def close(self) -> None:
        self._monitor.close()

    def _ask_all(self, kind: MessageKind, *arrays: "array[int]") -> list[Arrays]:
        return self._monitor.ask(kind, [list(arrays)] * len(self._shards))()

    def _merge(self, answers: list[Arrays]) -> StepResult:
        """One rank has the tokens. Each has the attention of its own heads and layers."""
        results = [wire.decode_result(answer) for answer in answers]
        zero(answers[self._sampler][:2])
        attention, *others = [result.attention for result in results if result.attention] or [[]]
        for other in others:
            pairs = zip(attention, other, strict=True)
            attention = [array("f", map(add, *pair)) for pair in pairs]
        return StepResult(results[self._sampler].tokens, attention)


def _spawn(config: EngineConfig, count: int) -> Spawner:
    if sys.platform != "linux":
        raise StartupError("More than one rank needs Linux; leave both parallel sizes at 1.")
    if config.distributed_executor_backend == "ray":
        _require("ray", "--distributed-executor-backend ray needs Ray")
        from ringserve.execution.ranks.cluster import RaySpawner

        return RaySpawner(config.backend, count, config.tensor_parallel_size)
    _require("torch", "More than one rank needs PyTorch, for torch.distributed")
    return LocalSpawner(config.backend, count)


def _require(package: str, need: str) -> None:
    if find_spec(package) is None:
        raise StartupError(f"{need}: install ringserve[{package}].")


def _assign(config: EngineConfig, checkpoint: Checkpoint, spawner: Spawner) -> list[RankAssignment]:
    config = replace(config, backend=spawner.backend, chat_template=None)
    if spawner.store_address is None:  # one host, so the ranks need not look for the model
        config = replace(config, model=str(checkpoint.folder))
    # What is not a plain value, such as speculation, is the engine's business alone.
    flags: dict[str, object] = {
        k: v for k, v in vars(config).items() if isinstance(v, str | int | float)
    }
    flags["hf_overrides"] = config.hf_overrides
    hosts = [placement.host for placement in spawner.placements]
    size = config.tensor_parallel_size
    stage_hosts = [set(hosts[first : first + size]) for first in range(0, len(hosts), size)]
    if spawner.backend == "cuda" and max(map(len, stage_hosts)) > 1:
        logging.getLogger("ringserve").warning(
            "No host had %d free GPUs for a tensor-parallel group, so every layer crosses the "
            "network twice. Lower --tensor-parallel-size to a host's GPUs, and raise "
            "--pipeline-parallel-size.",
            size,
        )
    return [
        RankAssignment(
            version=__version__,
            hardened=is_hardened(),
            flags=flags | {"use_tqdm_on_load": config.use_tqdm_on_load and rank == 0},
            device_index=placement.device_index,
            local_rank=hosts[:rank].count(placement.host),
            ranks_on_host=hosts.count(placement.host),
            stage_on_one_host=len(stage_hosts[rank // size]) == 1,
            store_address=spawner.store_address,
        )
        for rank, placement in enumerate(spawner.placements)
    ]


def _check_alike(reports: list[RankReport]) -> None:
    """A GPU that fails its self-check falls back to a backend whose links carry other shapes."""
    backends = [report.description.split()[0] for report in reports]
    if len(set(backends)) > 1:
        raise StartupError(
            f"The ranks run different backends ({', '.join(backends)}), because some GPUs failed "
            "their self-check; repair or replace those."
        )


def _describe(config: EngineConfig, reports: list[RankReport], hosts: int) -> str:
    backends = " and ".join(dict.fromkeys(report.description for report in reports))
    shares = ", ".join(f"{report.weight_bytes / 2**20:,.0f}" for report in reports)
    return (
        f"{backends}, as {len(reports)} ranks (tensor {config.tensor_parallel_size}, pipeline "
        f"{config.pipeline_parallel_size}) on {hosts} host{'s' * (hosts != 1)}, "
        f"with {shares} MiB of weights"
    )
