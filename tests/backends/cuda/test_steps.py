"""Padding, graphs, steps in flight, memory and wiping, on a whole model."""

from array import array
from dataclasses import replace

import pytest
import torch

from ringserve.backends.cuda.gpu import MemorySnapshot
from ringserve.backends.cuda.interpreter import Interpreter
from ringserve.backends.cuda.memory import pool_bytes
from ringserve.backends.cuda.shapes import BatchShapes
from ringserve.backends.torch import TorchBackend
from ringserve.errors import StartupError
from ringserve.step import SamplingMetadata
from tests.backends.cuda.subjects import ON_GPU, interpreter_only, make_backend, open_device
from tests.backends.cuda.tiny import LAYOUT, OPTIONS, Tiny, assert_same

EVERY_TOKEN = array("i", range(200))
LARGEST_SAMPLING = SamplingMetadata(
    allowed=array("I", [0xFFFFFFFE] * 7),
    bias_ids=EVERY_TOKEN,
    bias_values=array("f", [0.5] * 200),
    seen_ids=EVERY_TOKEN,
    seen_counts=EVERY_TOKEN,
    frequency_penalty=0.125,
)


@pytest.fixture
def tiny():
    return Tiny(make_backend(OPTIONS))


@pytest.fixture
def reference():
    return Tiny(TorchBackend(OPTIONS))


class Watched:
    """Counts a device's waits and allocations, and keeps all that it allocates."""

    def __init__(self, device):
        self._device = device
        self.waits, self.tensors, self.host_tensors = 0, [], []

    def __getattr__(self, name):
        return getattr(self._device, name)

    def zeros(self, shape, dtype):
        self.tensors.append(self._device.zeros(shape, dtype))
        return self.tensors[-1]

    def host_words(self, count):
        self.host_tensors.append(self._device.host_words(count))
        return self.host_tensors[-1]

    def record_event(self):
        wait = self._device.record_event()

        def counted():
            self.waits += 1
            wait()

        return counted


@pytest.mark.parametrize("eager", [False, True])
def test_a_graph_serves_every_step_that_pads_to_its_size(reference, eager):
    tiny = Tiny(make_backend(OPTIONS, enforce_eager=eager))
    prefill = [list(range(35)), [7, 8, 9], [4]]
    for runs in (prefill, [[1], [2], [3]], [[4], [5], [6], [7]], [[8, 9, 10]], [[1], [2, 3]]):
        assert_same(tiny.run(*runs), reference.run(*runs))
    assert [shape.tokens for shape in tiny.backend.steps.graphs] == ([] if eager else [4])
    unused = range(16, tiny.num_blocks)
    assert not any(tiny.backend.read_blocks(unused)), "padding has written to the pool"


def test_a_step_takes_its_tokens_from_the_one_in_flight(tiny, reference):
    sampled, expected = [[3], [5]], []
    for _ in range(4):
        expected += reference.run(*sampled)
        sampled = [[token.token_id] for token in reversed(expected[-2:])]

    running, actual = tiny.backend.launch(tiny.batch([3], [5])), []
    for _ in range(3):
        tiny.backend.wipe_scratch()  # it must spare the tokens that are carried
        earlier, running = running, tiny.backend.launch(tiny.batch([~1], [~0]))
        with pytest.raises(RuntimeError, match="in flight"):
            tiny.backend.launch(Tiny(TorchBackend(OPTIONS)).batch([1]))
        actual += earlier().tokens
    assert_same(actual + running().tokens, expected)


def test_a_failed_draw_is_carried_as_token_0(tiny, reference):
    first = tiny.backend.launch(
        tiny.batch([3], sampling=SamplingMetadata(allowed=array("I", [0] * 7)))
    )
    second = tiny.backend.launch(tiny.batch([~0]))
    assert first().tokens[0].token_id == -1
    reference.run([3])
    assert_same(second().tokens, reference.run([0]))


def test_buffers_that_grow_under_a_step_in_flight_lose_nothing(tiny, reference):
    first = tiny.backend.launch(tiny.batch([3]))
    batch = tiny.batch([~0], *[[5]] * 7, sampling=LARGEST_SAMPLING, probe=True)
    second = tiny.backend.launch(batch)
    (token,) = reference.run([3])
    assert_same(first().tokens, [token])
    result = second()
    assert_same(
        result.tokens, reference.run([token.token_id], *[[5]] * 7, sampling=LARGEST_SAMPLING)
    )
    assert [sum(mass) for mass in result.attention] == pytest.approx([4] * 8, abs=0.01)
    assert_same(tiny.run([9]), reference.run([9]))


def test_after_start_up_a_step_allocates_nothing_and_waits_once():
    device = Watched(open_device())
    tiny = Tiny(make_backend(OPTIONS, device, gpu_memory_utilization=0.05), profile=True)
    assert sorted(shape.tokens for shape in tiny.backend.steps.graphs) == [1, 2, 4, 8, 16, 32]
    device.waits, allocated = 0, len(device.tensors)
    full = [[1] * 41, *[[2]] * 7]
    for runs, probe in ((full, True), (full[1:], False), ([[1], [2] * 33], False), ([[3]], False)):
        batch = tiny.batch(*runs, sampling=LARGEST_SAMPLING, probe=probe)
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("error")
        try:
            collect = tiny.backend.launch(batch)
        finally:
            if ON_GPU:
                torch.cuda.set_sync_debug_mode("default")
        assert all(token.token_id > 0 for token in collect().tokens)
    assert (device.waits, len(device.tensors)) == (4, allocated)


