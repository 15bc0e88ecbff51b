"""Which kernel computes a layer's attention, and how its work is cut up."""

from dataclasses import dataclass

from ringserve.backends.cuda.choices import KernelChoices, Tuning
from ringserve.backends.cuda.gpu import DeviceProperties
from ringserve.backends.cuda.kernels import decode_attention
from ringserve.backends.cuda.kernels.launch import ceil_div, power_of_two
from ringserve.backends.protocol import AttentionLayer
from ringserve.config import CacheLayout, KvCacheSpec

# Flash attention costs four launches for each segment and layer, which a shorter chunk does not
# earn back. Those all share one launch of the Triton kernel.
FLASH_TOKENS = 128
# In latent attention, the most query heads of one program. More would spill their sums.
_LATENT_HEADS = 16


@dataclass(frozen=True, kw_only=True)
class Tile:
    """The work that one attention program holds at a time."""

    tokens: int
    rows: int  # at least tokens times the query heads of a KV head
    keys: int
    warps: int
    stages: int  # runs of keys in shared memory: one is multiplied while the others arrive


@dataclass(frozen=True, kw_only=True)
class Tiling:
    group: int  # the query heads of one program
    decode: Tile
    prefill: Tile
    cuda_decode: bool
    flash_tokens: int | None  # chunks of this length and more go to flash attention
    window: int | None


def choose_tiling(
    gpu: DeviceProperties,
    choices: KernelChoices,
    layout: CacheLayout,
    layer: AttentionLayer,
    dtype: str,
) -> Tiling:
    spec, choose = layout.groups[layer.group], choices.tuning.choose
    group, head_size = layer.num_heads // spec.num_kv_heads, spec.head_size
    if spec.latent_size:
        group = max(heads for heads in range(1, _LATENT_HEADS + 1) if group % heads == 0)
    case = f"attention, heads of {spec.query_size}, {dtype} over {layout.dtype}"
    number_bytes = 4 if "float32" in (dtype, layout.dtype) else 2
    vector_bytes = power_of_two(spec.value_size, 64) * number_bytes
    # A key and its value take two vectors of shared memory, and a latent with its key about one.
    key_bytes = spec.query_size * number_bytes if spec.latent_size else 2 * vector_bytes
    keys = max(16, min(64, (32 << 10) // (vector_bytes * (1 if spec.latent_size else 2))))

    def triton_tile(phase: str, **candidates: tuple[int, ...]) -> Tile:
        chosen = choose(f"Triton {phase} {case}", keys=(keys, 32, 128), **candidates)
        rows = chosen["rows"] = power_of_two(group, chosen["rows"])
        room = (gpu.shared_memory - 2 * rows * vector_bytes) // (chosen["keys"] * key_bytes)
        chosen["stages"] = max(1, min(chosen["stages"], room))
        return Tile(tokens=rows // group, **chosen)

    def cuda_tile() -> Tile:
        stages = choose(f"CUDA decode {case}", stages=(3, 2, 4, 6))["stages"]
        while decode_attention.shared_bytes(head_size, layout.dtype, stages) > gpu.shared_memory:
            stages -= 1
        rows, keys, warps = decode_attention.ROWS, decode_attention.RUN_KEYS, decode_attention.WARPS
        return Tile(tokens=rows // group, rows=rows, keys=keys, warps=warps, stages=stages)

    # float32 has no tensor cores to feed, and a tall tile of it would not fit the registers.
    tall = 16 if number_bytes == 4 else min(128, (32 << 10) // vector_bytes)
    warps = (8, 4) if tall > 16 else (4, 8)
    decode_warps = (8, 4) if spec.latent_size else (4, 2, 8)  # four would spill a latent's sums
    cuda = choices.cuda_decode and cuda_decode_supports(spec, group, layout.dtype, dtype)
    flash = choices.flash_prefill and flash_supports(spec, dtype) and layer.soft_cap is None
    return Tiling(
        group=group,
        decode=(
            cuda_tile()
            if cuda
            else triton_tile("decode", rows=(16,), warps=decode_warps, stages=(3, 2, 4))
        ),
        prefill=triton_tile("prefill", rows=(tall, 64), warps=warps, stages=(2, 3)),
        cuda_decode=cuda,
        flash_tokens=FLASH_TOKENS if flash else None,
        window=layer.window,
    )


def cuda_decode_supports(spec: KvCacheSpec, group: int, cache_dtype: str, dtype: str) -> bool:
    fits = decode_attention.supports(spec.head_size, group, cache_dtype, dtype)
    return fits and not spec.latent_size


def flash_supports(spec: KvCacheSpec, dtype: str) -> bool:
    fits = dtype != "float32" and spec.head_size <= 256 and spec.head_size % 8 == 0
    return fits and not spec.latent_size


def spare_splits(gpu: DeviceProperties, tuning: Tuning, kv_heads: int) -> int:
    """How many decode tiles, beyond one for each token, it takes to fill the GPU."""
    chosen = tuning.choose("decode splits", programs_per_multiprocessor=(4, 1, 2, 8))
    return ceil_div(chosen["programs_per_multiprocessor"] * gpu.multiprocessors, kv_heads)
