"""The error of `ringserve plan` on this machine, given the bandwidth measured in the same run.

    python benchmarks/plan_accuracy.py [MODEL ...] [--quantization int8] [--kv-cache-dtype int8]

Exits with 1 if the time per token misses the bound for any model.
"""

import argparse
import asyncio
import sys

from ringserve.config import EngineConfig
from ringserve.frontend.engine import Engine
from ringserve.measure.speed import Speed, measure_speed
from ringserve.measure.workload import Sizes
from ringserve.planner.node import Node, NodeSetup
from ringserve.planner.plan import Demand, Plan
from ringserve.planner.simulator import simulate
from ringserve.planner.workload import Arrival

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
BOUND = 0.15


def planned_seconds(engine: Engine, sizes: Sizes, speed: Speed) -> float:
    assert speed.read_bytes_per_second is not None
    setup = NodeSetup(
        config=engine.config,
        shape=engine.runner.model_config,
        hardware="this",
        memory_bandwidth=speed.read_bytes_per_second / 1e9,
    )
    node = Node(setup)
    plan = Plan(node, Demand())
    if speed.work == "decode":
        return plan.ring.decode_ms / 1000
    if speed.work == "append":
        return sizes.prefill_tokens / plan.prefill_tokens_per_second
    batch = [Arrival(0, sizes.input_len, sizes.output_len)] * sizes.batch_size
    outcome = simulate(node, batch, "paged")
    return sizes.tokens("batch") / outcome.output_tokens_per_second


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--quantization")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--others", action="store_true", help="also an append, and the simulator on a batch"
    )
    args = parser.parse_args()
    works = ("decode", "append", "batch") if args.others else ("decode",)
    worst = 0.0
    print(f"{'model':24}{'work':32}{'GB/s':>6}{'measured ms':>13}{'planned ms':>12}{'error':>8}")
    for model in args.models:
        config = EngineConfig(
            model=model,
            backend="cpu",
            quantization=args.quantization,
            kv_cache_dtype=args.kv_cache_dtype,
            use_tqdm_on_load=False,
        )
        engine = Engine(config)
        sizes = Sizes(
            depth=engine.default_window + config.attention_sinks,
            decode_tokens=16,
            prefill_tokens=256,
            batch_size=16,
            input_len=32,
            output_len=16,
        )
        try:
            speeds = asyncio.run(measure_speed(engine, sizes, works, args.rounds, lambda _: None))
        finally:
            engine.close()
        for speed in speeds:
            planned = planned_seconds(engine, sizes, speed)
            error = planned / speed.seconds - 1
            worst = max(worst, abs(error) * (speed.work == "decode"))
            print(
                f"{model.rpartition('/')[2]:24}{speed.title:32}"
                f"{(speed.read_bytes_per_second or 0) / 1e9:6.1f}{1000 * speed.seconds:13.2f}"
                f"{1000 * planned:12.2f}{error:+8.1%}",
                flush=True,
            )
    print(f"The worst error in time per token is {worst:.1%}; the bound is {BOUND:.0%}.")
    return int(worst > BOUND)


if __name__ == "__main__":
    sys.exit(main())
