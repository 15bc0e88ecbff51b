"""A model, or one rank's shard of it, on a backend in this process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ringserve.backends import create_backend, resolve_backend
from ringserve.backends.device import DeviceBackend, Launcher, SharesSampledTokens, ThreadedBackend
from ringserve.backends.protocol import BackendOptions, Batch, Link
from ringserve.config import CacheLayout, EngineConfig
from ringserve.execution.memory import memory_limit
from ringserve.models.checkpoint import resolve_model
from ringserve.models.config import ModelConfig, read_model_config
from ringserve.models.decoder import Peers
from ringserve.models.formats import Formats, check_format_flags, choose_formats, open_weights
from ringserve.models.loader import load_decoder
from ringserve.models.parameters import weight_bytes
from ringserve.models.quantization import FOUR_BIT_FORMATS
from ringserve.models.sharding import Shard, cache_layout
from ringserve.models.weights import WeightSource
from ringserve.step import CacheEdit, CopyBlocks, StepResult, ZeroBlocks

_LOGITS_BYTES = 64 << 20
_MIN_LOGITS_REQUESTS = 64
_GPU_SHARE = BackendOptions.gpu_memory_utilization


@dataclass(frozen=True)
class Checkpoint:
    """A model that has been found and checked, but not loaded."""

    folder: Path
    model: ModelConfig
    weights: WeightSource
    formats: Formats
    layout: CacheLayout

    @classmethod
    def open(cls, config: EngineConfig) -> "Checkpoint":
        check_format_flags(config)
        real = config.load_format != "dummy"
        folder = resolve_model(
            config.model,
            config.revision,
            weights=real,
            progress=config.use_tqdm_on_load,
            download_dir=config.download_dir,
            overrides=config.hf_overrides,
        )
        model = read_model_config(folder, config.hf_overrides)
        weights = open_weights(folder, config, model)
        if model.tied_embeddings and weights.has_own_head():  # Transformers unties them too
            model = replace(model, tied_embeddings=False)
        formats = choose_formats(config, model, weights.dtype)
        layout = cache_layout(
            model, config.block_size, formats.cache_dtype, config.max_draft_tokens
        )
        return cls(folder, model, weights, formats, layout)


def max_logits_requests(config: EngineConfig, model: ModelConfig, on_gpu: bool) -> int:
    """How many rows of logits a step may have."""
    affordable = max(_LOGITS_BYTES // (4 * model.vocab_size), _MIN_LOGITS_REQUESTS)
    if on_gpu:  # a large vocabulary must not cap the decode batch there
        affordable = max(affordable, config.max_num_seqs)
    return min(affordable, config.max_num_batched_tokens)


class Worker:
    depth = 1

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        shard: Shard,
        device_index: int = 0,
        connect: Callable[[str], Peers] = lambda device: Peers(),
    ) -> None:
        """`connect` is given the backend's device, and returns the links to the other ranks."""
        model, formats = checkpoint.model, checkpoint.formats
        self.max_logits_requests = max_logits_requests(
            config, model, resolve_backend(config.backend) == "cuda"
        )
        self.layout = shard.layout(model, checkpoint.layout)
        options = BackendOptions(
            dtype=formats.dtype,
            quantization=formats.quantization,
            threads=config.threads,
            max_tokens=config.max_num_batched_tokens,
            max_logits_requests=self.max_logits_requests,
            max_sequences=config.max_num_seqs,
            device_index=device_index,
            gpu_memory_utilization=config.gpu_memory_utilization or _GPU_SHARE,
            enforce_eager=config.enforce_eager,
            attention_backend=config.attention_backend,
            layout=self.layout,
            rotary_sizes=tuple(2 * len(group.rope.frequencies) for group in model.groups),
            num_heads=len(shard.heads(model.layers[model.groups[0].layers[0]].attention)[0]),
            has_experts=any(layer.moe for layer in model.layers),
            has_four_bits=formats.weights in FOUR_BIT_FORMATS,
        )
        self._backend = backend = create_backend(config.backend, options)
        self._device = backend if isinstance(backend, DeviceBackend) else None
        self._own_tokens = shard.vocabulary if len(shard.vocabulary) < model.vocab_size else None
        peers = connect(backend.device)
        self._decoder = load_decoder(
            model, checkpoint.weights, backend, shard, peers, progress=config.use_tqdm_on_load
        )
        self.description = backend.description
        self.weight_bytes = backend.weight_bytes
        self.on_gpu = self._device is not None
        self._launcher: Launcher | None = self._device
        if isinstance(backend, ThreadedBackend) and peers == Peers():
            sizes = weight_bytes(model, formats, shard)
            self._launcher = backend if backend.overlaps(sizes.active + sizes.head) else None
        self.overlaps = self._launcher is not None

    def share_sampled_tokens(self, broadcast: Link) -> bool:
        """Whether placeholder tokens are then resolved here, though only one rank samples."""
        if self._own_tokens is None:
            return self.overlaps
        if isinstance(self._backend, SharesSampledTokens):
            self._backend.share_sampled_tokens(broadcast, self._own_tokens)
            return True
        return False

    def pool_bytes(self) -> int:
        if self._device is None:
            return memory_limit() - self.weight_bytes
        return self._device.measure_pool(self.layout, self._decoder.forward)

    def allocate(self, num_blocks: int) -> None:
        self._backend.allocate_cache(self.layout, num_blocks)
        self._backend.compile(self._decoder.forward)

    def launch(self, edits: Sequence[CacheEdit], batch: Batch | None) -> Callable[[], StepResult]:
        """Start a step, and return the call that waits for it."""
        for edit in edits:
            if isinstance(edit, ZeroBlocks):
                self._backend.zero_blocks(edit.blocks)
            elif isinstance(edit, CopyBlocks):
                self._backend.copy_blocks(edit.sources, edit.targets)
            else:
                self._backend.copy_slots(edit.sources, edit.targets, edit.group)
        if batch is None:
            return StepResult
        if (own := self._own_tokens) is not None:
            for row, token_id in enumerate(batch.token_ids):  # the embedding's last row is zeros
                if token_id >= 0:
                    batch.token_ids[row] = token_id - own.start if token_id in own else len(own)
        if self._launcher is not None:
            return self._launcher.launch(batch)
        result = self._backend.run(batch)
        return lambda: result

    def read_blocks(self, blocks: Sequence[int]) -> bytes:
        return self._backend.read_blocks(blocks)

    def write_blocks(self, blocks: Sequence[int], data: bytes) -> None:
        self._backend.write_blocks(blocks, data)

    def wipe_scratch(self) -> None:
        self._backend.wipe_scratch()

    def close(self) -> None:
        """Nothing runs outside this process, so there is nothing to stop."""
