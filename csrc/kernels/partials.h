// Merging the partial results of attention's spans, and turning a probe's scores into attention.
#pragma once

#include "kernels/formats.h"

namespace ringserve::RINGSERVE_ISA {

// The token (within its chunk) and the query head of one row of a block.
struct QueryRow {
  int token, head;

  QueryRow(const Attention& layer, const QueryBlock& block, int kv_head, int row) {
    const int heads = layer.num_heads / layer.cache.num_kv_heads;
    token = (block.first_row + row) / heads;
    head = kv_head * heads + (block.first_row + row) % heads;
  }
};

inline void clear_partial(float* partial) { std::memset(partial, 0, sizeof(PartialHeader)); }

// For a whole number that is at most 0. A NaN gives 0.
inline float power_of_two(float exponent) {
  return std::bit_cast<float>((127 + int(max(exponent, -127.0f))) << 23);
}

inline void merge_partial(const float* source, int value_size, float* target) {
  const PartialHeader from = load_as<PartialHeader>(source);
  const PartialHeader to = load_as<PartialHeader>(target);
  if (from.total == 0) return;
  if (to.total == 0) return convert(source, kPartialHeader + value_size, target);
  const float peak = max(to.peak, from.peak);
  const float keep = power_of_two(to.peak - peak), take = power_of_two(from.peak - peak);
  const PartialHeader merged{peak, to.total * keep + from.total * take};
  std::memcpy(target, &merged, sizeof merged);
  for (int d = kPartialHeader; d < kPartialHeader + value_size; d += kLanes) {
    store(target + d, fma(load(target + d), splat(keep), load(source + d) * take));
  }
}

// What a head's sink logit adds to a sum of 2^(score - peak).
inline float sink_weight(const Attention& layer, int head, float peak) {
  if (!layer.sink_logits) return 0;
  return exp2(splat(min(layer.sink_logits[head] * kLog2E - peak, 126.0f)))[0];
}

inline void write_output(const Attention& layer, const QueryBlock& block, int kv_head, int row,
                         const float* partial) {
  const int size = layer.cache.value_size;
  const QueryRow query(layer, block, kv_head, row);
  float* target = layer.output.row(int(block.chunk->first_row) + query.token) + query.head * size;
  const auto [peak, total] = load_as<PartialHeader>(partial);
  if (total == 0) return void(std::memset(target, 0, size * sizeof(float)));
  const float* sums = partial + kPartialHeader;
  const float factor = 1 / (total + sink_weight(layer, query.head, peak));
  int d = 0;
  for (; d + kLanes <= size; d += kLanes) store(target + d, load(sums + d) * factor);
  for (; d < size; ++d) target[d] = sums[d] * factor;
}

inline void merge_spans(const Attention& layer, const QueryBlock& block, int kv_head) {
  const int stride = partial_stride(layer.cache.value_size);
  const auto partial = [&](int span, int row) {
    return layer.partials + block.partial_index(kv_head, span, row) * stride;
  };
  for (int s = block.first_span + 1; s < block.end_span; ++s) {
    for (int row = 0; row < block.num_rows; ++row) {
      merge_partial(partial(s, row), layer.cache.value_size, partial(block.first_span, row));
    }
  }
  for (int row = 0; row < block.num_rows; ++row) {
    write_output(layer, block, kv_head, row, partial(block.first_span, row));
  }
}

inline void add_probe_mass(const Attention& layer, const Probe& probe) {
  for (int head = 0; head < layer.num_heads; ++head) {
    float* scores = probe.scores + head * probe.stride;
    Floats peak = splat(-kInfinity), total{};
    for (int64_t i = 0; i < probe.stride; i += kLanes) peak = max(peak, load(scores + i));
    peak = max_lanes(peak);
    if (peak[0] == -kInfinity) continue;
    for (int64_t i = 0; i < probe.stride; i += kLanes) {
      store(scores + i, exp2(load(scores + i) - peak));
      total += load(scores + i);
    }
    const float factor = 1 / (sum_lanes(total)[0] + sink_weight(layer, head, peak[0]));
    for (int64_t i = 0; i < probe.num_keys; ++i) probe.mass[i] += scores[i] * factor;
  }
}

}  // namespace ringserve::RINGSERVE_ISA
