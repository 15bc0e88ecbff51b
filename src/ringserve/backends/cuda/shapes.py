"""The sizes to which steps are padded."""

from collections.abc import Sequence
from dataclasses import dataclass

from ringserve.backends.cuda.kernels.launch import ceil_div, power_of_two
from ringserve.backends.protocol import BackendOptions

# A chunk of up to this many tokens goes through the decode kernel. A draft or a short append has
# too few rows to fill the GPU unless its keys are split over several programs.
SHORT_CHUNK = 32
_LARGEST_GRAPH = 512  # tokens; above it, launching takes less time than the work launched


@dataclass(frozen=True, slots=True)
class BatchShape:
    """All that a step's launches depend on. Every rank of a step finds the same."""

    tokens: int
    short_tokens: int  # those of short chunks
    logits_requests: int
    rotary: tuple[int, ...]  # each layer group's rotary size
    prefill: bool  # it has a chunk that is not short
    probes: bool


class BatchShapes:
    def __init__(self, options: BackendOptions) -> None:
        self._options = options
        decode_batch = min(max(options.max_sequences, SHORT_CHUNK), _LARGEST_GRAPH)
        self._max_graph_tokens = _padded(decode_batch, options.max_tokens)

    def fit(
        self,
        chunks: Sequence[int],
        logits_requests: int,
        rotary: tuple[int, ...],
        probes: bool = False,
    ) -> BatchShape:
        """The shape for chunks of these lengths."""
        options, total = self._options, sum(chunks)
        if total > options.max_tokens or logits_requests > options.max_logits_requests:
            raise ValueError(
                "the step has more tokens or logits requests than the backend was made for"
            )
        tokens = _padded(total, options.max_tokens)
        short = sum(length for length in chunks if length <= SHORT_CHUNK)
        if (
            short == total and tokens <= self._max_graph_tokens
        ):  # each size then needs only one graph
            return BatchShape(
                tokens, tokens, min(tokens, options.max_logits_requests), rotary, False, probes
            )
        # Coarsely, so that steps beside a long prompt keep finding the same recording.
        short_tokens = min(tokens, power_of_two(short, 16))
        logits_requests = min(options.max_logits_requests, power_of_two(logits_requests, 16))
        return BatchShape(tokens, short_tokens, logits_requests, rotary, short < total, probes)

    def is_decode(self, shape: BatchShape) -> bool:
        """Whether steps of this shape are worth a CUDA graph."""
        return shape.tokens <= self._max_graph_tokens and not shape.prefill and not shape.probes

    def largest(self, rotary: tuple[int, ...]) -> BatchShape:
        tokens = self._options.max_tokens
        return BatchShape(tokens, tokens, self._options.max_logits_requests, rotary, True, True)

    def for_warming_up(self, rotary: tuple[int, ...]) -> list[BatchShape]:
        """Between them they need every buffer, every compiled kernel and every graph."""
        counts = range(max(self._max_graph_tokens, min(64, self._options.max_tokens)), 0, -1)
        limit = self._options.max_logits_requests
        shapes = (self.fit([1] * count, min(count, limit), rotary) for count in counts)
        return [self.largest(rotary), *dict.fromkeys(shapes)]


def _padded(count: int, limit: int) -> int:
    step = 16 if count <= 256 else 64
    return min(limit, power_of_two(max(count, 1)) if count < 16 else ceil_div(count, step) * step)
