#include "cache.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>

#include "kernel_set.h"

namespace ringserve {
namespace {

constexpr int kSlabBlocks = 16;

void require_below(std::span<const int64_t> ids, int64_t limit, const char* message) {
  for (const int64_t id : ids) require(0 <= id && id < limit, message);
}

// Copies `count` items that lie `stride` bytes apart, in both the source and the target.
void copy_strided(const std::byte* source, std::byte* target, int item_bytes, int count,
                  size_t stride) {
  const auto copy = [&](auto item) {
    for (int i = 0; i < count; ++i) {
      std::memmove(target + i * stride, source + i * stride, sizeof item);
    }
  };
  if (item_bytes == 1) return copy(uint8_t{});
  if (item_bytes == 2) return copy(uint16_t{});
  copy(uint32_t{});
}

}  // namespace

Cache::Cache(const FormatKernels& format, int num_blocks, int block_size,
             std::span<const KvCacheSpec> groups)
    : format_(format), num_blocks_(num_blocks) {
  require(num_blocks >= 0 && !groups.empty(), "the cache needs at least one layer group");
  require(block_size >= kMinBlockSize && block_size <= kSpanKeys &&
              std::has_single_bit(unsigned(block_size)),
          "the block size must be a power of two from 8 to 256");
  size_t block_bytes = 0;
  int slab_blocks = kSlabBlocks;
  for (const auto& [layers, kv_heads, head_size, latent_size] : groups) {
    require(layers >= 0 && kv_heads > 0, "a layer group needs at least one head");
    require(head_size > 0 && head_size <= kMaxHeadSize && head_size % format.pack == 0,
            "the head size must be at most 512, even, and a multiple of 4 for an 8-bit cache");
    require(
        latent_size == 0 || (latent_size > 0 && latent_size <= kMaxHeadSize &&
                             latent_size % kMinBlockSize == 0 && head_size <= kMaxRotatedKeySize),
        "a latent must be a multiple of 8 up to 512, and its rotated key at most 64");
    const int value_size = latent_size ? latent_size : head_size;
    const size_t dimension_bytes = size_t(block_size) * format.element_bytes;
    const size_t scale_bytes = format.scaled ? block_size * sizeof(float) : 0;
    CacheView& view = views_.emplace_back();
    view.num_layers = layers;
    view.num_kv_heads = kv_heads;
    view.head_size = head_size;
    view.value_size = value_size;
    view.block_size = block_size;
    view.latent = latent_size > 0;
    view.scales_offset = head_size * dimension_bytes;
    view.part_bytes = view.scales_offset + scale_bytes;
    view.value_scales_offset = value_size * dimension_bytes;
    view.value_part_bytes = view.value_scales_offset + scale_bytes;
    block_bytes =
        std::max(block_bytes, (view.part_bytes + view.value_part_bytes) * layers * kv_heads);
    if (head_size != groups[0].head_size || view.latent) slab_blocks = 1;
  }
  if (double(block_bytes) * num_blocks > 0x1p60) throw std::bad_alloc();
  memory_ = Memory(block_bytes * round_up<size_t>(num_blocks, slab_blocks) + kOverread);
  for (CacheView& view : views_) {
    view.data = memory_.data();
    view.slab_blocks = slab_blocks;
    view.block_bytes = block_bytes;
  }
}

// The contiguous bytes of a block from `offset` on.
Cache::Run Cache::run_at(int64_t block, size_t offset) const {
  const CacheView& view = views_[0];
  const size_t size = view.slab_blocks == 1 ? view.block_bytes : view.part_bytes;
  const size_t within = offset % size;
  return {view.data + view.block_offset(int(block)) + (offset - within) * view.slab_blocks + within,
          size - within};
}

// Calls visit(address, bytes) for each contiguous run of the blocks, whichever group holds them.
template <class Visit>
void Cache::for_each_run(std::span<const int64_t> blocks, Visit visit) const {
  require_below(blocks, num_blocks_, "a block id lies outside the pool");
  for (const int64_t block : blocks) {
    for (size_t done = 0; done < views_[0].block_bytes;) {
      const Run run = run_at(block, done);
      visit(run.data, run.bytes);
      done += run.bytes;
    }
  }
}

// Calls visit(address, floats done, bytes) for each contiguous run of some of a state's floats.
template <class Visit>
void Cache::for_each_state_run(const int32_t* blocks, size_t first, size_t count,
                               Visit visit) const {
  const size_t block_bytes = views_[0].block_bytes;
  for (size_t done = 0; done < count;) {
    const size_t offset = (first + done) * sizeof(float);
    const Run run = run_at(blocks[offset / block_bytes], offset % block_bytes);
    const size_t floats = std::min(run.bytes / sizeof(float), count - done);
    visit(run.data, done, floats * sizeof(float));
    done += floats;
  }
}

void Cache::read_state(const int32_t* blocks, size_t first, std::span<float> target) const {
  for_each_state_run(blocks, first, target.size(), [&](std::byte* run, size_t done, size_t size) {
    std::memcpy(target.data() + done, run, size);
  });
}

void Cache::write_state(const int32_t* blocks, size_t first, std::span<const float> source) {
  for_each_state_run(blocks, first, source.size(), [&](std::byte* run, size_t done, size_t size) {
    std::memcpy(run, source.data() + done, size);
  });
}

void Cache::copy_blocks(std::span<const int64_t> sources, std::span<const int64_t> targets) {
  require(sources.size() == targets.size(), "a copy needs one target for each source");
  require_below(targets, num_blocks_, "a block id lies outside the pool");
  size_t done = 0;
  const size_t block_bytes = views_[0].block_bytes;
  for_each_run(sources, [&](std::byte* run, size_t size) {
    std::memmove(run_at(targets[done / block_bytes], done % block_bytes).data, run, size);
    done += size;
  });
}

void Cache::zero_blocks(std::span<const int64_t> blocks) {
  for_each_run(blocks, [](std::byte* run, size_t size) { std::memset(run, 0, size); });
}

std::vector<std::byte> Cache::read_blocks(std::span<const int64_t> blocks) const {
  std::vector<std::byte> bytes;
  bytes.reserve(blocks.size() * views_[0].block_bytes);
  for_each_run(blocks,
               [&](std::byte* run, size_t size) { bytes.insert(bytes.end(), run, run + size); });
  return bytes;
}

void Cache::write_blocks(std::span<const int64_t> blocks, std::span<const std::byte> bytes) {
  require(bytes.size() == blocks.size() * views_[0].block_bytes, "the bytes must fill the blocks");
  for_each_run(blocks, [&](std::byte* run, size_t size) {
    std::memcpy(run, bytes.data(), size);
    bytes = bytes.subspan(size);
  });
}

void Cache::copy_token(const CacheView& view, HeadBlock source, int from, HeadBlock target,
                       int to) const {
  const int pack = format_.pack, element = format_.element_bytes, size = view.value_size;
  const int lane = pack * element;
  const auto copy_key = [&](const std::byte* source_part, std::byte* target_part, int width) {
    copy_strided(source_part + from * lane, target_part + to * lane, lane, width / pack,
                 view.block_size * lane);
  };
  const auto value_offset = [&](int index) {
    return index / pack * size * lane + index % pack * element;
  };
  copy_key(source.keys, target.keys, view.head_size);
  if (view.latent) {
    copy_key(source.values, target.values, size);
  } else {
    copy_strided(source.values + value_offset(from), target.values + value_offset(to), element,
                 size, lane);
  }
  if (!format_.scaled) return;
  const auto copy_scale = [&](const std::byte* sources, std::byte* targets) {
    std::memmove(targets + to * sizeof(float), sources + from * sizeof(float), sizeof(float));
  };
  copy_scale(source.keys + view.scales_offset, target.keys + view.scales_offset);
  copy_scale(source.values + view.value_scales_offset, target.values + view.value_scales_offset);
}

void Cache::copy_slots(std::span<const int64_t> sources, std::span<const int64_t> targets,
                       int group) {
  require(group >= 0 && size_t(group) < views_.size(), "a copy names no layer group");
  const CacheView& view = views_[group];
  require(sources.size() == targets.size(), "a copy needs one target for each source");
  const int size = view.block_size;
  require_below(sources, int64_t(num_blocks_) * size, "a slot lies outside the pool");
  require_below(targets, int64_t(num_blocks_) * size, "a slot lies outside the pool");
  for (int layer = 0; layer < view.num_layers; ++layer) {
    for (int head = 0; head < view.num_kv_heads; ++head) {
      for (size_t i = 0; i < sources.size(); ++i) {
        copy_token(view, view.locate(int(sources[i] / size), layer, head), int(sources[i] % size),
                   view.locate(int(targets[i] / size), layer, head), int(targets[i] % size));
      }
    }
  }
}

}  // namespace ringserve
