"""A tiny random Llama on a backend, without a checkpoint, an engine or Transformers."""

import zlib
from array import array

import numpy as np

from benchmarks.gpu.models import LLAMA, model_of
from ringserve.backends.protocol import BackendOptions
from ringserve.execution.inputs import prepare_inputs
from ringserve.execution.rope_table import RopeTable
from ringserve.models.loader import load_decoder
from ringserve.models.sharding import cache_layout
from ringserve.step import Chunk, LogitsRequest, SamplingMetadata, Segment, Step
from tests.backends.rig import normal

SETTINGS = LLAMA | {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 96}
SETTINGS |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
MODEL = model_of(SETTINGS)
LAYOUT = cache_layout(MODEL, 16, "float16")
OPTIONS = BackendOptions(
    dtype="float16",
    quantization=None,
    threads=1,
    max_tokens=48,
    max_logits_requests=8,
    max_sequences=8,
)
BLOCKS_EACH = 4


class RandomWeights:
    def read(self, name, *shape, **_):
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        return normal(rng, *shape, scale=1 if len(shape) == 1 else 1.5 * shape[1] ** -0.5)

    matrix = read

    def cache_scales(self, attention):
        return 1.0, 1.0


class Tiny:
    """Sequence n has blocks of its own, from n * BLOCKS_EACH on."""

    def __init__(self, backend, profile=False):
        self.backend = backend
        self.lengths = [0] * OPTIONS.max_sequences
        forward = load_decoder(MODEL, RandomWeights(), backend, progress=False).forward
        self.pool_bytes = backend.measure_pool(LAYOUT, forward) if profile else None
        self.num_blocks = (self.pool_bytes or 0) // LAYOUT.block_bytes or 8 * BLOCKS_EACH
        backend.allocate_cache(LAYOUT, self.num_blocks)
        backend.compile(forward)

    def batch(self, *runs, sampling=None, probe=False):
        """The n-th run of token ids continues sequence n, and ends with a draw."""
        step, row = Step(), -1
        for number, ids in enumerate(runs):
            start, row = self.lengths[number], row + len(ids)
            self.lengths[number] += len(ids)
            blocks = array("i", range(number * BLOCKS_EACH, (number + 1) * BLOCKS_EACH))
            segment = Segment(blocks, 0, start + len(ids), start)
            step.chunks.append(Chunk(ids, start, [[segment]], probe=probe))
            step.logits_requests.append(
                LogitsRequest(row, sampling or SamplingMetadata(), logprobs=0)
            )
        return prepare_inputs(step, [RopeTable(MODEL.groups[0].rope)], LAYOUT.block_size)

    def run(self, *runs, **options):
        return self.backend.run(self.batch(*runs, **options)).tokens


def assert_same(actual, expected):
    assert [token.token_id for token in actual] == [token.token_id for token in expected]
    errors = [abs(a.logprob - b.logprob) for a, b in zip(actual, expected, strict=True)]
    assert max(errors) < 0.03
