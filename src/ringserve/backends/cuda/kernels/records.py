"""The columns of the int32 records through which the host and the kernels describe a step.

Positions stay on the host, where they have 64 bits: here a segment's keys and a chunk's tokens are
counted from 0. An address counts words from the start of the step's inputs. The names are plain
globals because Triton's cache notices a change in nothing else.
"""

from triton.language import constexpr

from ringserve.request import MAX_LOGPROBS

# One token of the step, in one layer group.
TOKEN_SLOT = constexpr(0)  # -1 in padding
TOKEN_ROPE_ROW = constexpr(1)  # the address of its angles, divided by the rotary size
TOKEN_SIZE = constexpr(2)

# The chunk's token j sees key k if 0 <= k < KEYS and OLDEST + j <= k <= NEWEST + j.
SEGMENT_KEYS = constexpr(0)
SEGMENT_OLDEST = constexpr(1)
SEGMENT_NEWEST = constexpr(2)
SEGMENT_REACH = constexpr(3)  # from key 0 to where token 0 is rotated, for a layer's own window
SEGMENT_MOVES = constexpr(4)
SEGMENT_ROPE_ROW = constexpr(5)
SEGMENT_TABLE = constexpr(6)  # the address of its blocks
SEGMENT_SLOTS = constexpr(7)  # in all its blocks
SEGMENT_INDEX = constexpr(8)  # of key 0, below SLOTS
SEGMENT_SIZE = constexpr(9)

# The work of one attention program for each KV head: consecutive tokens of a chunk.
TILE_TOKENS = constexpr(0)  # 0 in padding
TILE_ROW = constexpr(1)  # of the first, in the step
TILE_FIRST = constexpr(2)  # its index in the chunk
TILE_SEGMENT = constexpr(3)  # the address of the chunk's first segment
TILE_SEGMENTS = constexpr(4)
TILE_SPLIT = constexpr(5)  # the program takes every SPLITS-th run of keys
TILE_SPLITS = constexpr(6)
TILE_PARTIAL = constexpr(7)  # where its result goes if SPLITS > 1
TILE_SIZE = constexpr(8)

# One token of a short chunk, whose partial results may have to be merged.
MERGE_SPLITS = constexpr(0)  # their number: 0 in padding, and 1 if there is nothing to merge
MERGE_PARTIAL = constexpr(1)  # the first of them
MERGE_PLACE = constexpr(2)  # in its tile
MERGE_ROW = constexpr(3)  # in the step
MERGE_SIZE = constexpr(4)

# One run of a segment's keys, as the last token of a probing chunk saw them.
PROBE_ROW = constexpr(0)
PROBE_LAST = constexpr(1)  # the token's index in the chunk
PROBE_SEGMENT = constexpr(2)
PROBE_KEY = constexpr(3)
PROBE_MASS = constexpr(4)  # where the segment's key 0 is in the result
PROBE_SIZE = constexpr(5)

# A StateRun.
RUN_TOKENS = constexpr(0)  # 0 in padding
RUN_ROW = constexpr(1)  # of the first, in the step
RUN_LOG_ROW = constexpr(2)  # and in the log
RUN_LAG = constexpr(3)
RUN_ADVANCE = constexpr(4)
RUN_TABLE = constexpr(5)  # the address of its blocks
RUN_SIZE = constexpr(6)

# A LogitsRequest and its SamplingMetadata.
REQUEST_ROW = constexpr(0)
REQUEST_KIND = constexpr(1)  # 0 in padding, or SCORE or SAMPLE
REQUEST_TARGET = constexpr(2)
REQUEST_LOGPROBS = constexpr(3)  # -1 for none
SAMPLING_ALLOWED = constexpr(4)  # the mask's address, or 0
SAMPLING_BIASES = constexpr(5)  # the address of distinct ids, which their float32 values follow
SAMPLING_NUM_BIASES = constexpr(6)
SAMPLING_SEEN = constexpr(7)  # the address of ids, which their counts follow
SAMPLING_NUM_SEEN = constexpr(8)
SAMPLING_TOP_K = constexpr(9)
SAMPLING_REPETITION = constexpr(10)  # float32 from here on
SAMPLING_FREQUENCY = constexpr(11)
SAMPLING_PRESENCE = constexpr(12)
SAMPLING_TEMPERATURE = constexpr(13)
SAMPLING_MIN_P = constexpr(14)
SAMPLING_TOP_P = constexpr(15)
SAMPLING_UNIFORM = constexpr(16)  # float64
REQUEST_SIZE = constexpr(18)
SCORE = constexpr(1)
SAMPLE = constexpr(2)

# A ScoredToken, which the device writes.
RESULT_TOKEN = constexpr(0)
RESULT_LOGPROB = constexpr(1)  # float32
RESULT_RANK = constexpr(2)
RESULT_TOP_IDS = constexpr(3)
RESULT_TOP_LOGPROBS = constexpr(3 + MAX_LOGPROBS)  # float32
RESULT_SIZE = constexpr(3 + 2 * MAX_LOGPROBS)
