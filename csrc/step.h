// One step's inputs and outputs, as flat arrays that the caller owns. ringserve/step.py and
// ringserve/backends/protocol.py say what the fields mean.
#pragma once

#include <span>
#include <vector>

#include "common.h"

namespace ringserve {

struct Chunk {
  int64_t first_row, num_tokens, position, first_segment, num_segments, probe;
};

struct Segment {
  int64_t start, end, offset, near, far, query_position, query_moves;
  int64_t first_block, num_blocks, rope_row;
};

struct GroupBatch {
  std::span<const int64_t> slots;
  std::span<const Chunk> chunks;
  std::span<const Segment> segments;
  std::span<const int32_t> blocks;
  std::span<const float> rope;
  int64_t rotary_size;
};

struct StateRun {
  int64_t first_row, num_tokens, position, lag, advance, first_block;
};

// A LogitsRequest with its SamplingMetadata. Written by ringserve/backends/cpu/logits_requests.py.
struct LogitsRequest {
  int64_t row, target;
  int64_t num_top;       // -1: no scores
  int64_t first_result;  // the token's place in the results; the likeliest follow it
  int64_t samples, top_k;
  int64_t first_allowed_word, num_allowed_words;  // -1 words: everything is allowed
  int64_t first_bias, num_biases, first_seen, num_seen;
  double repetition_penalty, frequency_penalty, presence_penalty;
  double temperature, min_p, top_p, uniform;
};

struct Step {
  // With async scheduling, the id ~i is a placeholder for previous_ids[i].
  std::span<const int32_t> token_ids;
  std::span<const int32_t> previous_ids;  // the result_ids of the step before
  std::vector<GroupBatch> groups;
  std::span<const StateRun> state_runs;
  std::span<const int32_t> state_blocks;
  std::span<const LogitsRequest> logits_requests;
  // The arrays of all requests' sampling metadata, concatenated.
  std::span<const uint32_t> allowed;
  std::span<const int32_t> bias_ids;
  std::span<const float> bias_values;
  std::span<const int32_t> seen_ids, seen_counts;

  std::span<int32_t> result_ids;
  std::span<float> result_logprobs;
  std::span<int32_t> ranks;
  std::span<float> attention;  // each probe's attention per key, concatenated; zero on entry

  // Sampling that failed gave -1. That sequence is about to end, so token 0 can take its place.
  int32_t token(int row) const {
    const int32_t id = token_ids[row];
    return id >= 0 ? id : previous_ids[~id] < 0 ? 0 : previous_ids[~id];
  }
};

// The bounds that `validate` checks a step against.
struct StepLimits {
  int max_tokens, max_logits_requests;
  int embedding_rows, vocab_size;  // 0 in a plan that does not embed, or does not sample
  int num_groups, num_blocks, block_size;
  int64_t state_blocks, max_lag;  // 0 in a plan without recurrent layers
  std::vector<int> head_sizes;    // for each layer group
};

// Throws std::invalid_argument unless every index in the step stays inside its array.
void validate(const Step& step, const StepLimits& limits);

// The number of keys that a probe of this chunk reports.
int64_t count_keys(const GroupBatch& group, const Chunk& chunk);

struct PositionRange {
  int64_t first, end;
};

// The positions of a segment that a chunk's token sees. Both bounds grow with the token or stay
// the same, so the first and the last token of a run bound all those between.
RINGSERVE_SHARED PositionRange visible_positions(const Chunk& chunk, const Segment& segment,
                                                 int token, int64_t window) {
  const int64_t position = chunk.position + token;
  const int64_t query = segment.query_position + (segment.query_moves ? token : 0);
  PositionRange range{position - segment.far + 1, position - segment.near + 1};
  if (range.first < segment.start) range.first = segment.start;
  if (window > 0 && range.first <= query - window) range.first = query - window + 1;
  if (range.end > segment.end) range.end = segment.end;
  return range;
}

}  // namespace ringserve
