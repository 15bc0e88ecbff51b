"""`ringserve plan`: the plan, a simulation, or the web page, from a model's config alone."""

import argparse
import json
import sys
from dataclasses import asdict, fields
from typing import Any

from ringserve.cli.plan_flags import ENGINE_FLAGS, add_plan_flags, check_mode
from ringserve.config import EngineConfig
from ringserve.errors import StartupError
from ringserve.planner import report
from ringserve.planner.costs import Prices
from ringserve.planner.money import parse_amount
from ringserve.planner.node import Node, NodeSetup, plan_node
from ringserve.planner.plan import MAX_STREAMS, Demand, Plan, describe_node
from ringserve.planner.shape import BUILT_IN, find_shape
from ringserve.planner.simulator import POLICIES, simulate
from ringserve.planner.trace import read_trace
from ringserve.planner.workload import Arrival, synthetic
from ringserve.progress import progress_bar

DEFAULT_SHAPE = "smollm2-360m"  # of the model that `serve` runs by default

add_arguments = add_plan_flags


def run(args: argparse.Namespace) -> int:
    mode = check_mode(args)
    if mode == "web":
        return _serve_page(args)
    arrivals = _arrivals(args) if mode == "simulate" else []
    node = plan_node(_setup(args, args.model or DEFAULT_SHAPE))
    if arrivals:
        print(_simulation(args, node, arrivals))
        return 0
    if args.recall_memory_bytes and not args.recall:
        raise StartupError("--recall-memory-bytes needs --recall.")
    plan = Plan(node, Demand(**_given(args, Demand)), _prices(args))
    print(json.dumps(plan.as_json(), indent=2) if args.json else report.plan_text(plan))
    return 0


def _given(args: argparse.Namespace, kind: type) -> dict[str, Any]:
    """The flags that were set, of those that are named like fields of a dataclass."""
    values = {field.name: getattr(args, field.name, None) for field in fields(kind)}
    return {name: value for name, value in values.items() if value is not None}


def _setup(args: argparse.Namespace, model: str, **defaults: Any) -> NodeSetup:
    flags = {
        name: value for name, value in _given(args, EngineConfig).items() if name in ENGINE_FLAGS
    }
    config = EngineConfig(model=model, **defaults | flags)
    return NodeSetup(
        config=config, shape=find_shape(model, config.revision), **_given(args, NodeSetup)
    )


def _prices(args: argparse.Namespace) -> Prices | None:
    given = _given(args, Prices)
    if given and args.node_price is None:
        raise StartupError(f"--{next(iter(given)).replace('_', '-')} needs --node-price.")
    for name in given.keys() & {"node_price", "running_cost", "switching_cost"}:
        given[name] = parse_amount(given[name])
    return Prices(**given) if given else None


def _arrivals(args: argparse.Namespace) -> list[Arrival]:
    if args.trace is None:
        nodes = args.nodes or 1
        return synthetic(
            args.num_prompts or max(200, 20 * nodes),
            args.request_rate or 2 * nodes,
            args.input_len or 2000,
            args.output_len or 200,
            args.seed or 0,
        )
    trace = read_trace(args.trace, args.num_prompts)
    if trace.skipped:
        print(
            f"Note: skipped rows with no prompt or no output: {trace.skipped:,}.", file=sys.stderr
        )
    return trace.arrivals


def _simulation(args: argparse.Namespace, node: Node, arrivals: list[Arrival]) -> str:
    nodes, assumptions = args.nodes or 1, report.simulation_assumptions(node)
    with progress_bar("Simulating", len(POLICIES) * len(arrivals)) as advance:
        outcomes = {policy: simulate(node, arrivals, policy, nodes, advance) for policy in POLICIES}
    if not args.json:
        return report.simulation_text(node, nodes, arrivals, outcomes)
    result = {
        **describe_node(node),
        "nodes": nodes,
        "requests": len(arrivals),
        "policies": {policy: asdict(outcome) for policy, outcome in outcomes.items()},
        "assumptions": assumptions,
    }
    return json.dumps(result, indent=2)


def _serve_page(args: argparse.Namespace) -> int:
    # Imported late, so that a plan does not wait for the server's packages.
    from ringserve.server.console.routes import (
        MAX_DRAWN_WINDOW,
        OWN_MODEL,
        Controls,
        Planner,
        serve_planner,
    )
    from ringserve.server.http.listener import Listener

    if max(args.window or 0, args.attention_sinks or 0) > MAX_DRAWN_WINDOW:
        raise StartupError(f"The page draws a window or sinks of at most {MAX_DRAWN_WINDOW:,}.")
    setup = _setup(args, args.model or Controls().model, max_streams=MAX_STREAMS)
    start = {name: getattr(args, name) for name in Controls.model_fields}
    start["model"] = setup.config.model if setup.config.model in BUILT_IN else OWN_MODEL
    start["hardware"] = setup.hardware_name() if args.model else args.hardware
    terms = {name: getattr(args, name) for name in ("lifetime_years", "currency")}
    terms["switching_cost"] = args.switching_cost and parse_amount(args.switching_cost)
    planner = Planner(
        setup,
        Controls(**{name: value for name, value in start.items() if value is not None}),
        Demand(**_given(args, Demand)),
        {name: value for name, value in terms.items() if value is not None},
    )
    listener = Listener(args.host or "127.0.0.1", 8000 if args.port is None else args.port, None)
    ready = f"Serving the planner at {listener.url}"
    serve_planner(planner, listener, lambda: print(ready, file=sys.stderr, flush=True))
    return 0
