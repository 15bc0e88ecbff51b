"""What a wiping `free` cannot reach: garbage that was not collected yet, and dead stack frames."""

import gc
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import urlsplit

Result = TypeVar("Result")

wipe_stack: Callable[[], None]
"""Zero the calling thread's stack below the caller. Encoders and tokenizers leave text there."""
try:
    from ringserve.backends.cpu._native import wipe_stack

    WIPES_STACKS = True
except ImportError:  # a checkout that was not built can still run the torch backends
    wipe_stack, WIPES_STACKS = lambda: None, False


def wipe_residue(generation: int = 2) -> None:
    urlsplit.cache_clear()  # type: ignore[attr-defined]
    gc.collect(generation)
    wipe_stack()


class WipingExecutor(ThreadPoolExecutor):
    """Its threads wipe their stacks after each job, and hold no job while they wait."""

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> "Future[Result]":
        def job() -> Result:
            try:
                return fn(*args, **kwargs)
            finally:
                wipe_stack()

        return super().submit(job)
