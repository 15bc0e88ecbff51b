// How one step's attention is cut into tasks.
#pragma once

#include <vector>

#include "cache.h"
#include "step.h"

namespace ringserve {

constexpr int kSpanKeys = 256;
constexpr int kTileKeys = 64;  // in a scaled format, their probabilities share a scale
constexpr int kQueryRows = 48;
constexpr size_t kAttentionWorkerBytes = 256 << 10;

// A thread's memory for attention: its worker, and then one span of latents as values.
inline size_t attention_scratch_bytes(const CacheView& cache) {
  const size_t span_bytes = kSpanKeys / cache.block_size * cache.value_part_bytes + kOverread;
  return kAttentionWorkerBytes + (cache.latent ? round_up(span_bytes, kCacheLine) : 0);
}

// The softmax over one span of keys, before it is merged with the others (as in flash decoding).
// This header comes first, and the weighted sum of values starts at float kPartialHeader.
struct PartialHeader {
  float peak;   // the largest score in base 2, rounded up to a whole number
  float total;  // the sum of 2^(score - peak); 0 if no key was seen
};
constexpr int kPartialHeader = 16;

RINGSERVE_SHARED constexpr int partial_stride(int value_size) {
  return kPartialHeader + round_up(value_size, kRowAlignment);
}

// A segment's keys are cut into spans at every index that is a multiple of kSpanKeys.
struct Span {
  const Segment* segment;
  int64_t first_index;
  int64_t probe_offset;    // of the segment's first key among those of its chunk
  int64_t first_block;     // among the layer's block_offsets
  int first_key, end_key;  // the tiles in which its query block sees at least one key
};

// Reports how much attention a chunk's last token gives to each key. `scores` holds the current
// layer's, and `mass` sums the probabilities over heads and layers.
struct Probe {
  float* scores;  // [heads][stride], -inf where unseen
  float* mass;    // [num_keys]
  int64_t num_keys, stride;
};

// Up to kQueryRows query rows of one chunk, for each KV head. When n query heads share a KV head,
// row r is query head r % n of token r / n.
struct QueryBlock {
  const Chunk* chunk;
  const Probe* probe;  // or null
  int first_row, num_rows;
  int first_span, end_span;
  int64_t first_partial;  // -1, unless the block is split into a task for each span

  RINGSERVE_SHARED int64_t partial_index(int head, int span, int row) const {
    return first_partial + (head * int64_t(end_span - first_span) + span - first_span) * num_rows +
           row;
  }
};

struct AttentionTask {
  int block, head, first_span, end_span;
};

// Everything that the kernels of one layer read.
struct Attention {
  CacheView cache;
  int index, num_heads;
  float scale, soft_cap, norm_eps;
  float key_scale, value_scale;                                   // only an FP8 cache heeds them
  int64_t window;                                                 // 0: none
  const float *query_norm, *key_norm, *value_norm, *sink_logits;  // each may be null
  bool shares_kv;  // the layer has only queries, and stores nothing
  Rows qkv, output;

  const int64_t* slots;
  const float* rope;
  int rotary_size;  // 0 in a layer without RoPE

  const QueryBlock* query_blocks;
  const Span* spans;
  const size_t* block_offsets;
  const AttentionTask* tasks;
  int num_tasks;
  float* partials;
};

// The tasks of one layer group. They are built once in a step, and all its layers reuse them.
class AttentionSchedule {
 public:
  // Forgets the last step.
  void clear() { num_heads_ = 0; }

  // Fills in the layer's tasks. `masses` receives the probes' results; null skips them.
  void assign(Attention& layer, const GroupBatch& group, float* masses);

  const std::vector<int>& split_blocks() const { return split_blocks_; }
  const std::vector<Probe>& probes() const { return probes_; }
  std::vector<Scratch*> scratch() { return {&partials_, &probe_scores_}; }

 private:
  void build(const Attention& layer, const GroupBatch& group, float* masses);
  void add_probes(const GroupBatch& group, float* masses);
  void locate_blocks(const CacheView& cache, const GroupBatch& group, const Chunk& chunk);
  void add_spans(const GroupBatch& group, const Chunk& chunk, int first_token, int last_token);
  void add_tasks(int first_block, int num_kv_heads);

  int num_heads_ = 0;
  int block_size_ = 0;
  int64_t window_ = 0;
  int64_t num_partials_ = 0;
  size_t num_probe_scores_ = 0;
  std::vector<QueryBlock> blocks_;
  std::vector<Span> spans_;
  std::vector<size_t> block_offsets_;
  // For each segment of the current chunk: block_offsets_[origin + i] is its i-th block.
  std::vector<int64_t> origins_;
  std::vector<AttentionTask> tasks_;
  std::vector<int> split_blocks_;
  std::vector<Probe> probes_;
  Scratch partials_, probe_scores_;
};

}  // namespace ringserve
