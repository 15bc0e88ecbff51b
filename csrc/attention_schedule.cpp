#include "attention_schedule.h"

#include <algorithm>
#include <limits>

namespace ringserve {
namespace {

// A step with more partial results than this has enough tasks without splitting further.
constexpr int64_t kMaxPartials = 16384;

}  // namespace

void AttentionSchedule::assign(Attention& layer, const GroupBatch& group, float* masses) {
  if (layer.num_heads != num_heads_ || layer.window != window_) build(layer, group, masses);
  layer.query_blocks = blocks_.data();
  layer.spans = spans_.data();
  layer.block_offsets = block_offsets_.data();
  layer.tasks = tasks_.data();
  layer.num_tasks = int(tasks_.size());
  layer.partials = partials_.use<float>(num_partials_ * partial_stride(layer.cache.value_size));
  std::fill_n(probe_scores_.use<float>(num_probe_scores_), num_probe_scores_,
              -std::numeric_limits<float>::infinity());
}

void AttentionSchedule::build(const Attention& layer, const GroupBatch& group, float* masses) {
  num_heads_ = layer.num_heads;
  block_size_ = layer.cache.block_size;
  window_ = layer.window;
  num_partials_ = 0;
  blocks_.clear();
  spans_.clear();
  block_offsets_.clear();
  tasks_.clear();
  split_blocks_.clear();
  add_probes(group, masses);

  const int kv_heads = layer.cache.num_kv_heads, sharing = num_heads_ / kv_heads;
  // Latent attention has one KV head, so all its query heads are rows of the same few blocks.
  const int few_rows = kQueryRows * (layer.cache.latent ? 8 : 1);
  const Probe* next_probe = probes_.data();
  for (const Chunk& chunk : group.chunks) {
    const Probe* probe = masses && chunk.probe ? next_probe++ : nullptr;
    locate_blocks(layer.cache, group, chunk);
    const int rows = int(chunk.num_tokens) * sharing, first_block = int(blocks_.size());
    for (int row = 0; row < rows; row += kQueryRows) {
      const int num_rows = std::min(kQueryRows, rows - row), first_span = int(spans_.size());
      add_spans(group, chunk, row / sharing, (row + num_rows - 1) / sharing);
      QueryBlock block{&chunk, probe, row, num_rows, first_span, int(spans_.size()), -1};
      // A decode has too few query rows to keep the threads busy, so it is split by keys instead.
      const int64_t num_spans = block.end_span - first_span;
      const int64_t partials = num_spans * num_rows * kv_heads;
      if (rows <= few_rows && num_spans > 1 && num_partials_ + partials <= kMaxPartials) {
        block.first_partial = num_partials_;
        num_partials_ += partials;
        split_blocks_.push_back(int(blocks_.size()));
      }
      blocks_.push_back(block);
    }
    add_tasks(first_block, kv_heads);
  }
}

void AttentionSchedule::add_probes(const GroupBatch& group, float* masses) {
  probes_.clear();
  num_probe_scores_ = 0;
  for (const Chunk& chunk : group.chunks) {
    if (!masses || !chunk.probe) continue;
    const int64_t keys = count_keys(group, chunk);
    probes_.push_back({nullptr, masses, keys, round_up(keys, kRowAlignment)});
    masses += keys;
    num_probe_scores_ += num_heads_ * probes_.back().stride;
  }
  float* scores = probe_scores_.use<float>(num_probe_scores_);
  for (Probe& probe : probes_) {
    probe.scores = scores;
    scores += num_heads_ * probe.stride;
  }
}

void AttentionSchedule::locate_blocks(const CacheView& cache, const GroupBatch& group,
                                      const Chunk& chunk) {
  const int span_blocks = kSpanKeys / block_size_;
  origins_.clear();
  for (const Segment& segment : group.segments.subspan(chunk.first_segment, chunk.num_segments)) {
    const int64_t first = (segment.start + segment.offset) / block_size_;
    const int64_t last = (segment.end - 1 + segment.offset) / block_size_;
    const int64_t aligned = first / span_blocks * span_blocks;
    origins_.push_back(int64_t(block_offsets_.size()) - aligned);
    if (segment.end <= segment.start) continue;
    // Table entries outside the segment must not be read. Their keys are masked, so the nearest
    // block inside is read in their place.
    int64_t entry = first % segment.num_blocks;
    for (int64_t b = aligned; b < round_up(last + 1, span_blocks); ++b) {
      block_offsets_.push_back(cache.block_offset(group.blocks[segment.first_block + entry]));
      if (b >= first && b < last && ++entry == segment.num_blocks) entry = 0;
    }
  }
}

void AttentionSchedule::add_spans(const GroupBatch& group, const Chunk& chunk, int first_token,
                                  int last_token) {
  int64_t probe_offset = 0;
  for (int s = 0; s < chunk.num_segments; ++s) {
    const Segment& segment = group.segments[chunk.first_segment + s];
    const int64_t first = visible_positions(chunk, segment, first_token, window_).first;
    const int64_t end = visible_positions(chunk, segment, last_token, window_).end;
    if (first < end) {
      for (int64_t index = (first + segment.offset) / kSpanKeys * kSpanKeys;
           index < end + segment.offset; index += kSpanKeys) {
        const int first_key = int(std::max<int64_t>(first + segment.offset - index, 0));
        const int end_key = int(std::min<int64_t>(end + segment.offset - index, kSpanKeys));
        spans_.push_back({&segment, index, probe_offset, origins_[s] + index / block_size_,
                          first_key & -kTileKeys, round_up(end_key, kTileKeys)});
      }
    }
    probe_offset += std::max<int64_t>(segment.end - segment.start, 0);
  }
}

// A thread takes consecutive tasks, so each task reads the same keys as the last or the next ones.
void AttentionSchedule::add_tasks(int first_block, int num_kv_heads) {
  for (int head = 0; head < num_kv_heads; ++head) {
    for (int b = first_block; b < int(blocks_.size()); ++b) {
      const QueryBlock& block = blocks_[b];
      if (block.first_partial < 0) {
        tasks_.push_back({b, head, block.first_span, block.end_span});
        continue;
      }
      for (int s = block.first_span; s < block.end_span; ++s) tasks_.push_back({b, head, s, s + 1});
    }
  }
}

}  // namespace ringserve
