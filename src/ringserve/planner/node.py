"""A model on a node: its servers, and the pool that the engine would give each of them."""

from dataclasses import dataclass, replace

from ringserve.config import EngineConfig
from ringserve.core.capacity import Capacity
from ringserve.errors import StartupError
from ringserve.execution.memory import memory_limit
from ringserve.execution.worker import max_logits_requests
from ringserve.frontend.rings import stream_ring
from ringserve.models.config import ModelConfig
from ringserve.models.formats import Formats, choose_formats
from ringserve.models.sharding import cache_layout, plan_shards
from ringserve.planner.hardware import GPUS_PER_NODE, THIS_MACHINE, Hardware, find_hardware
from ringserve.planner.shape import Weights
from ringserve.planner.timing import Timing
from ringserve.scheduling.ring import RingShape

GPU_WORKSPACE_BYTES = 2 << 30  # CUDA's context, activations and graphs; the server measures it
FALLBACK_HARDWARE = "h100"
GOOD_SHARE = 0.8
GPU_FIELDS = (
    "gpus_per_node",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "gpu_memory_utilization",
)


@dataclass(frozen=True, kw_only=True)
class NodeSetup:
    """What would be served, and on what. Field names are the flags' names."""

    config: EngineConfig
    shape: ModelConfig
    hardware: str | None = None  # None: this machine, if the weights fit it
    memory_bandwidth: float | None = None  # GB/s of one device
    gpus_per_node: int | None = None
    tensor_parallel_size: int | None = None  # None: `plan_node` chooses
    pipeline_parallel_size: int | None = None
    gpu_memory_utilization: float | None = None
    pin_budget: int | None = None
    system_prompt_tokens: int = 0

    @property
    def formats(self) -> Formats:
        return choose_formats(self.config, self.shape, "bfloat16")

    def weights(self) -> Weights:
        return Weights.of(self.shape, self.formats, plan_shards(self.shape)[0])

    def hardware_name(self) -> str:
        fits_here = self.weights().total_bytes < 0.8 * memory_limit()
        return self.hardware or (THIS_MACHINE if fits_here else FALLBACK_HARDWARE)


class Node:
    """As many like servers as the node's devices allow. `capacity` and `timing` are each one's."""

    def __init__(self, setup: NodeSetup) -> None:
        self.setup = setup
        self.formats = setup.formats
        config, model, name = setup.config, setup.shape, setup.hardware_name()
        _check_flags(setup, on_gpu=name != THIS_MACHINE)
        bandwidth = setup.memory_bandwidth and setup.memory_bandwidth * 1e9
        self.hardware = hardware = find_hardware(name, config.threads, bandwidth)
        self.devices = setup.gpus_per_node or (GPUS_PER_NODE if hardware.is_gpu else 1)
        self.memory_share = setup.gpu_memory_utilization or 0.9
        self.pipeline_size = setup.pipeline_parallel_size or 1
        self.tensor_size = setup.tensor_parallel_size or 1
        self.servers = self.devices // (self.tensor_size * self.pipeline_size)
        if not self.servers:
            raise StartupError(
                f"One server takes {self.tensor_size * self.pipeline_size} GPUs, and a node has "
                f"{self.devices}. Lower the parallel sizes, or raise --gpus-per-node."
            )
        self._shards = plan_shards(model, self.tensor_size, self.pipeline_size)
        self._layout = layout = cache_layout(model, config.block_size, self.formats.cache_dtype)
        self.timing = Timing(model, self.formats, layout, hardware, self._shards)
        self.max_logits_requests = max_logits_requests(config, model, hardware.is_gpu)
        self.capacity = Capacity(
            config=config,
            layout=layout,
            rank_block_bytes=max(shard.layout(model, layout).block_bytes for shard in self._shards),
            trained_context=model.max_positions,
        ).planned(self._free_bytes(hardware), hardware.is_gpu)

    @property
    def pool_bytes(self) -> int:
        return self.servers * self.capacity.num_blocks * self._layout.block_bytes

    def ring(self) -> RingShape:
        """The ring that `open` would get."""
        config = self.setup.config
        sinks = max(config.attention_sinks, self.setup.system_prompt_tokens)
        return stream_ring(self.capacity, sinks, config.window, self.setup.pin_budget)

    def _free_bytes(self, hardware: Hardware) -> int:
        """What the fullest rank leaves for the cache, counted in the whole model's blocks."""
        model, usable = self.setup.shape, hardware.memory_bytes
        if hardware.is_gpu:
            usable = max(0, int(usable * self.memory_share) - GPU_WORKSPACE_BYTES)
        blocks = []
        for shard in self._shards:
            taken = Weights.of(model, self.formats, shard).total_bytes
            blocks.append((usable - taken) // shard.layout(model, self._layout).block_bytes)
            if blocks[-1] < 1:
                remedy = "more GPUs" if hardware.is_gpu else "a GPU preset"
                raise StartupError(
                    f"The weights take {taken / 2**30:,.1f} GiB of a device that has "
                    f"{usable / 2**30:,.1f} GiB for them ({hardware.name}). Choose 8-bit weights, "
                    f"4-bit ones, a smaller model or {remedy}."
                )
        return min(blocks) * self._layout.block_bytes


def plan_node(setup: NodeSetup) -> Node:
    """Unless it is given, the least tensor size that leaves rings nearly as much room as any.

    Each server holds the weights and room for one long request, so fewer servers hold more
    streams; but each GPU added to a server adds to its all-reduces.
    """
    if setup.tensor_parallel_size or setup.hardware_name() == THIS_MACHINE:
        return Node(setup)
    gpus = (setup.gpus_per_node or GPUS_PER_NODE) // (setup.pipeline_parallel_size or 1)
    sizes = [1 << power for power in range(max(1, min(gpus, setup.shape.num_heads)).bit_length())]
    nodes, refusals = [], []
    for size in sizes:
        try:
            nodes.append(Node(replace(setup, tensor_parallel_size=size)))
        except StartupError as error:
            refusals.append(error)
    if not nodes:
        raise refusals[-1]
    rooms = [node.servers * node.capacity.reservable_blocks for node in nodes]
    return next(n for n, room in zip(nodes, rooms, strict=True) if room >= GOOD_SHARE * max(rooms))


def _check_flags(setup: NodeSetup, *, on_gpu: bool) -> None:
    if on_gpu and setup.config.threads:
        raise StartupError("--threads is for this machine's CPU. Leave it out with a GPU.")
    for name in GPU_FIELDS:
        if not on_gpu and getattr(setup, name) not in (None, 1):
            raise StartupError(
                f"--{name.replace('_', '-')} is for GPUs here. Add --hardware, such as h100."
            )
