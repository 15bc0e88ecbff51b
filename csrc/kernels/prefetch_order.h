// The order in which attention reads the pool, and how far ahead of that it fetches.
#pragma once

#include "kernel_set.h"
#include "simd/vector.h"

namespace ringserve::RINGSERVE_ISA {

// Lists the parts (see cache.h) in the order in which they will be read: the keys and then the
// values of one span and KV head, and then those of the span that this thread most likely reads
// next. While a kernel reads part p, it prefetches part p + lead.
//
// With `WholeSpans`, the next span's keys and values are also prefetched from memory in lockstep, a
// share at a time, and a short lead then only moves them from L2 to L1. That is faster on a CPU
// that reads two streams faster than one (Zen 3, Ice Lake). On others it is slower, because the L1
// misses then wait behind the requests to memory.
//
// In latent attention the latents count as the keys, and their transposed copies as the values.
template <bool WholeSpans>
class PrefetchOrder {
 public:
  using Part = const std::byte*;

  void plan(const Attention& layer, int task_index, int s, Part transposed) {
    transposed_ = transposed;
    const AttentionTask* task = layer.tasks + task_index;
    shift_ = __builtin_ctz(layer.cache.block_size);
    first_ = layer.spans[s].first_key >> shift_;
    Part* next = append(layer, layer.spans[s], task->head, parts_);
    count_ = int(next - parts_) / 2;
    if (++s == task->end_span && task_index + 1 < layer.num_tasks) s = (++task)->first_span;
    if (s < task->end_span) next = append(layer, layer.spans[s], task->head, next);
    next_count_ = int(next - parts_) / 2 - count_;
    const int most = kSpanKeys >> shift_;
    while (next < parts_ + 2 * (count_ + most)) *next++ = parts_[count_];

    part_bytes_ = int(layer.cache.value_part_bytes);
    lead_ = min(WholeSpans ? 1 : divide_up(kFetchDistance * 3 / 4, part_bytes_), most);
    softmax_parts_ = min(kFetchDistance / 2 / part_bytes_, most);
  }

  // Cuts the next span into this many shares.
  void share_out(int shares) {
    fetched_parts_ = fetched_bytes_ = 0;
    share_ = divide_up(next_count_ * divide_up(part_bytes_, kCacheLine), shares);
  }

  RINGSERVE_INLINE void fetch_share() {
    if constexpr (WholeSpans) {
      const Part* next = parts_ + 2 * count_;
      int part = fetched_parts_, bytes = fetched_bytes_;
      for (int left = share_ * kCacheLine; left > 0 && part < next_count_;) {
        const Part keys = next[part], values = next[next_count_ + part];
        const int end = min(part_bytes_, bytes + left);
        for (left -= end - bytes; bytes < end; bytes += kCacheLine) {
          prefetch<kSpanCacheLevel>(keys + bytes);
          prefetch<kSpanCacheLevel>(values + bytes);
        }
        if (bytes >= part_bytes_) ++part, bytes = 0;
      }
      fetched_parts_ = part, fetched_bytes_ = bytes;
    }
  }

  // For later passes over the same span. It is in the cache by now, so only the last pass
  // prefetches, and it prefetches the next span.
  void revisit(bool last) {
    lead_ = !last ? 0 : WholeSpans ? 1 : 2 * count_;
    softmax_parts_ = 0;
  }

  const Part* keys(int key) const { return parts_ + ((key >> shift_) - first_); }
  const Part* values(int key) const { return keys(key) + count_; }
  int key_lead() const { return lead_; }
  int value_lead() const { return lead_ + softmax_parts_; }

  // For a span that was not prefetched, because this thread was expected to read another.
  RINGSERVE_INLINE void fetch_start() const {
    for (int p = 0; p < lead_; ++p) fetch(p);
  }

  // Keeps the memory bus busy between the two matmuls.
  RINGSERVE_INLINE void fetch_in_softmax(int row, int rows) const {
    for (int p = row; p < softmax_parts_; p += rows) fetch(count_ + lead_ + p);
  }

 private:
  Part* append(const Attention& layer, const Span& span, int head, Part* __restrict parts) const {
    const int first = span.first_key >> shift_, count = ((span.end_key - 1) >> shift_) + 1 - first;
    const size_t* offsets = layer.block_offsets + span.first_block + first;
    const Part keys = layer.cache.head_start(layer.index, head);
    const Part values = keys + layer.cache.values_offset();
    if (layer.cache.latent) {
      const size_t part_bytes = layer.cache.value_part_bytes;
      for (int b = 0; b < count; ++b) parts[b] = values + offsets[b];
      for (int b = 0; b < count; ++b) parts[count + b] = transposed_ + b * part_bytes;
    } else {
      for (int b = 0; b < count; ++b) parts[b] = keys + offsets[b];
      for (int b = 0; b < count; ++b) parts[count + b] = values + offsets[b];
    }
    return parts + 2 * count;
  }

  // Inlined, because GCC drops the call of a function that only prefetches.
  RINGSERVE_INLINE void fetch(int p) const {
    for (int i = 0; i < part_bytes_; i += kCacheLine) prefetch<kFetchLevel>(parts_[p] + i);
  }

  Part parts_[4 * kSpanKeys / kMinBlockSize];
  Part transposed_;
  int shift_;          // log2 of the block size
  int first_, count_;  // of the span's blocks
  int part_bytes_, lead_, softmax_parts_;
  int next_count_, share_, fetched_parts_, fetched_bytes_;  // of the next span
};

}  // namespace ringserve::RINGSERVE_ISA
