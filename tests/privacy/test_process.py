"""The server's process: no dumps, no swap, no files and no connections."""

import ctypes
import json
import resource
import subprocess
import sys

import pytest

from ringserve.privacy import process
from ringserve.privacy.allocator import environment_without_wiping
from tests.server.api import CHAT, HELLO, Api, saying
from tests.support.server import SERVE, environment, patched, serve
from tests.support.streams import Socket

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the promises are for Linux")

# Python announces these before it acts, so even the shortest connection or file is seen.
WATCH = """
import sys
def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("socket.connect", "socket.sendto"):
        print("SEEN", event, arguments, file=sys.stderr, flush=True)
sys.addaudithook(watch)
"""


def test_a_strict_server_writes_no_file_and_connects_to_nothing(tiny_model, tmp_path):
    if process.why_swappable():
        pytest.skip("this machine may swap")
    env = patched(tmp_path, WATCH)
    with serve("--strict-privacy", model=tiny_model, env=env) as server, Api(server.url) as api:
        api.ok(CHAT, messages=HELLO, **saying("Hi"))
        with Socket(server) as stream:
            stream.open().call("append", text="Hello")
        assert [each.rlimit(resource.RLIMIT_CORE) for each in server.processes()] == [(0, 0)] * 2
        start_up, _, serving = server.log().partition("\nServing")
    assert "SEEN socket" not in start_up and "SEEN" not in serving
    assert "Privacy warning" not in start_up


def test_strict_privacy_names_every_promise_that_would_break():
    result = subprocess.run(
        [*SERVE, "/no/such/model", "--port", "0", "--strict-privacy", "--enable-prefix-caching"],
        capture_output=True,
        text=True,
        env=environment_without_wiping(environment()),
    )
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "--strict-privacy cannot be kept" in line
    assert "RINGSERVE_NO_WIPING" in line and "--enable-prefix-caching" in line


NO_SOUND_KERNEL = """
import sys
if "ringserve.core" in sys.orig_argv:
    from ringserve.backends import cuda
    from ringserve.backends.cuda import interpreter, startup
    startup.find_failure = lambda *_: "gather_rows differs"
    cuda.start_backend = lambda options: startup.checked_backend(options, interpreter.Interpreter())
"""


def test_the_fallback_on_a_gpu_is_a_broken_promise(tiny_model, tmp_path):
    env, flags = patched(tmp_path, NO_SOUND_KERNEL), ["--backend", "cuda", "--dtype", "float32"]
    with serve(*flags, model=tiny_model, env=env) as server:
        assert "Privacy warning: token ids stay in the GPU driver's buffers" in server.log()
    if not process.why_swappable():
        command = [*SERVE, tiny_model, "--port", "0", "--strict-privacy", *flags]
        result = subprocess.run(command, capture_output=True, text=True, env=environment(**env))
        assert result.returncode == 1 and "cannot be kept: token ids stay" in result.stderr


def test_so_is_the_fallback_of_a_draft_model(tiny_model, tmp_path):
    only_the_second = """
    from ringserve.backends.torch import TorchBackend
    starts = iter([TorchBackend, cuda.start_backend])
    cuda.start_backend = lambda options: next(starts)(options)
"""
    draft = json.dumps({"model": str(tiny_model), "num_speculative_tokens": 2})
    flags = ["--backend", "cuda", "--dtype", "float32", "--speculative-config", draft]
    env = patched(tmp_path, NO_SOUND_KERNEL + only_the_second)
    with serve(*flags, model=tiny_model, env=env) as server:
        assert "FALLBACK" not in server.log(), "the target was to be sound"
        assert "Privacy warning: token ids stay in the GPU driver's buffers" in server.log()


def settled_child(prepare=None):
    source = """
import json, re
from ringserve.privacy import process
before = process.is_hardened()
process.harden(), process.settle()
large = bytearray(64 << 20)
locked = re.search(r"VmLck:\\s*(\\d+)", open("/proc/self/status").read())
print(json.dumps([before, process.is_hardened(), int(locked[1]) << 10]))
"""
    return json.loads(subprocess.check_output([sys.executable, "-c", source], preexec_fn=prepare))


def test_a_hardened_process_is_not_dumpable_and_is_locked_whole_or_not_at_all(tmp_path):
    before, after, locked = settled_child()
    assert (before, after) == (False, True)
    may_lock = process.why_swappable(tmp_path) is None  # with no /proc, only a lock satisfies it
    assert locked > 64 << 20 if may_lock else locked == 0


def test_a_finite_limit_locks_nothing_so_that_no_allocation_fails():
    def limit():
        pr_capbset_drop, cap_ipc_lock = 24, 14
        ctypes.CDLL(None).prctl(pr_capbset_drop, cap_ipc_lock, 0, 0, 0)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))

    assert settled_child(limit)[2] == 0


@pytest.mark.parametrize(
    ("swaps", "cgroup_limit", "swappable"),
    [
        ("Filename\n", "max", False),
        ("Filename\n/swapfile\n", "max", True),
        ("Filename\n/swapfile\n", "0", False),
        (None, "max", True),
    ],
)
def test_swap_without_a_lock(tmp_path, monkeypatch, swaps, cgroup_limit, swappable):
    monkeypatch.setattr(process, "_lock_memory", lambda: False)
    files = {
        "proc/swaps": swaps,
        "proc/self/cgroup": "0::/system.slice/ringserve.service\n",
        "sys/fs/cgroup/system.slice/memory.swap.max": cgroup_limit,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if text is not None:
            (tmp_path / name).write_text(text)
    assert bool(process.why_swappable(tmp_path)) == swappable
