// Matmuls. One layout and one order of summation serve any number of rows.
#pragma once

#include "kernels/rows.h"
#include "kernels/weights.h"

namespace ringserve::RINGSERVE_ISA {

// kGroupSize activations of one row. Packed rows are [rows / kRows][groups][kRows] of these.
template <class F, bool = F::kScaled>
struct InputGroup {
  typename F::Input values[kGroupSize];
};

template <class F>
struct InputGroup<F, true> : InputGroup<F, false>, InputScale {};

template <class F>
size_t packed_bytes(int rows, int width) {
  return size_t(round_up(rows, F::kRows)) * count_groups(width) * sizeof(InputGroup<F>);
}

template <class F>
InputGroup<F>* packed_row(void* packed, int row, int width) {
  const size_t first_row = row / F::kRows * F::kRows;
  return static_cast<InputGroup<F>*>(packed) + first_row * count_groups(width) + row % F::kRows;
}

// Packs `count` groups that follow one another in the source, and lie `stride` apart in the target.
template <class F>
RINGSERVE_INLINE void pack_groups(const float* source, int count, InputGroup<F>* target,
                                  int stride) {
  if constexpr (!F::kScaled) {
    for (int g = 0; g < count; ++g) {
      convert(source + g * kGroupSize, kGroupSize, target[g * stride].values);
    }
  } else {
    // Four groups are reduced together, which is cheaper. If fewer remain, the last is repeated.
    for (int first = 0; first < count; first += 4) {
      const auto nth = [=](int i) { return min(first + i, count - 1); };
      Words by_lane[4];
      RINGSERVE_UNROLL
      for (int i = 0; i < 4; ++i) {
        by_lane[i] = input_magnitudes(source + nth(i) * kGroupSize, kGroupSize);
      }
      const Floats scales =
          Floats(reduce_four(by_lane, [](Words a, Words b) { return max(a, b); })) * (1.0f / 127);
      const Floats inverses = reciprocal_or_zero(scales);
      RINGSERVE_UNROLL
      for (int i = 0; i < 4; ++i) {
        by_lane[i] = quantize(source + nth(i) * kGroupSize, kGroupSize, splat(inverses[i]), 0,
                              target[nth(i) * stride].values);
      }
      const Words first_sums =  // see add_scaled_sums for kRounderBits
          reduce_four(by_lane, [](Words a, Words b) { return a + b; }) * uint32_t(-F::kBias) +
          kRounderBits;
      RINGSERVE_UNROLL
      for (int i = 0; i < 4; ++i) {
        static_cast<InputScale&>(target[nth(i) * stride]) = {scales[i], first_sums[i]};
      }
    }
  }
}

template <class F>
void pack_row(const Matrix& reader, const float* source, void* packed, int row) {
  const int width = reader.inputs;
  const int32_t* order = reader.input_order;
  InputGroup<F>* groups = packed_row<F>(packed, row, width);
  const int in_place = order ? 0 : width / kGroupSize;
  pack_groups<F>(source, in_place, groups, F::kRows);
  for (int first = in_place * kGroupSize; first < width; first += kGroupSize) {
    float gathered[kGroupSize] = {};
    for (int i = first; i < min(width, first + kGroupSize); ++i) {
      if (const int input = order ? order[i] : i; input >= 0) gathered[i - first] = source[input];
    }
    pack_groups<F>(gathered, 1, groups + first / kGroupSize * F::kRows, 0);
  }
}

template <class F>
void copy_packed_row(void* source, int source_row, int width, void* target, int target_row) {
  const InputGroup<F>* from = packed_row<F>(source, source_row, width);
  InputGroup<F>* to = packed_row<F>(target, target_row, width);
  for (int g = 0; g < count_groups(width); ++g) to[g * F::kRows] = from[g * F::kRows];
}

// The weights to prefetch while a tile is multiplied. `address` lies in the first stream, and
// advances by `stride` for each cache line that is read there. The prefetches are spread evenly:
// issuing them in one burst per group lost a quarter of the bandwidth.
struct Lookahead {
  const char* address;
  int stride;
};

// sums += `Count` inputs of a group, from `first` on.
template <class F, int Count, int Rows>
RINGSERVE_INLINE void add_inputs(typename F::Sum (&sums)[Rows][2], const WeightGroup<F>& weights,
                                 const InputGroup<F>* inputs, int first, Lookahead& ahead) {
  constexpr int kInputStride = sizeof(InputGroup<F>) / sizeof(typename F::Input);
  constexpr int kInputBytes = WeightGroup<F>::kInputBytes;
  constexpr int kStep = max(F::kPack, kCacheLine / kInputBytes);  // whole packs and whole lines
  constexpr int kRun = min(Count, kPartInputs);                   // inputs from one stream
  const char* fetched;
  const auto add_step = [&](const auto* lanes, int input) __attribute__((always_inline)) {
    RINGSERVE_UNROLL
    for (int i = 0; i < kStep * kInputBytes; i += kCacheLine, fetched += ahead.stride) {
      prefetch<kFetchLevel>(fetched);
    }
    RINGSERVE_UNROLL
    for (int i = 0; i < kStep; i += F::kPack, lanes += F::kPack * kTileLanes) {
      accumulate<F>(
          sums, [lanes](int v) { return lanes + v * kLanes * F::kPack; },
          reinterpret_cast<const typename F::Input*>(inputs) + input + i, kInputStride);
    }
  };
  const auto add_run = [&](int start) __attribute__((always_inline)) {
    const auto* lanes = weights.values(start);
    fetched = ahead.address + weights.stream_offset(start);
    if constexpr (F::kScaled || kWeightStreams > 1) {
      RINGSERVE_UNROLL
      for (int i = 0; i < kRun; i += kStep) add_step(lanes + i * kTileLanes, start + i);
    } else {
#pragma GCC unroll 2
      for (int i = 0; i < kRun; i += kStep) add_step(lanes + i * kTileLanes, start + i);
    }
  };
  if constexpr (F::kScaled) {
    RINGSERVE_UNROLL
    for (int i = 0; i < Count; i += kRun) add_run(first + i);
  } else {
#pragma GCC unroll 1
    for (int i = 0; i < Count; i += kRun) add_run(first + i);
  }
  if (kWeightStreams == 1 || first + Count == kGroupSize) {
    ahead.address += kRun * kInputBytes / kCacheLine * ahead.stride;
  }
}

// A sum started at the bits of kRounder, so it reads as the float kRounder + sum and needs no
// conversion. kRounder * scale is exact, because the scale has only 8 bits.
template <class F, int Rows>
RINGSERVE_INLINE void add_scaled_sums(Floats (&totals)[Rows][2], const Words (&sums)[Rows][2],
                                      const Floats (&scales)[2], const InputGroup<F>* inputs) {
  RINGSERVE_UNROLL
  for (int v = 0; v < 2; ++v) {
    const Floats excess = scales[v] * -kRounder;
    RINGSERVE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats sum = Floats(sums[r][v]);
      const Floats scaled = kFusedFma ? fma(sum, scales[v], excess) : (sum - kRounder) * scales[v];
      totals[r][v] = fma(scaled, splat(inputs[r].scale), totals[r][v]);
    }
  }
}

