"""Runs a list of requests of any length through the engine's bounded queue."""

from collections.abc import Callable, Sequence

from ringserve.errors import OverloadedError
from ringserve.frontend.engine import Engine
from ringserve.frontend.outputs import Delta
from ringserve.request import Request


def run_batch(
    engine: Engine, requests: Sequence[Request], finished: Callable[[int, list[Delta]], object]
) -> None:
    """Call `finished` with each request's index and deltas. An error cancels all the others."""
    queue = engine.new_queue()
    deltas: dict[int, list[Delta]] = {}
    choices_left: dict[int, int] = {}
    try:
        while deltas or queue.num_requests < len(requests):
            while (index := queue.num_requests) < len(requests) and (
                len(deltas) < engine.config.max_num_seqs
            ):
                try:
                    engine.submit(requests[index], queue=queue)
                except OverloadedError:
                    if not deltas:
                        raise  # nothing of ours holds the room, so waiting might never end
                    break
                deltas[index], choices_left[index] = [], requests[index].params.n
            for delta in queue.read():
                deltas[delta.request].append(delta)
                choices_left[delta.request] -= delta.finish_reason is not None
                if not choices_left[delta.request]:
                    finished(delta.request, deltas.pop(delta.request))
    finally:
        queue.cancel()
