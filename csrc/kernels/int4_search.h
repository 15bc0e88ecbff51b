// Rounds weights to int4, with a search for each group's scale and zero point.
//
// The plain choice maps a group's extremes to the first and the last code. A finer grid that clips
// an extreme, or one shifted by a step, often leaves less error in all. Each lane takes one group.
#pragma once

#include "kernel_set.h"
#include "simd/vector.h"

namespace ringserve::RINGSERVE_ISA {

constexpr float kLastCode = 15;

inline Floats nearest_integer(Floats x) { return x + kRounder - kRounder; }

// The codes of a group, minus its zero point, run from -zero to kLastCode - zero.
struct Grid {
  Floats inverse_scale, zero;

  Floats steps(Floats x) const {
    return nearest_integer(min(max(x * inverse_scale, -zero), kLastCode - zero));
  }
};

inline Floats inverse_or_zero(Floats x) { return x > 0x1p-120f ? 1.0f / x : 0.0f; }

// For the codes that a grid gives, the scale of least squared error, and by how much that error is
// below the error of all zeros.
struct Fit {
  Floats scale, zero, gain;
};

inline Fit fit(Grid grid, const Floats* values, const Floats* importance) {
  Floats products{}, squares{};
  RINGSERVE_UNROLL
  for (int i = 0; i < kGroupSize; ++i) {
    const Floats steps = grid.steps(values[i]), weighted = steps * importance[i];
    products = fma(weighted, values[i], products);
    squares = fma(weighted, steps, squares);
  }
  const Floats scale = products * inverse_or_zero(squares);
  return {scale, grid.zero, scale * products};
}

inline Fit search_grids(const Floats* values, const Floats* importance) {
  Floats lowest{}, highest{};
  for (int i = 0; i < kGroupSize; ++i) {
    lowest = min(lowest, values[i]);
    highest = max(highest, values[i]);
  }
  const Floats inverse_range = inverse_or_zero(highest - lowest);
  Fit best{(highest - lowest) / kLastCode, {}, splat(-1.0f)};
  const auto consider = [&](Grid grid) {
    const Fit each = fit(grid, values, importance);
    const auto better = each.gain > best.gain;
    best = {better ? each.scale : best.scale, better ? each.zero : best.zero,
            better ? each.gain : best.gain};
  };
  for (float steps = 13.5f; steps <= 18; steps += 0.25f) {  // across the group's range
    const Floats inverse_scale = steps * inverse_range;
    // The two whole zero points around the one that would centre the grid on the range.
    const Floats centred = (kLastCode - (lowest + highest) * inverse_scale) * 0.5f;
    for (const float side : {-0.5f, 0.5f}) {
      const Floats zero = nearest_integer(min(max(centred + side, Floats{}), splat(kLastCode)));
      consider({inverse_scale, zero});
    }
  }
  consider({inverse_or_zero(best.scale), best.zero});
  return best;
}

inline void quantize_int4(const Int4Row& row) {
  for (int first = 0; first < row.width; first += kLanes * kGroupSize) {
    const int count = min(row.width - first, kLanes * kGroupSize);
    Floats values[kGroupSize], importance[kGroupSize];
    const auto transpose = [&](const float* source, Floats* target) {
      auto* lanes = reinterpret_cast<float (*)[kLanes]>(target);
      if (count < kLanes * kGroupSize) std::memset(target, 0, sizeof values);
      for (unsigned i = 0; i < unsigned(count); ++i) {
        lanes[i % kGroupSize][i / kGroupSize] = source[first + i];
      }
    };
    transpose(row.values, values);
    transpose(row.importance, importance);

    const Fit best = search_grids(values, importance);
    const Floats scale = round_to_bfloat(best.scale);
    const Grid grid{inverse_or_zero(scale), best.zero};
    uint8_t codes[kGroupSize][kLanes];
    for (int i = 0; i < kGroupSize; ++i) {
      store_low_bytes(codes[i], Words(grid.steps(values[i]) + grid.zero + kRounder));
    }
    for (unsigned i = 0; i < unsigned(count); ++i) {
      row.codes[first + i] = codes[i % kGroupSize][i / kGroupSize];
    }
    for (int lane = 0; lane * kGroupSize < count; ++lane) {
      row.scales[first / kGroupSize + lane] = scale[lane];
      row.zero_points[first / kGroupSize + lane] = uint8_t(best.zero[lane]);
    }
  }
}

}  // namespace ringserve::RINGSERVE_ISA
