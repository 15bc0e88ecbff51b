"""What the cpu backend does around its operators."""

import time

import numpy as np
import pytest

from ringserve.backends.cpu import CpuBackend
from ringserve.backends.cpu.machine import ISA_VARIABLE, choose_kernel_set, default_threads
from ringserve.errors import StartupError
from tests.backends.cases.bad_steps import BadStepCases
from tests.backends.cases.experts import Moe
from tests.backends.cases.scenes import Scene, conversation, count_tokens
from tests.backends.rig import Subject


@pytest.fixture
def subject():
    return Subject(create=CpuBackend, threads=2)


@pytest.fixture
def used_backend(subject):
    scene = Scene(np.random.default_rng(3), "int8", groups=1)
    rig = subject.rig(scene.build, **scene.cache)
    for step in conversation(scene, probe=True):
        rig.run(step, qkv=scene.qkv(count_tokens(step)))
    return rig.backend


class TestBadSteps(BadStepCases):
    pass


def test_wiping_leaves_no_byte_of_working_memory(used_backend):
    def any_left():
        return np.frombuffer(used_backend._executor.read_scratch(None), np.uint8).any()

    assert any_left()
    used_backend.wipe_scratch()
    assert not any_left()


def test_wiping_covers_the_experts_that_tokens_chose(subject):
    moe = Moe(np.random.default_rng(0), subject, "int8")
    rig = subject.rig(moe.build, **moe.options)
    moe.run(rig)
    test_wiping_leaves_no_byte_of_working_memory(rig.backend)


def test_idle_workers_sleep(used_backend):
    time.sleep(0.05)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.03


def test_an_unknown_kernel_set_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, "sse")
    with pytest.raises(StartupError, match=r"RINGSERVE_CPU_ISA='sse'.*portable"):
        choose_kernel_set()


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("", {}, 4),
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 4),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": "300000"}, 3),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": "-1"}, 4),
    ],
)
def test_threads_are_the_allowed_physical_cores(tmp_path, monkeypatch, cgroup, files, expected):
    files = {"cpu,cpuacct/a/cpu.cfs_period_us": "100000", **files}
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["proc/self/cgroup"] = cgroup
    for cpu in range(16):
        siblings = f"{cpu % 8},{cpu % 8 + 8}"
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 8, 1, 9, 2, 3}, raising=False)
    assert default_threads(tmp_path) == expected
