#include "step.h"

#include <algorithm>

namespace ringserve {
namespace {

// Any sum of two positions and one distance fits in 64 bits.
constexpr int64_t kMaxPosition = int64_t{1} << 60;
constexpr int64_t kMaxDistance = int64_t{1} << 62;

bool within(int64_t value, int64_t limit) { return -limit <= value && value <= limit; }

bool is_slice(int64_t first, int64_t count, size_t size) {
  return first >= 0 && count >= 0 && first <= int64_t(size) && count <= int64_t(size) - first;
}

template <class T>
bool all_below(std::span<const T> values, int64_t limit) {
  return std::ranges::all_of(values, [limit](T value) { return 0 <= value && value < limit; });
}

void validate_segment(const GroupBatch& group, const Chunk& chunk, const Segment& segment,
                      size_t rope_rows, const StepLimits& limits) {
  require(within(segment.start, kMaxPosition) && within(segment.end, kMaxPosition) &&
              within(segment.offset, kMaxPosition) &&
              within(segment.query_position, kMaxPosition) && within(segment.near, kMaxDistance) &&
              within(segment.far, kMaxDistance),
          "a segment's positions are out of range");
  require(is_slice(segment.first_block, segment.num_blocks, group.blocks.size()),
          "a segment's block table lies outside the step's");
  if (segment.end <= segment.start) return;
  require(is_slice(segment.rope_row, segment.query_moves ? chunk.num_tokens : 1, rope_rows),
          "a segment's RoPE rows lie outside the table");
  require(segment.start + segment.offset >= 0, "a segment's first index is negative");
  require(segment.end - segment.start <= segment.num_blocks * limits.block_size,
          "a segment has more keys than its blocks hold");
  const int64_t first = (segment.start + segment.offset) / limits.block_size;
  const int64_t last = (segment.end - 1 + segment.offset) / limits.block_size;
  int64_t entry = first % segment.num_blocks;
  for (int64_t i = first; i <= last; ++i) {
    const int32_t block = group.blocks[segment.first_block + entry];
    require(0 <= block && block < limits.num_blocks, "a block id lies outside the pool");
    if (++entry == segment.num_blocks) entry = 0;
  }
}

void validate_group(const GroupBatch& group, size_t num_tokens, int head_size,
                    const StepLimits& limits) {
  require(group.slots.size() == num_tokens, "a step needs one slot for each token");
  require(all_below(group.slots, int64_t(limits.num_blocks) * limits.block_size),
          "a slot lies outside the pool");
  require(group.rotary_size >= 0 && group.rotary_size <= head_size && group.rotary_size % 2 == 0,
          "the rotary size must be even and at most the head size");
  const size_t rope_rows = group.rotary_size ? group.rope.size() / group.rotary_size : kMaxPosition;
  require(rope_rows >= num_tokens, "the RoPE table needs a row for each token");
  int64_t next_row = 0;
  for (const Chunk& chunk : group.chunks) {
    require(chunk.first_row == next_row && is_slice(next_row, chunk.num_tokens, num_tokens),
            "the chunks must cover the step's tokens in order");
    next_row += chunk.num_tokens;
    require(within(chunk.position, kMaxPosition), "a chunk's position is out of range");
    require(is_slice(chunk.first_segment, chunk.num_segments, group.segments.size()),
            "a chunk's segments lie outside the step's");
    for (const Segment& segment : group.segments.subspan(chunk.first_segment, chunk.num_segments)) {
      validate_segment(group, chunk, segment, rope_rows, limits);
    }
  }
  require(next_row == int64_t(num_tokens), "the chunks must cover the step's tokens in order");
}

void validate_state(const Step& step, const StepLimits& limits) {
  require(all_below(step.state_blocks, limits.num_blocks), "a block id lies outside the pool");
  int64_t next_row = 0;
  for (const StateRun& run : step.state_runs) {
    require(run.first_row == next_row && is_slice(next_row, run.num_tokens, step.token_ids.size()),
            "the states' runs must cover the step's tokens in order");
    next_row += run.num_tokens;
    require(is_slice(run.first_block, limits.state_blocks, step.state_blocks.size()),
            "a state's block table lies outside the step's");
    require(0 <= run.lag && run.lag <= limits.max_lag && run.lag <= run.position &&
                run.position <= kMaxPosition && is_slice(0, run.advance, run.lag + run.num_tokens),
            "a state's positions are out of range");
  }
  require(next_row == int64_t(step.token_ids.size()),
          "the states' runs must cover the step's tokens in order");
}

void validate_probes(const Step& step) {
  int64_t keys = 0;
  for (const Chunk& chunk : step.groups[0].chunks) {
    if (chunk.probe) keys += count_keys(step.groups[0], chunk);
  }
  require(keys == int64_t(step.attention.size()), "the probes' results have the wrong size");
}

void validate_logits_requests(const Step& step, const StepLimits& limits) {
  require(step.logits_requests.size() <= size_t(limits.max_logits_requests),
          "a step has too many logits requests");
  require(step.ranks.size() == step.logits_requests.size() &&
              step.result_ids.size() == step.result_logprobs.size() &&
              step.bias_ids.size() == step.bias_values.size() &&
              step.seen_ids.size() == step.seen_counts.size(),
          "arrays that go together differ in length");
  require(
      all_below(step.bias_ids, limits.vocab_size) && all_below(step.seen_ids, limits.vocab_size),
      "sampling metadata names a token outside the vocabulary");
  int64_t next_result = 0;
  for (const LogitsRequest& request : step.logits_requests) {
    require(is_slice(request.row, 1, step.token_ids.size()),
            "a logits request's row is not in the step");
    if (limits.vocab_size == 0) continue;  // another rank samples
    require(request.samples || is_slice(request.target, 1, limits.vocab_size),
            "a logits request needs sampling metadata, or a target in the vocabulary");
    require(request.num_top <= limits.vocab_size,
            "a logits request asks for too many log-probabilities");
    const int64_t results = 1 + std::max<int64_t>(request.num_top, 0);
    require(request.first_result == next_result &&
                is_slice(next_result, results, step.result_ids.size()),
            "a logits request's results lie outside the step's");
    next_result += results;
    require(is_slice(request.first_allowed_word, std::max<int64_t>(request.num_allowed_words, 0),
                     step.allowed.size()) &&
                is_slice(request.first_bias, request.num_biases, step.bias_ids.size()) &&
                is_slice(request.first_seen, request.num_seen, step.seen_ids.size()),
            "the arrays of sampling metadata lie outside the step's");
  }
}

}  // namespace

int64_t count_keys(const GroupBatch& group, const Chunk& chunk) {
  int64_t keys = 0;
  for (const Segment& segment : group.segments.subspan(chunk.first_segment, chunk.num_segments)) {
    keys += std::max<int64_t>(segment.end - segment.start, 0);
  }
  return keys;
}

void validate(const Step& step, const StepLimits& limits) {
  require(step.token_ids.size() <= size_t(limits.max_tokens), "a step has too many tokens");
  for (int row = 0; limits.embedding_rows > 0 && row < int(step.token_ids.size()); ++row) {
    require(~step.token_ids[row] < int64_t(step.previous_ids.size()) &&
                step.token(row) < limits.embedding_rows,
            "a token id lies outside the vocabulary");
  }
  require(step.groups.size() >= size_t(limits.num_groups), "a step lacks a layer group");
  for (int g = 0; g < limits.num_groups; ++g) {
    validate_group(step.groups[g], step.token_ids.size(), limits.head_sizes[g], limits);
  }
  if (limits.num_groups > 0) validate_probes(step);
  if (limits.state_blocks > 0) validate_state(step, limits);
  validate_logits_requests(step, limits);
}

}  // namespace ringserve
