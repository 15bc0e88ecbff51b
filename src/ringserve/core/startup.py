"""From the operator's flags and a loaded model to the parts of the core."""

from pathlib import Path

from ringserve.backends import resolve_backend
from ringserve.config import BLOCK_SIZES, EngineConfig
from ringserve.core.capacity import Capacity
from ringserve.core.draft_model.proposer import DraftModelProposer
from ringserve.core.messages import Ready
from ringserve.core.speculation import parse_speculation
from ringserve.errors import RequestError, StartupError
from ringserve.execution.runner import Runner
from ringserve.models.checkpoint import resolve_model
from ringserve.request import MAX_LOGPROBS, check_count
from ringserve.scheduling.pool import BlockPool
from ringserve.scheduling.prefixes import PrefixCache
from ringserve.scheduling.ring import RingShape
from ringserve.scheduling.scheduled import CPU_PREFILL_QUANTUM, GPU_PREFILL_QUANTUM
from ringserve.scheduling.scheduler import Limits, Scheduler
from ringserve.step import UNBOUNDED
from ringserve.text.grammar import GrammarCompiler
from ringserve.text.tokenizer import Tokenizer


def check_config(config: EngineConfig) -> None:
    lowest = {
        **{"max_num_seqs": 1, "max_num_batched_tokens": 1, "max_num_queued_reqs": 1},
        **{"kv_cache_memory_bytes": 1, "max_model_len": 2, "threads": 1, "window": 1},
        **{"attention_sinks": 0, "max_streams": 0},
    }
    try:
        for name, low in lowest.items():
            check_count("--" + name.replace("_", "-"), getattr(config, name), low)
    except RequestError as error:
        raise StartupError(str(error)) from None
    parse_speculation(config.speculative_config)
    for name in ("target_token_time_ms", "step_timeout"):
        if (value := getattr(config, name)) is not None and not value > 0:
            raise StartupError(f"--{name.replace('_', '-')} must be above 0.")
    if config.scheduling_policy not in ("fcfs", "priority"):
        raise StartupError("--scheduling-policy must be fcfs or priority.")
    if config.max_logprobs > MAX_LOGPROBS and resolve_backend(config.backend) == "cuda":
        raise StartupError(f"--max-logprobs may be at most {MAX_LOGPROBS} on a GPU.")
    if config.block_size not in BLOCK_SIZES:
        raise StartupError(f"--block-size must be one of {', '.join(map(str, BLOCK_SIZES))}.")


def plan_memory(config: EngineConfig, runner: Runner, proposer: DraftModelProposer | None) -> Ready:
    """Size the pool of blocks and allocate it."""
    model, folder = runner.model_config, runner.folder
    if config.tokenizer or config.tokenizer_revision:
        name, revision = config.tokenizer or config.model, config.tokenizer_revision
        folder = resolve_model(
            name, revision, weights=False, progress=False, download_dir=config.download_dir
        )
    free_bytes, description = runner.pool_bytes(), runner.description
    if proposer is not None:
        description += f"; {proposer.description}"
        if not proposer.runner.on_gpu and not runner.on_gpu:  # a GPU measures what is taken
            free_bytes -= proposer.memory_bytes
    capacity = Capacity(
        config=config,
        layout=runner.layout,
        rank_block_bytes=runner.rank_block_bytes,
        trained_context=model.max_positions,
    ).planned(free_bytes, on_gpu=runner.on_gpu)
    for flag, window in (("--window", config.window), ("--roll-context", int(config.roll_context))):
        try:
            if window:
                capacity.check(RingShape(window=window, sinks=config.attention_sinks))
        except RequestError as error:
            raise StartupError(f"{flag} cannot be served. {error}") from None
    runner.allocate(capacity.num_blocks)
    folders = str(runner.folder), str(folder)
    formats, defaults = (runner.weight_format, runner.backend), runner.sampling_defaults
    fell_back = runner.fell_back or (proposer is not None and proposer.runner.fell_back)
    return Ready(*folders, description, model.vocab_size, defaults, capacity, *formats, fell_back)


def load_text(
    ready: Ready, config: EngineConfig, runner: Runner
) -> tuple[Tokenizer, frozenset[int], GrammarCompiler]:
    """Stop strings and grammars decide which tokens are sampled, so the core needs a tokenizer."""
    tokenizer = Tokenizer.load(Path(ready.tokenizer_folder), config.chat_template)
    stops = {*runner.stop_token_ids, tokenizer.eos_token_id}
    stop_token_ids = frozenset(t for t in stops if t is not None and t < ready.vocab_size)
    return tokenizer, stop_token_ids, GrammarCompiler(tokenizer, ready.vocab_size, stop_token_ids)


def make_scheduler(capacity: Capacity, runner: Runner) -> Scheduler:
    config = capacity.config
    prefixes = PrefixCache(config.prefix_cache_ttl)  # sockets use it even without the flag
    limits = Limits(
        max_num_seqs=config.max_num_seqs,
        max_tokens=config.max_num_batched_tokens,
        max_logits_requests=runner.max_logits_requests,
        reservable_blocks=capacity.reservable_blocks,
        long_rope_after=runner.model_config.long_rope_threshold or UNBOUNDED,
        prefill_quantum=GPU_PREFILL_QUANTUM if runner.on_gpu else CPU_PREFILL_QUANTUM,
        stages=runner.depth,
    )
    return Scheduler(BlockPool(capacity.num_blocks, prefixes), limits)
