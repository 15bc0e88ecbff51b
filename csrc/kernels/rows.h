// Operators on one token: norms, sums, gates, RoPE, and storing keys and values.
#pragma once

#include "kernels/formats.h"

namespace ringserve::RINGSERVE_ISA {

// All three arrays are padded to whole vectors. The target may be the source.
inline void rms_norm(const float* source, const float* weight, int width, float eps,
                     float* target) {
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats x = keep_first(load(source + i), width - i);
    squares = fma(x, x, squares);
  }
  const float factor = 1 / __builtin_sqrtf(sum_lanes(squares)[0] / float(width) + eps);
  for (int i = 0; i < width; i += kLanes) {
    store(target + i, keep_first(load(source + i) * factor * load(weight + i), width - i));
  }
}

inline void add_rows(const float* x, const float* y, float scale, int width, float* target) {
  for (int i = 0; i < width; i += kLanes) store(target + i, (load(x + i) + load(y + i)) * scale);
}

inline void add_weighted_row(const float* source, float weight, int width, float* target) {
  for (int i = 0; i < width; i += kLanes) {
    store(target + i, fma(load(source + i), splat(weight), load(target + i)));
  }
}

inline Floats gate(Floats x, Floats up, const Gating& gating) {
  if (gating.activation == Activation::kSilu) return times_sigmoid(x, x) * up;
  if (gating.activation == Activation::kGeluTanh) {
    constexpr float kTwiceRootOfTwoOverPi = 1.59576912161f;
    return times_sigmoid(x, fma(x * x * 0.044715f, x, x) * kTwiceRootOfTwoOverPi) * up;
  }
  if (gating.activation == Activation::kSigmoid) return times_sigmoid(up, x);
  const Floats limit = splat(gating.limit);
  x = min(limit, x);
  return times_sigmoid(x, x * gating.alpha) * (max(-limit, min(limit, up)) + 1.0f);
}

inline void gate_rows(const float* x, const float* y, Gating gating, int width, float* target) {
  for (int i = 0; i < width; i += kLanes) store(target + i, gate(load(x + i), load(y + i), gating));
}

// A copy of one head, padded with zeros to whole vectors.
struct Head {
  alignas(Floats) float values[kMaxHeadSize];

  Head(const float* source, int size) {
    if (size <= 0) __builtin_unreachable();  // or GCC warns that no value may be set
    int i = 0;
    for (; i + kLanes <= size; i += kLanes) store(values + i, load(source + i));
    if (i < size) {
      store(values + i, Floats{});
      std::memcpy(values + i, source + i, (size - i) * sizeof(float));
    }
  }

  void normalize(const float* weight, int size, float eps) {
    if (weight) rms_norm(values, weight, size, eps, values);
  }

  // `angles` holds rotary_size / 2 cosines, then as many sines.
  void rotate(const float* angles, int rotary_size) {
    const int half = rotary_size / 2;
    int i = 0;
    for (; i + kLanes <= half; i += kLanes) {
      const Floats x = load(values + i), y = load(values + half + i);
      const Floats cos = load(angles + i), sin = load(angles + half + i);
      store(values + i, x * cos - y * sin);
      store(values + half + i, y * cos + x * sin);
    }
    for (; i < half; ++i) {
      const float x = values[i], y = values[half + i];
      values[i] = x * angles[i] - y * angles[half + i];
      values[half + i] = y * angles[i] + x * angles[half + i];
    }
  }
};

// Encodes a key or a value. In a scaled format the scale goes to its place among `scales`.
template <class F>
void encode_head(const Head& head, int size, float fp8_scale, std::byte* scales, int index,
                 typename F::Stored* target) {
  if constexpr (F::kScaled) {
    const Floats scale = largest_magnitude(head.values, size) * (1.0f / 127);
    quantize(head.values, size, reciprocal_or_zero(scale), F::kBias, target);
    reinterpret_cast<float*>(scales)[index] = scale[0];
  } else if constexpr (kIsFp8<F>) {
    for (int i = 0; i < size; i += kLanes) {
      store(target + i, load(head.values + i) / fp8_scale);
    }
  } else {
    convert(head.values, size, target);
  }
}

// A token's key and value are scattered over many cache lines. Prefetching them together overlaps
// the misses that the stores would take one after another.
template <class F>
RINGSERVE_INLINE void fetch_slot(const CacheView& cache, HeadBlock block, int index) {
  constexpr int kLane = F::kPack * sizeof(typename F::Stored);
  for (int pack = 0; pack < cache.head_size / F::kPack; ++pack) {
    prefetch(block.keys + (pack * cache.block_size + index) * kLane);
  }
  for (int i = 0; i < cache.head_size * kLane; i += kCacheLine) {
    prefetch(block.values + index / F::kPack * cache.head_size * kLane + i);
  }
}

template <class F>
void rope_store(const Attention& layer, int token) {
  using Stored = typename F::Stored;
  const CacheView& cache = layer.cache;
  const int size = cache.head_size, value_size = cache.value_size;
  float* queries = layer.qkv.row(token);
  const float* keys = queries + layer.num_heads * size;
  const float* values = keys + cache.num_kv_heads * size;

  for (int h = 0; layer.query_norm && h < layer.num_heads; ++h) {
    Head query(queries + h * size, size);
    query.normalize(layer.query_norm, size, layer.norm_eps);
    std::memcpy(queries + h * size, query.values, size * sizeof(float));
  }
  if (layer.shares_kv) return;

  const int block = int(layer.slots[token] / cache.block_size);
  const int index = int(layer.slots[token] % cache.block_size);
  for (int h = 0; h < cache.num_kv_heads; ++h) {
    fetch_slot<F>(cache, cache.locate(block, layer.index, h), index);
  }
  for (int h = 0; h < cache.num_kv_heads; ++h) {
    Stored encoded[kMaxHeadSize];
    const HeadBlock target = cache.locate(block, layer.index, h);
    const auto store_as_key = [&](const Head& head, int width, float scale, std::byte* part) {
      Stored* elements = reinterpret_cast<Stored*>(part);
      auto* scales = reinterpret_cast<std::byte*>(elements + width * cache.block_size);
      encode_head<F>(head, width, scale, scales, index, encoded);
      scatter_packs<F>(encoded, width, elements + index * F::kPack, cache.block_size * F::kPack);
    };

    Head key(keys + h * size, size);
    key.normalize(layer.key_norm, size, layer.norm_eps);
    key.rotate(layer.rope + size_t(token) * layer.rotary_size, layer.rotary_size);
    store_as_key(key, size, layer.key_scale, target.keys);

    Head value(values + h * value_size, value_size);
    value.normalize(layer.value_norm, value_size, layer.norm_eps);
    if (cache.latent) {
      store_as_key(value, value_size, layer.value_scale, target.values);
      continue;
    }
    encode_head<typename F::Values>(value, size, layer.value_scale,
                                    target.values + cache.value_scales_offset, index, encoded);
    Stored* lane = reinterpret_cast<Stored*>(target.values) + index / F::kPack * F::kPack * size +
                   index % F::kPack;
    for (int d = 0; d < size; ++d) lane[d * F::kPack] = encoded[d];
  }
}

}  // namespace ringserve::RINGSERVE_ISA
