"""What the links do only between GPUs, with Gloo and plain memory in place of NVLink."""

import os
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory

from ringserve.backends.torch import symmetric_memory
from ringserve.backends.torch.collectives import Collectives
from ringserve.backends.torch.symmetric_memory import SymmetricAllReduce

FAULTS = ["none", "unwanted", "empty", "rendezvous", "sums"]


def test_the_heartbeats_thread_chooses_its_gpu_before_it_asks_about_events(monkeypatch):
    calls = []
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    event = SimpleNamespace(query=lambda: not calls.append("query"))
    stream = SimpleNamespace(record_event=lambda: event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(dist, "all_reduce", lambda *_, **__: None)
    links = Collectives(None, "cuda:3", 0, 1, [range(9)])
    links.all_reduce(None, torch.ones(1, 4))
    thread = threading.Thread(target=lambda: calls.append(links.device_progress()))
    thread.start()
    thread.join()
    assert calls == ["cuda:3", "query", 1]


def connect(rank, fault):
    """Only rank 1 has the fault."""
    fault, group = fault if rank == 1 else "none", dist.group.WORLD

    def kernel(x, operation, name):
        assert (operation, name) == ("sum", group.group_name)
        dist.all_reduce(x)
        x[-1] += fault == "sums" and len(x) == 4096

    memory = create_autospec(_symmetric_memory)
    memory.empty.side_effect = torch.empty
    if fault in ("empty", "rendezvous"):
        getattr(memory, fault).side_effect = RuntimeError("no peer access")
    symmetric_memory._symmetric_memory, symmetric_memory._kernel = lambda: memory, lambda *_: kernel
    return SymmetricAllReduce.connect(group, "cpu", wanted=fault != "unwanted")


def main(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store), rank=rank, world_size=2)
    all_reduce, *failed = (connect(rank, fault) for fault in FAULTS)
    assert failed == [None] * 4
    x = torch.full((2, 8), rank + 1.0, dtype=torch.bfloat16)
    assert all_reduce.takes(x) and not any(map(all_reduce.takes, (x.float(), x.T, x[0, :3])))
    assert not all_reduce.takes(x.new_zeros(symmetric_memory.MAX_BYTES))
    all_reduce(x)
    all_reduce.wipe()
    assert (x == 3).all() and not all_reduce._buffer.any()


@pytest.mark.slow
def test_symmetric_memory_serves_on_every_rank_or_on_none(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = ([sys.executable, __file__, str(rank), tmp_path / "store"] for rank in (0, 1))
    ranks = [subprocess.Popen(each, env=environment, stderr=subprocess.PIPE) for each in commands]
    try:
        logs = [rank.communicate(timeout=200)[1].decode() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], logs
    assert [log.count("so NCCL serves") for log in logs] == [0, 3]


@pytest.mark.parametrize("size, multicast", [(2, True), (8, True), (8, False)])
def test_torch_has_the_kernels_that_we_call(size, multicast):
    schema = symmetric_memory._kernel(size, multicast).default._schema
    assert [argument.name for argument in schema.arguments] == ["input", "reduce_op", "group_name"]
    assert ("multimem" in schema.name) == (multicast and size > 2)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