template <class F, int Rows>
RINGSERVE_INLINE void add_scaled_group(Floats (&totals)[Rows][2], const WeightGroup<F>& weights,
                                       const InputGroup<F>* inputs, Lookahead& ahead) {
  Words sums[Rows][2];
  RINGSERVE_UNROLL
  for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = splat(inputs[r].first_sum);
  add_inputs<F, kGroupSize>(sums, weights, inputs, 0, ahead);
  if constexpr (WeightGroup<F>::kScalesApart) {
    prefetch<kFetchLevel>(weights.scales() + kStreamDistance / 4);
  } else {
    prefetch<kFetchLevel>(ahead.address);
    ahead.address += ahead.stride * size_t{WeightGroup<F>::kScaleBytes} / kCacheLine;
  }
  add_scaled_sums(totals, sums, {load(weights.scales()), load(weights.scales() + kLanes)}, inputs);
}

template <class F, int Rows>
[[gnu::noinline]] void multiply_tile(const Matrix& matrix, int tile, const InputGroup<F>* inputs,
                                     Lookahead ahead, Floats (*results)[2]) {
  WeightGroup<F> weights(matrix, tile);
  Floats totals[Rows][2] = {};
  for (int g = count_groups(matrix.inputs); g > 0; --g, ++weights, inputs += F::kRows) {
    if constexpr (F::kScaled) {
      add_scaled_group(totals, weights, inputs, ahead);
    } else {
      add_inputs<F, kGroupSize>(totals, weights, inputs, 0, ahead);
    }
  }
  RINGSERVE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    results[r][0] = totals[r][0];
    results[r][1] = totals[r][1];
  }
}

// Widening FP8 needs registers of its own, so the sums of more rows than this would spill.
constexpr int kMaxFp8Rows = 8;

template <class F, int Rows>
  requires(kIsFp8<F> && Rows <= kMaxFp8Rows)
