"""The few lines that need CUDA, against mocks that have the signatures of torch's own."""

import contextlib
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

from ringserve.backends.cuda.gpu import DeviceProperties, Gpu, MemorySnapshot, has_gpu
from ringserve.errors import StartupError
from tests.backends.cuda.subjects import interpreter_only

pytestmark = interpreter_only
RETURNS = {
    **{"is_available": True, "device_count": 1, "get_device_capability": (9, 0)},
    **{"mem_get_info": (900, 1000), "max_memory_allocated": 70, "memory_allocated": 50},
    **dict.fromkeys(["set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"]),
    **{"graph_pool_handle": (0, 1), "graph": contextlib.nullcontext()},
}
H100 = {"name": "H100", "major": 9, "minor": 0, "multi_processor_count": 132}
H100["shared_memory_per_multiprocessor"] = 228 << 10


@pytest.fixture
def cuda(monkeypatch):
    returns = RETURNS | {"get_device_properties": SimpleNamespace(**H100)}
    for name in (*returns, "CUDAGraph", "Event", "Stream"):
        mock = create_autospec(getattr(torch.cuda, name))
        if name in returns:
            mock.return_value = returns[name]
        monkeypatch.setattr(torch.cuda, name, mock)
    return torch.cuda


def test_the_gpu_and_its_memory(cuda):
    gpu = Gpu(0)
    assert has_gpu()
    assert gpu.gpu == DeviceProperties(
        name="H100", capability=90, multiprocessors=132, shared_memory=232448
    )
    cuda.mem_get_info.return_value = 600, 1000
    assert gpu.memory() == MemorySnapshot(total=1000, free=600, taken=300, transient=20)


def test_a_mark_waits_only_when_it_is_called(cuda):
    wait, event = Gpu(0).record_event(), cuda.Event.return_value
    assert (event.record.call_count, event.synchronize.call_count) == (1, 0)
    wait()
    assert event.synchronize.call_count == 1


def test_calls_are_made_inside_the_capture_and_not_at_replay(cuda):
    log = []

    @contextlib.contextmanager
    def capturing():
        log.append("begin")
        yield
        log.append("end")

    cuda.graph.return_value = capturing()
    Gpu(0).graph_pool()([lambda: log.append("call")])()
    assert log == ["begin", "call", "end"]
    assert cuda.CUDAGraph.return_value.replay.call_count == 1


def test_refusals(cuda):
    with pytest.raises(StartupError, match=r"at least 4 GPUs.*--tensor-parallel-size"):
        Gpu(3)
    cuda.get_device_properties.return_value.major = 7
    with pytest.raises(StartupError, match=r"sm_70.*sm_80"):
        Gpu(0)
