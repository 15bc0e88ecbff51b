"""Keep a process's memory off the disk and away from other processes of the same user."""

import ctypes
import gc
import resource
import sys
import threading
from pathlib import Path

_PR_GET_DUMPABLE, _PR_SET_DUMPABLE = 3, 4
# Current and future mappings, each page once it is touched: an unused pool still costs nothing.
_MCL_CURRENT_FUTURE_ONFAULT = 1 | 2 | 4
_YOUNG_OBJECTS = 50_000

_libc = ctypes.CDLL(None)


def harden() -> None:
    """Forbid core dumps and debuggers. A program that this one starts must do so again."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _prctl(_PR_SET_DUMPABLE)  # the limit alone does not stop a dump that is piped to a program


def is_hardened() -> bool:
    return _prctl(_PR_GET_DUMPABLE) == 0


def settle() -> None:
    """Call between start-up and the first request."""
    _lock_memory()  # not earlier, or the checkpoint's files would be locked as they are read
    sys.dont_write_bytecode = True
    gc.collect()
    gc.freeze()  # later collections look only at what requests made
    # A busy step makes thousands of short-lived objects, which Python's default would collect
    # many times over. Wipes collect garbage anyway.
    gc.set_threshold(_YOUNG_OBJECTS, *gc.get_threshold()[1:])
    gc.enable()


def unlock_stack() -> None:
    """For a thread that is about to end: glibc then discards its stack, unless that is locked."""
    if sys.platform != "linux":
        return
    attributes = ctypes.create_string_buffer(256)  # larger than any pthread_attr_t
    bottom, size = ctypes.c_void_p(), ctypes.c_size_t()
    if _libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes) == 0:
        _libc.pthread_attr_getstack(attributes, ctypes.byref(bottom), ctypes.byref(size))
        _libc.pthread_attr_destroy(attributes)
        _libc.munlock(bottom, size)


def why_swappable(root: Path = Path("/")) -> str | None:
    """Why a settled process's pages could reach a swap device, or None if they cannot."""
    if _lock_memory():
        _libc.munlockall()
        return None
    if len(_lines(root / "proc/swaps")) == 1:  # only the heading
        return None
    for line in _lines(root / "proc/self/cgroup"):
        if line.startswith("0::"):
            group = Path(line[3:].lstrip("/"))
            for folder in (group, *group.parents):
                if _lines(root / "sys/fs/cgroup" / folder / "memory.swap.max") == ["0"]:
                    return None
    return "swap may be on and memory cannot be locked (run `swapoff -a` or `ulimit -l unlimited`)"


def _lock_memory() -> bool:
    """Lock the whole process, the pool and the heap alike, if no limit stands against that."""
    if sys.platform != "linux":
        return False
    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    unlimited = limits[1] == resource.RLIM_INFINITY
    # Under a finite limit the lock might succeed, and a later allocation fail. With a limit of 0
    # it succeeds only by CAP_IPC_LOCK, which lifts every limit.
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limits[1] if unlimited else 0, limits[1]))
    locked = bool(_libc.mlockall(_MCL_CURRENT_FUTURE_ONFAULT) == 0)
    if not unlimited:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)
    return locked


def _prctl(option: int) -> int:
    if sys.platform != "linux":
        return -1
    return int(_libc.prctl(option, *[ctypes.c_ulong(0)] * 4))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []
