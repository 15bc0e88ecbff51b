"""Cache layouts for tests that have no model."""

from ringserve.config import CacheLayout, KvCacheSpec


def uniform_layout(windows, layers, kv_heads, head_size, block_size, dtype):
    """One layer group for each window, all of one shape."""
    shape = {"num_layers": layers, "num_kv_heads": kv_heads, "head_size": head_size}
    groups = tuple(KvCacheSpec(window=window, **shape) for window in windows)
    return CacheLayout(groups, block_size, dtype)
