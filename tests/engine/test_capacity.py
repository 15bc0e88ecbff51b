import pytest

from ringserve.config import EngineConfig
from ringserve.core.capacity import Capacity
from ringserve.errors import RequestError, StartupError
from ringserve.execution.memory import memory_limit
from ringserve.scheduling.ring import RingShape
from tests.support.layouts import uniform_layout

TOKEN_BYTES = 23040
GIB = 1 << 30


def plan(tokens=None, free=20 * GIB, context=8192, windows=(None,), on_gpu=False, **flags):
    config = EngineConfig(kv_cache_memory_bytes=tokens and tokens * TOKEN_BYTES, **flags)
    layout = uniform_layout(windows, 30, 3, 64, 16, "bfloat16")
    return Capacity(config=config, layout=layout, trained_context=context).planned(free, on_gpu)


def test_the_default_pool_is_a_modest_share_and_start_up_says_what_fits():
    capacity = plan()
    assert capacity.num_blocks * 16 * TOKEN_BYTES == pytest.approx(4 * GIB, rel=0.001)
    assert (capacity.max_model_len, capacity.default_window) == (8192, 4096)
    cache, streams = capacity.describe()
    assert "186,400 tokens" in cache
    assert streams.startswith("Streams: 38 fit")


def test_the_default_window_shrinks_to_the_pool_and_the_model():
    assert plan(8192 + 1040).default_window == 1040 - 272 - 288
    assert plan(context=2048).default_window == 2048 - 4 - 256
    assert plan(windows=(4096,), context=32768).default_window == 4096 - 4 - 256


def test_on_a_gpu_the_pool_takes_all_that_is_left():
    assert plan(on_gpu=True).num_blocks == 20 * GIB // (16 * TOKEN_BYTES)
    with pytest.raises(StartupError, match=r"--gpu-memory-utilization.*--max-model-len to 992"):
        plan(on_gpu=True, free=1000 * TOKEN_BYTES, max_model_len=2000)


def test_a_pool_too_small_for_any_stream_still_starts():
    capacity = plan(512, max_model_len=512)
    assert "none fit" in capacity.describe()[1]
    with pytest.raises(RequestError, match="--kv-cache-memory-bytes"):
        capacity.shrink(RingShape(window=4096, sinks=4))


def test_an_unset_length_shrinks_to_leave_room_for_streams():
    capacity = plan(4096)
    assert capacity.max_model_len == 2048
    assert capacity.default_window > 1000


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"tokens": 1000, "max_model_len": 2000}, f"holds 992 tokens.*{2000 * TOKEN_BYTES}"),
        ({"max_model_len": 9000}, "trained context of 8192"),
        ({"tokens": 100_000, "free": GIB}, "may use"),
    ],
)
def test_flags_that_cannot_be_met_name_what_would_fit(arguments, words):
    with pytest.raises(StartupError, match=words):
        plan(**arguments)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "12345"}),
        ("0::/host/path", {"memory.max": "12345"}),
        ("3:cpu:/x\n2:memory:/a", {"memory/a/memory.limit_in_bytes": "12345"}),
    ],
)
def test_cgroup_limits_count(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory_limit(tmp_path) == 12345
