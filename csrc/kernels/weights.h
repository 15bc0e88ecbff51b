// The packed layout of a matrix, which is the order in which the matmul reads it.
#pragma once

#include "kernels/formats.h"

namespace ringserve::RINGSERVE_ISA {

// A tile of a matrix is two vectors of outputs. They are consecutive outputs or, in a gated matrix,
// the same outputs of the gate and of the up projection.
constexpr int kTileLanes = 2 * kLanes;
constexpr int kPartInputs = kGroupSize / kWeightStreams;

inline int count_groups(int width) { return (width + kGroupSize - 1) / kGroupSize; }

// How many tiles yield kGroupSize outputs.
inline int tiles_per_group(const Matrix& matrix) {
  return kGroupSize / (matrix.gated ? kLanes : kTileLanes);
}

inline size_t count_tiles(const Matrix& matrix) {
  return size_t(count_groups(matrix.outputs)) * tiles_per_group(matrix);
}

struct Place {
  int tile, lane;
};

inline Place locate(const Matrix& matrix, const WeightRow& row) {
  if (matrix.gated) return {row.output / kLanes, row.output % kLanes + row.up * kLanes};
  return {row.output / kTileLanes, row.output % kTileLanes};
}

// Streams that lie whole pages apart would all compete for the same sets of the L1 cache.
inline Streams lay_out_streams(size_t bytes) {
  constexpr size_t kPage = 4096;
  const bool collide = kWeightStreams > 1 && bytes >= 4 * kPage && bytes % (kPage / 2) == 0;
  return {nullptr, bytes + collide * kPage / kWeightStreams, kWeightStreams};
}

// Points at kGroupSize inputs of one tile. A group is cut into one part for each of the matrix's
// streams, and a stream is [tiles][groups] of parts. With one stream, int8 scales follow their
// group. With several, all scales follow the last stream.
template <class F>
class WeightGroup {
 public:
  static constexpr int kInputBytes = kTileLanes * sizeof(typename F::Stored);
  static constexpr int kScaleBytes = F::kScaled ? kTileLanes * sizeof(Bfloat) : 0;
  static constexpr bool kScalesApart = kWeightStreams > 1;
  static constexpr int kPartBytes = kPartInputs * kInputBytes + !kScalesApart * kScaleBytes;

  static void measure(Matrix& matrix) {
    const size_t groups = count_tiles(matrix) * count_groups(matrix.inputs);
    matrix.streams = lay_out_streams(groups * kPartBytes);
    matrix.bytes = kWeightStreams * matrix.streams.bytes + kScalesApart * groups * kScaleBytes;
  }

  WeightGroup(const Matrix& matrix, int tile) : stream_bytes_(matrix.streams.bytes) {
    const size_t index = size_t(tile) * count_groups(matrix.inputs);
    part_ = matrix.streams.data + index * kPartBytes;
    scales_ = matrix.streams.data + kWeightStreams * stream_bytes_ + index * kScaleBytes;
  }

  void operator++() {
    part_ += kPartBytes;
    scales_ += kScaleBytes;
  }

  // The bytes from the first stream to the one that holds an input.
  size_t stream_offset(unsigned input) const {
    return kWeightStreams == 1 ? 0 : input / kPartInputs * stream_bytes_;
  }

  // [lane][kPack], for an input that starts a pack.
  auto* values(unsigned input) const {
    const unsigned within = kWeightStreams == 1 ? input : input % kPartInputs;
    return reinterpret_cast<typename F::Stored*>(part_ + stream_offset(input)) +
           within * kTileLanes;
  }

  Bfloat* scales() const {
    return reinterpret_cast<Bfloat*>(kScalesApart ? scales_ : part_ + kGroupSize * kInputBytes);
  }

 private:
  std::byte *part_, *scales_;
  size_t stream_bytes_;
};

template <class F>
void widen(const void* source, int count, float* target) {
  using Stored = typename F::Stored;
  const auto* bytes = static_cast<const std::byte*>(source);  // a checkpoint need not be aligned
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Stored lanes[kLanes];
    std::memcpy(lanes, bytes + i * sizeof(Stored), sizeof lanes);
    store(target + i, load(lanes));
  }
  if (i < count) {
    Stored lanes[kLanes] = {};
    std::memcpy(lanes, bytes + i * sizeof(Stored), (count - i) * sizeof(Stored));
    store(target + i, load(lanes));
  }
}

// In FP8, a matrix's scales are [tiles][inputs / scale_group][kTileLanes].
inline float* tile_scales(const Matrix& matrix, int tile) {
  return matrix.scales + size_t(tile) * divide_up(matrix.inputs, matrix.scale_group) * kTileLanes;
}

template <class F>
void store_weights(const Matrix& matrix, const WeightRow& row) {
  const auto [tile, lane] = locate(matrix, row);
  for (int i = 0; kIsFp8<F> && i * matrix.scale_group < matrix.inputs; ++i) {
    tile_scales(matrix, tile)[i * kTileLanes + lane] = row.scales[i] * F::kUnit;
  }
  const auto* source =
      static_cast<const std::conditional_t<kIsFp8<F>, Fp8Code, float>*>(row.values);
  WeightGroup<F> group(matrix, tile);
  for (int first = 0; first < matrix.inputs; first += kGroupSize, ++group) {
    typename F::Stored encoded[kGroupSize];
    if constexpr (F::kScaled) {
      const Floats scale =
          round_to_bfloat(largest_magnitude(source + first, kGroupSize) * (1.0f / 127));
      quantize(source + first, kGroupSize, reciprocal_or_zero(scale), F::kBias, encoded);
      group.scales()[lane].bits = uint16_t(Words(scale)[0] >> 16);
    } else if constexpr (kIsFp8<F>) {
      std::memcpy(encoded, source + first, sizeof encoded);
    } else {
      convert(source + first, kGroupSize, encoded);
    }
    for (int i = 0; i < kGroupSize; i += kPartInputs) {
      scatter_packs<F>(encoded + i, kPartInputs, group.values(i) + lane * F::kPack,
                       kTileLanes * F::kPack);
    }
  }
}

template <class F>
void embed(const Matrix& matrix, int token, float scale, float* target) {
  const int lane = token % kTileLanes;
  WeightGroup<F> group(matrix, token / kTileLanes);
  for (int first = 0; first < matrix.inputs; first += kGroupSize, ++group) {
    typename F::Stored encoded[kGroupSize];
    for (int i = 0; i < kGroupSize; i += F::kPack) {
      std::memcpy(encoded + i, group.values(i) + lane * F::kPack, sizeof(*encoded) * F::kPack);
    }
    if constexpr (F::kScaled) {
      const float step = std::bit_cast<float>(uint32_t(group.scales()[lane].bits) << 16);
      for (int i = 0; i < kGroupSize; ++i) {
        target[first + i] = int8_t(encoded[i] - F::kBias) * step * scale;
      }
    } else {
      for (int i = 0; i < kGroupSize; i += kLanes) {
        store(target + first + i, load(encoded + i) * scale);
      }
    }
  }
}

}  // namespace ringserve::RINGSERVE_ISA
