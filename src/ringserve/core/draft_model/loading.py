"""Finds the draft model, and checks that it can draft for the target."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ringserve.backends import resolve_backend
from ringserve.config import EngineConfig
from ringserve.core.draft_model.caches import BLOCK_SIZE, MAX_SEQUENCES, MAX_STEP_TOKENS
from ringserve.core.speculation import DraftModelConfig, parse_speculation
from ringserve.errors import StartupError
from ringserve.execution.worker import Checkpoint
from ringserve.text.files import read_vocabulary


@contextmanager
def naming_the_draft() -> Iterator[None]:
    """Errors about a model name the target's flags, so say which model is meant."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"For the draft model of --speculative-config: {error}") from None


def find_draft_model(config: EngineConfig) -> tuple[EngineConfig, DraftModelConfig] | None:
    """Work out its own flags. No weights are loaded, so a wrong draft is refused quickly."""
    draft = parse_speculation(config.speculative_config)
    if not isinstance(draft, DraftModelConfig):
        return None
    ranks = draft.draft_tensor_parallel_size
    if ranks > 1 and (
        ranks != config.tensor_parallel_size or config.distributed_executor_backend == "ray"
    ):
        raise StartupError(
            "In --speculative-config, draft_tensor_parallel_size must be 1 or, without Ray, the "
            "same as --tensor-parallel-size."
        )
    own = EngineConfig(
        model=draft.model,
        revision=draft.revision,
        download_dir=config.download_dir,
        load_format=config.load_format,
        generation_config="vllm",
        backend=config.backend,
        threads=config.threads,
        dtype=config.dtype,
        quantization=None if draft.quantization in ("auto", "none") else draft.quantization,
        kv_cache_dtype=draft.kv_cache_dtype or config.kv_cache_dtype,
        enforce_eager=config.enforce_eager if draft.enforce_eager is None else draft.enforce_eager,
        attention_backend=draft.attention_backend or config.attention_backend,
        tensor_parallel_size=ranks,
        block_size=BLOCK_SIZE,
        max_num_seqs=MAX_SEQUENCES,
        max_num_batched_tokens=MAX_STEP_TOKENS,
        speculative_config=config.speculative_config,  # a recurrent state must log the guesses
        step_timeout=config.step_timeout,
        use_tqdm_on_load=config.use_tqdm_on_load,
    )
    with naming_the_draft():
        checkpoint = Checkpoint.open(own)
    _check_vocabulary(checkpoint, Checkpoint.open(config))
    # The draft's rounding changes no token of the output, and int8 halves its time on a CPU.
    is_unquantized = checkpoint.formats.weights == checkpoint.formats.dtype
    if draft.quantization == "auto" and is_unquantized and resolve_backend(own.backend) == "cpu":
        own = replace(own, quantization="int8")
    return own, draft


def _check_vocabulary(draft: Checkpoint, target: Checkpoint) -> None:
    if draft.model.vocab_size != target.model.vocab_size:
        difference = f"{draft.model.vocab_size:,} tokens against {target.model.vocab_size:,}"
    elif _tokenizers_differ(draft.folder, target.folder):
        difference = "their tokenizers give the same ids to different tokens"
    else:
        return
    raise StartupError(
        f"The draft model of --speculative-config has another vocabulary than the target: "
        f"{difference}. Choose a smaller model of the target's family."
    )


def _tokenizers_differ(first: Path, second: Path) -> bool:
    """A checkpoint may come without a tokenizer, and then only the sizes can be compared."""
    ours, theirs = read_vocabulary(first), read_vocabulary(second)
    return bool(ours and theirs) and ours != theirs
