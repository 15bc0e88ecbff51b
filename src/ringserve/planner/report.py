"""Plans and simulations in words and tables, for the terminal and the web page."""

import textwrap
from collections.abc import Callable, Mapping

from ringserve.planner.money import format_money
from ringserve.planner.node import Node
from ringserve.planner.plan import Fit, Plan, node_assumptions
from ringserve.planner.simulator import Outcome, Policy
from ringserve.planner.workload import Arrival
from ringserve.scheduling.ring import MAX_DRAFT

WIDTH = 100
NONE = "-"

Rows = list[list[str]]


def plan_text(plan: Plan) -> str:
    shape, length = plan.shape, plan.demand.stream_length
    spare = shape.slack + MAX_DRAFT
    about = [
        *_node_rows(plan.node),
        ["Ring", f"{shape.sinks:,} sinks + a window of {shape.window:,}, with {spare:,} "
         f"tokens of slack and {shape.pin_budget:,} for pins"],
    ]  # fmt: skip
    if (layout := plan.node.capacity.layout).state is not None:
        state = size(layout.state_blocks * layout.block_bytes)
        about.append(["State", f"{state} for a request; a ring has {1 + shape.snapshots} of them"])
    if plan.recall_bytes:
        tokens, on_node = plan.node.capacity.config.recall, plan.streams_on_node * plan.recall_bytes
        memory = f"{size(plan.recall_bytes)} a stream, and {size(on_node)} a node"
        about.append(["Recall", f"{tokens:,} tokens; of the host's memory, at most {memory}"])
    fits = (plan.ring, plan.unbounded)
    figures = [
        ["estimates" * plan.node.hardware.is_gpu, "ring", f"unbounded, {length:,} tokens"],
        ["Cache per stream", *(size(fit.kv_bytes_per_stream) for fit in fits)],
        ["Streams that a node holds", *(f"{fit.max_streams:,}" for fit in fits)],
        ["Time per token, one stream", *(duration(fit.decode_ms) for fit in fits)],
        ["Time per token, a full node", *(duration(fit.full_decode_ms) for fit in fits)],
        ["Tokens taken in a second, one stream", f"{plan.prefill_tokens_per_second:,.0f}", ""],
        *cost_rows(plan),
    ]
    lines = [*_findings(plan), *_truncation_findings(plan)]
    findings = "\n".join(textwrap.fill(line, WIDTH) for line in lines)
    parts = [_table(about, "<"), _table(figures, ">"), findings, _list(plan.assumptions())]
    return "\n\n".join(parts)


def cost_rows(plan: Plan) -> Rows:
    """Each row is a name, the ring's figure and the unbounded cache's."""

    def per_node(fit: Fit) -> str:
        return f"{fit.streams_per_node:,} (by {fit.limited_by})"

    rate, others = plan.demand.stream_rate, plan.unbounded_nodes
    rows = [
        [f"Streams per node at {rate:g} tokens/s", per_node(plan.ring), per_node(plan.unbounded)],
        [
            f"Nodes for {_some(plan.streams, 'stream')}",
            f"{plan.nodes:,}" if plan.ring.streams_per_node else "none will do",
            f"{others:,}" if others else "none will do",
        ],
    ]
    if (costs := plan.costs) is None:
        return rows

    def money(value: float | None) -> str:
        return NONE if value is None else format_money(value, costs.currency)

    months = costs.payback_months
    payback = "at once" if months == 0 else f"{months or 0:,.1f} months"
    if months is None:
        payback = NONE if others is None else "never"
    return [
        *rows,
        ["Yearly cost", money(costs.yearly), money(costs.unbounded_yearly)],
        ["Yearly saving", money(costs.yearly_saving), ""],
        ["Yearly saving per node", money(costs.yearly_saving_per_node), ""],
        [f"Payback of {money(costs.up_front)}", payback, ""],
    ]


def simulation_text(
    node: Node, nodes: int, arrivals: list[Arrival], outcomes: Mapping[Policy, Outcome]
) -> str:
    def row(name: str, figure: Callable[[Outcome], str]) -> list[str]:
        return [name, *map(figure, outcomes.values())]

    def percentiles(name: str, field: str) -> Rows:
        found = [getattr(outcome, field) or {} for outcome in outcomes.values()]
        return [
            [f"{name}, {rank}", *(duration(times.get(rank)) for times in found)]
            for rank in max(found, key=len)
        ]

    prompts = sum(arrival.prompt_tokens for arrival in arrivals) / len(arrivals)
    outputs = sum(arrival.output_tokens for arrival in arrivals) / len(arrivals)
    workload = (
        f"{_some(len(arrivals), 'request')} in {arrivals[-1].time:,.1f} s on "
        f"{_some(nodes, 'node')}; on average {prompts:,.0f} tokens in and {outputs:,.0f} out"
    )
    figures = [
        ["estimates" * node.hardware.is_gpu, *outcomes],
        row("Completed", lambda o: f"{o.completed:,}"),
        row("Refused, too long", lambda o: f"{o.refused_too_long:,}"),
        row("Refused, queue full", lambda o: f"{o.refused_overloaded:,}"),
        row("Preemptions", lambda o: f"{o.preemptions:,}"),
        row("Tokens evicted", lambda o: f"{o.evicted_tokens:,}"),
        row("Memory wasted", lambda o: f"{o.waste:.1%}"),
        row("Peak use of a pool", lambda o: f"{o.peak_pool_use:.0%}"),
        row("Output tokens a second", lambda o: f"{o.output_tokens_per_second:,.0f}"),
        *percentiles("Queueing", "queue_ms"),
        *percentiles("First token", "first_token_ms"),
        *percentiles("Time per token", "per_token_ms"),
        *percentiles("Whole request", "total_ms"),
    ]
    about = _table([*_node_rows(node), ["Workload", workload]], "<")
    return "\n\n".join([about, _table(figures, ">"), _list(simulation_assumptions(node))])


