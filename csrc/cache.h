// The KV pool.
//
// A part holds the keys, or the values, of one block, layer and head:
//   keys    [head_size / pack][block_size][pack]    so that a lane owns a token
//   values  [block_size / pack][head_size][pack]    so that a lane owns a dimension
// In a scaled format, block_size float32 scales follow either. In latent attention, the latents
// take the values' place but have the layout of keys.
//
// The pool is a row of slabs of 16 blocks, each [layer][head][keys, values][block] of parts. A
// head's consecutive blocks are thus contiguous, which suits the hardware prefetcher, while a pool
// that is little used still touches few pages. Parts that differ in size could not share a
// slab, so then each block is a slab of its own.
#pragma once

#include <span>

#include "memory.h"

namespace ringserve {

struct FormatKernels;

// Attention loads whole vectors, and may run this far past the last part.
constexpr size_t kOverread = 4 * kCacheLine;

struct HeadBlock {
  std::byte *keys, *values;
};

// The pool as one layer group sees it.
struct CacheView {
  std::byte* data;
  int num_layers, num_kv_heads, head_size, value_size, block_size;
  bool latent;
  int slab_blocks;                   // a power of two
  size_t scales_offset, part_bytes;  // of keys
  size_t value_scales_offset, value_part_bytes;
  size_t block_bytes;

  // A query has a number for each of a key's, and then for each of a latent's.
  RINGSERVE_SHARED int query_size() const { return head_size + (latent ? value_size : 0); }

  // A block's keys lie at head_start + block_offset.
  RINGSERVE_SHARED std::byte* head_start(int layer, int head) const {
    return data + (part_bytes + value_part_bytes) * slab_blocks * (layer * num_kv_heads + head);
  }

  RINGSERVE_SHARED size_t block_offset(int block) const {
    return (block & -slab_blocks) * block_bytes + (block & (slab_blocks - 1)) * part_bytes;
  }

  // From a block's keys to its values.
  RINGSERVE_SHARED size_t values_offset() const { return slab_blocks * part_bytes; }

  RINGSERVE_SHARED HeadBlock locate(int block, int layer, int head) const {
    std::byte* keys = head_start(layer, head) + block_offset(block);
    return {keys, keys + values_offset()};
  }
};

struct KvCacheSpec {
  int32_t num_layers, num_kv_heads, head_size, latent_size;
};

class Cache {
 public:
  Cache(const FormatKernels& format, int num_blocks, int block_size,
        std::span<const KvCacheSpec> groups);

  const FormatKernels& format() const { return format_; }
  const std::vector<CacheView>& views() const { return views_; }  // one for each layer group

  void zero_blocks(std::span<const int64_t> blocks);
  void copy_slots(std::span<const int64_t> sources, std::span<const int64_t> targets, int group);
  void copy_blocks(std::span<const int64_t> sources, std::span<const int64_t> targets);
  std::vector<std::byte> read_blocks(std::span<const int64_t> blocks) const;
  void write_blocks(std::span<const int64_t> blocks, std::span<const std::byte> bytes);

  // A recurrent state is its blocks' bytes in order, as floats. The caller has checked the blocks.
  void read_state(const int32_t* blocks, size_t first, std::span<float> target) const;
  void write_state(const int32_t* blocks, size_t first, std::span<const float> source);

 private:
  struct Run {
    std::byte* data;
    size_t bytes;
  };

  Run run_at(int64_t block, size_t offset) const;
  template <class Visit>
  void for_each_state_run(const int32_t* blocks, size_t first, size_t count, Visit visit) const;
  template <class Visit>
  void for_each_run(std::span<const int64_t> blocks, Visit visit) const;
  void copy_token(const CacheView& view, HeadBlock source, int from, HeadBlock target,
                  int to) const;

  const FormatKernels& format_;
  int num_blocks_;
  std::vector<CacheView> views_;
  Memory memory_;
};

}  // namespace ringserve