[[gnu::noinline]] void multiply_tile(const Matrix& matrix, int tile, const InputGroup<F>* inputs,
                                     Lookahead ahead, Floats (*results)[2]) {
  WeightGroup<F> weights(matrix, tile);
  const float* scales = tile_scales(matrix, tile);
  for (int first = 0; first < matrix.inputs; first += matrix.scale_group, scales += kTileLanes) {
    for (int v = 0; v < 2; ++v) prefetch<kFetchLevel>(scales + 4 * kTileLanes + v * kLanes);
    Floats sums[Rows][2] = {};
    const unsigned end = min(first + matrix.scale_group, matrix.inputs);
    for (unsigned i = first; i < end; i += kScaleAlignment) {
      add_inputs<F, kScaleAlignment>(sums, weights, inputs + i / kGroupSize * F::kRows,
                                     i % kGroupSize, ahead);
      if ((i + kScaleAlignment) % kGroupSize == 0) ++weights;
    }
    RINGSERVE_UNROLL
    for (int v = 0; v < 2; ++v) {
      RINGSERVE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        results[r][v] =
            fma(sums[r][v], load(scales + v * kLanes), first == 0 ? Floats{} : results[r][v]);
      }
    }
  }
}

template <class F, int Rows>
  requires(kIsFp8<F> && Rows > kMaxFp8Rows)
void multiply_tile(const Matrix& matrix, int tile, const InputGroup<F>* inputs, Lookahead ahead,
                   Floats (*results)[2]) {
  constexpr int kHalf = Rows / 2;
  multiply_tile<F, kHalf>(matrix, tile, inputs, ahead, results);
  multiply_tile<F, Rows - kHalf>(matrix, tile, inputs + kHalf, {ahead.address, 0}, results + kHalf);
}

// With one pass over the weights (decode), prefetch a fixed distance ahead. With several (prefill),
// each pass prefetches a part of the next task's tiles, so that the memory bus is busy throughout.
template <class F>
Lookahead look_ahead(const Matrix& matrix, int tile, int pass, int passes) {
  const char* address = reinterpret_cast<const char*>(WeightGroup<F>(matrix, tile).values(0));
  if (passes == 1) return {address + kStreamDistance, kCacheLine};
  const size_t bytes = count_groups(matrix.inputs) * WeightGroup<F>::kPartBytes;
  const int stride = divide_up(kCacheLine, passes), first = pass * stride;
  if (first >= kCacheLine) return {address, 0};
  return {address + bytes * tiles_per_group(matrix) + bytes * first / kCacheLine,
          min(stride, kCacheLine - first)};
}

// Calls product<Rows>(tile, pass, inputs, results) for each tile of a task and each pass over it,
// then adds the bias, applies the gate and stores the results.
template <class F, class Product>
RINGSERVE_INLINE void multiply_tiles(const Matmul& matmul, int first_row, int end_row,
                                     int output_group, Product product) {
  const Matrix& matrix = matmul.matrix;
  const int tiles = tiles_per_group(matrix);
  const int first_output = output_group * kGroupSize;
  const int passes = (end_row - first_row + F::kRows - 1) / F::kRows;
  for (int pass = 0; pass < passes; ++pass) {
    const int row = first_row + pass * F::kRows;
    const int rows = min(F::kRows, end_row - row);
    const InputGroup<F>* inputs = packed_row<F>(matmul.input, row, matrix.inputs);
    alignas(Floats) float outputs[F::kRows][kGroupSize];
    for (int t = 0; t < tiles; ++t) {
      const int tile = output_group * tiles + t;
      Floats results[F::kRows][2];
      with_constant<F::kRows>(rows, [&]<int Rows>() {
        product.template operator()<Rows>(tile, pass, inputs, results);
      });
      for (int r = 0; r < rows; ++r) {
        if (matrix.gated) {
          if (matrix.bias) {
            results[r][0] += load(matrix.bias + first_output + t * kLanes);
            results[r][1] += load(matrix.up_bias + first_output + t * kLanes);
          }
          store(outputs[r] + t * kLanes, gate(results[r][0], results[r][1], matmul.gating));
          continue;
        }
        for (int v = 0; v < 2; ++v) {
          const int column = t * kTileLanes + v * kLanes;
          if (matrix.bias) results[r][v] += load(matrix.bias + first_output + column);
          store(outputs[r] + column, results[r][v]);
        }
      }
    }
    if (matmul.output.data) {
      for (int r = 0; r < rows; ++r) {
        convert(outputs[r], kGroupSize, matmul.output.row(row + r) + first_output);
      }
    }
    if (matmul.packed) {
      InputGroup<F>* packed =
          packed_row<F>(matmul.packed, row, matrix.outputs) + output_group * F::kRows;
      pack_groups<F>(reinterpret_cast<const float*>(outputs), rows, packed, 1);
    }
  }
}

template <class F>
void multiply(const Matmul& matmul, int first_row, int end_row, int output_group, void*) {
  const int passes = divide_up(end_row - first_row, F::kRows);
  multiply_tiles<F>(
      matmul, first_row, end_row, output_group,
      [&]<int Rows>(int tile, int pass, const InputGroup<F>* inputs, Floats(*results)[2]) {
        const Lookahead ahead = look_ahead<F>(matmul.matrix, tile, pass, passes);
        multiply_tile<F, Rows>(matmul.matrix, tile, inputs, ahead, results);
      });
}

}  // namespace ringserve::RINGSERVE_ISA