def simulation_assumptions(node: Node) -> list[str]:
    return [
        *node_assumptions(node),
        f"Contiguous allocation reserves {node.capacity.max_model_len:,} tokens for every request. "
        f"With rings, a request takes a window of {node.ring().window:,} if that is less than its "
        "pages or it is too long for them.",
        "Each request goes to the server with the fewest unfinished ones. Refused requests are "
        "not sent again, and times leave them out.",
    ]


def size(num_bytes: float) -> str:
    power = min(4, max(1, (int(num_bytes).bit_length() - 1) // 10))
    return f"{num_bytes / 1024**power:,.1f} {'KMGT'[power - 1]}iB"


def duration(ms: float | None) -> str:
    if ms is None:
        return NONE
    return f"{ms / 1000:,.1f} s" if ms >= 1000 else f"{ms:.1f} ms"


def _findings(plan: Plan) -> list[str]:
    length, saved = plan.demand.stream_length, plan.reserved_saving
    reserved = f"{_percent(saved)} less" if saved >= 0 else f"{1 - saved:,.1f} times as much"
    lines = [
        f"A {plan.attended:,}-token ring saves {_percent(plan.attended_saving)} at {length:,} "
        f"tokens. With its slack and pins, it reserves {reserved} memory at that length."
    ]
    streams, alone = plan.streams_on_node, plan.out_of_memory_at(1)
    if alone is None:
        return [*lines, "This model's own sliding window keeps any cache from growing further."]
    crowd = f", and at {plan.out_of_memory_at(streams):,} with {streams:,}" if streams > 1 else ""
    return [
        *lines,
        f"An unbounded cache runs out of memory at {alone:,} tokens with one stream on a "
        f"node{crowd}.",
    ]


def _truncation_findings(plan: Plan) -> list[str]:
    if (cut := plan.truncation) is None:
        return []
    line = (
        f"Truncating and recomputing the history for each reply takes in "
        f"{cut.prefill_tokens_per_second:,.0f} tokens a second per stream, against a ring's "
        f"{plan.prefill_rate:,.0f}. "
    )
    if cut.nodes is None:
        return [line + "A node cannot keep up with one such stream."]
    line += (
        f"A node then serves {_some(cut.streams_per_node, 'stream')}, and the fleet needs "
        f"{_some(cut.nodes, 'node')}"
    )
    if plan.costs and (saving := cut.yearly_saving):
        amount = format_money(abs(saving), plan.costs.currency)
        line += f", which costs {amount} a year {'more' if saving > 0 else 'less'} than rings"
    return [line + "."]


def _node_rows(node: Node) -> Rows:
    hardware, formats = node.hardware, node.formats
    devices = f"{hardware.name}, reading {hardware.bandwidth / 1e9:,.1f} GB/s"
    if hardware.is_gpu:
        devices = (
            f"{node.devices} x {hardware.name} on {hardware.interconnect}: "
            f"{_some(node.servers, 'server')} with --tensor-parallel-size {node.tensor_size}"
        )
        devices += f" and {node.pipeline_size} stages" * (node.pipeline_size > 1)
    weights = node.setup.weights()
    model = f"{node.setup.config.model}, {size(weights.total_bytes)} of {formats.weights} weights"
    if (counts := weights.parameters).experts:
        model += f"; {counts.total_active / 1e9:,.1f}B of {counts.total / 1e9:,.1f}B active"
    return [
        ["Model", model],
        ["Node", devices],
        ["Pool", f"{size(node.pool_bytes)} of {formats.cache_dtype} cache on a node"],
    ]


def _table(rows: Rows, align: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "   ".join(
            f"{cell:{align if index else '<'}{widths[index]}}" for index, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )


def _list(lines: list[str]) -> str:
    items = (
        textwrap.fill(f"- {line}", WIDTH, subsequent_indent="  ", break_on_hyphens=False)
        for line in lines
    )
    return "\n".join(["Assumptions", *items])


def _percent(share: float) -> str:
    """Never 100%, which rounding would claim for a long stream."""
    return f"{min(share, 0.9999):.2%}" if share > 0.99 else f"{share:.0%}"


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