@interpreter_only
def test_the_pool_takes_what_the_largest_step_leaves():
    device = Interpreter(total_memory=64 << 20)
    options = replace(OPTIONS, max_tokens=4, max_logits_requests=4, gpu_memory_utilization=0.97)
    tiny = Tiny(make_backend(options, device), profile=True)
    tiny.run([1], [2], [3], [4], sampling=LARGEST_SAMPLING)
    memory = device.memory()
    reserved = memory.total // 32
    assert 0 <= 0.97 * memory.total - reserved - memory.taken < LAYOUT.block_bytes + 4096


def test_the_pool_of_an_h100():
    total, context, taken = 81559 << 20, 530 << 20, 10 << 30
    alone = MemorySnapshot(
        total=total, free=total - context - taken, taken=taken, transient=1 << 20
    )
    assert 0.96 < (context + taken + pool_bytes(alone, 0.97)) / total < 0.98
    assert pool_bytes(alone, 1.0) < alone.free - (256 << 20)
    shared = replace(alone, free=alone.free - total // 2)
    assert pool_bytes(shared, 0.45) == pool_bytes(alone, 0.45)
    assert pool_bytes(shared, 0.9) < shared.free
    assert pool_bytes(alone, 0.1) < 0


def test_a_full_gpu_is_refused_with_a_remedy():
    device = Watched(open_device())
    backend = make_backend(OPTIONS, device)

    def refuse(*_):
        raise torch.OutOfMemoryError

    device.zeros = refuse
    with pytest.raises(StartupError, match=r"the weights.*--tensor-parallel-size"):
        Tiny(backend)
    with pytest.raises(StartupError, match=r"largest step.*--max-num-batched-tokens"):
        backend.measure_pool(LAYOUT, print)
    with pytest.raises(StartupError, match=r"KV cache.*--gpu-memory-utilization"):
        backend.allocate_cache(LAYOUT, 1)


def test_wiping_leaves_nothing_of_a_step_on_the_device_or_the_host():
    device = Watched(open_device())
    tiny = Tiny(make_backend(OPTIONS, device))
    weights = [tensor for tensor in device.tensors if tensor.any()]
    tiny.run([1] * 33, *[[2]] * 7, sampling=LARGEST_SAMPLING, probe=True)
    tiny.run([3])
    tiny.backend.write_blocks([1], tiny.backend.read_blocks([0]))
    written = [t for t in device.tensors + device.host_tensors if not any(t is w for w in weights)]
    assert sum(bool(tensor.any()) for tensor in written) > 8
    tiny.backend.zero_blocks(range(tiny.num_blocks))
    tiny.backend.wipe_scratch()
    assert not any(tensor.view(torch.uint8).any() for tensor in written if tensor.numel())


def test_the_driver_is_never_handed_tokens_or_blocks_to_copy(monkeypatch):
    """It would keep a small copy's bytes in its command buffer."""
    device = Watched(open_device())
    tiny = Tiny(make_backend(OPTIONS, device))
    sources, copy = set(), torch.Tensor.copy_

    def noted(target, source, **options):
        sources.add(source.untyped_storage().data_ptr())
        return copy(target, source, **options)

    monkeypatch.setattr(torch.Tensor, "copy_", noted)
    tiny.run([1] * 33, [2], sampling=LARGEST_SAMPLING)
    tiny.backend.write_blocks([1], tiny.backend.read_blocks([0]))
    assert sources and not sources & {tensor.data_ptr() for tensor in device.host_tensors}


def _spoil(name, index, value):
    def change(batch):
        getattr(batch if name == "token_ids" else batch.groups[0], name)[index] = value

    return change


@pytest.mark.parametrize(
    "spoil",
    [
        _spoil("token_ids", 0, 200),
        _spoil("token_ids", 0, ~0),
        _spoil("slots", 0, 32 * 16),
        _spoil("blocks", 1, -1),
        _spoil("segments", 1, 65),
        lambda batch: setattr(batch.logits_requests[0], "row", 1),
        lambda batch: setattr(batch.logits_requests[0], "logprobs", 21),
        lambda batch: setattr(
            batch.logits_requests[0], "sampling", SamplingMetadata(allowed=array("I", [1]))
        ),
        lambda batch: batch.logits_requests.extend(batch.logits_requests * 8),
    ],
)
def test_a_step_that_would_stray_never_reaches_the_device(tiny, spoil):
    batch = tiny.batch([1])
    spoil(batch)
    with pytest.raises(ValueError):
        tiny.backend.launch(batch)
    assert tiny.backend.steps.in_flight == 0
    assert not any(tiny.backend.read_blocks(range(tiny.num_blocks)))


@pytest.mark.parametrize(
    "limits", [(1, 1, 1), (7, 3, 256), (300, 130, 5), (2048, 256, 256), (8192, 1000, 1000)]
)
def test_every_step_fits_its_shape_and_every_graph_is_captured_at_start_up(limits):
    tokens, logits_requests, sequences = limits
    options = replace(
        OPTIONS, max_tokens=tokens, max_logits_requests=logits_requests, max_sequences=sequences
    )
    shapes = BatchShapes(options)
    warm = shapes.for_warming_up((8,))
    assert len(warm) <= 25
    for count in range(1, tokens + 1):
        for wanted in (0, min(count, logits_requests)):
            shape = shapes.fit([32] * (count // 32) + [count % 32], wanted, (8,))
            assert count <= shape.short_tokens <= shape.tokens <= min(tokens, 2 * count)
            assert wanted <= shape.logits_requests <= logits_requests
            assert shape in warm or not shapes.is_decode(shape)
            assert shapes.is_decode(shape) or count > min(sequences, 512)
