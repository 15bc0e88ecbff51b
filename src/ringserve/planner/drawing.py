"""What the web page draws: a plan's curves, and block tables from a real pool."""

import random
from dataclasses import replace
from typing import Any

from ringserve.planner.plan import Plan
from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.ring import Ring
from ringserve.scheduling.table import BlockTable

CURVE_POINTS = 48
MOST_DRAWN_STREAMS = 3
MOST_DRAWN_BLOCKS = 1500  # of rings, unless one alone has more
_REQUESTS = 12


def curves(plan: Plan) -> dict[str, Any]:
    """Memory and time per token against the streams' length, for one node's share of them."""
    end, streams = plan.demand.stream_length, plan.streams_on_node
    full = min(end, plan.out_of_memory_at(streams) or end)
    evenly = (max(1, end * point // CURVE_POINTS) for point in range(CURVE_POINTS + 1))
    lengths = sorted({*evenly, min(end, plan.attended), full})
    block_bytes = plan.node.capacity.layout.block_bytes
    return {
        "streams": streams,
        "lengths": lengths,
        "out_of_memory_at": full,
        "bytes": {
            "ring": [streams * plan.ring.kv_bytes_per_stream] * len(lengths),
            "unbounded": [streams * plan.unbounded_blocks(n) * block_bytes for n in lengths],
        },
        "decode_ms": {
            "ring": [plan.token_ms(streams, min(n, plan.attended)) for n in lengths],
            "unbounded": [plan.token_ms(streams, n) for n in lengths],
        },
    }


def sample_pool(plan: Plan) -> dict[str, Any]:
    """Rings opened in a small pool that requests have scattered. Only the first layer group."""
    whole = plan.node.capacity.layout
    layout = replace(whole, groups=whole.groups[:1], state=None, state_blocks=0)
    blocks = plan.shape.num_blocks(layout)
    streams = max(1, min(plan.streams, MOST_DRAWN_STREAMS, MOST_DRAWN_BLOCKS // blocks))
    pool, rng = BlockPool(streams * blocks * 4 // 3), random.Random(0)
    requests = [BlockTable(pool, layout) for _ in range(_REQUESTS)]
    while pool.available:
        table = rng.choice(requests)
        table.grow(table.length + layout.block_size * min(pool.available, rng.randint(1, 5)))
    while pool.available < streams * blocks:
        requests.pop().release()
    rings = [Ring(pool, layout, plan.shape) for _ in range(streams)]
    for ring in rings:
        ring.reserve()
    groups = [ring.groups[0] for ring in rings]
    return {
        "block_size": layout.block_size,
        "num_blocks": pool.num_blocks,
        "window": groups[0].window,
        "streams": [{"ring": list(group.ring), "kept": list(group.kept)} for group in groups],
        "request_blocks": [block for table in requests for block in table.groups[0]],
    }
