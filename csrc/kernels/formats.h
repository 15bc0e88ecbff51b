// The number formats, and the one inner product that weights, keys and values all go through.
//
// One operand is stored so that each lane owns an output and holds kPack consecutive inputs of it.
// The other is broadcast. A format says how the two are encoded and multiplied:
//
//   Stored, Input   the element types of the two operands
//   Sum             a vector of running sums
//   kScaled         whether a run of elements shares a scale
//   kUnit           the factor from a loaded element to its real value
//   kCoarse         whether the stored operand has at most 8 bits of precision
//   kParts          how many multiplications one lane's kPack inputs take
//   Values          the format of attention's weights times values, whose inputs are never negative
#pragma once

#include <type_traits>

#include "kernel_set.h"
#include "simd/vector.h"

namespace ringserve::RINGSERVE_ISA {

template <class Self, class Element>
struct FloatFormat {
  using Stored = Element;
  using Input = float;
  using Sum = Floats;
  using Values = Self;
  static constexpr bool kScaled = false;
  static constexpr bool kCoarse = false;
  static constexpr float kUnit = 1;
  static constexpr int kPack = 1;
  static constexpr int kParts = 1;
  static constexpr int kRows = kFloatRows;

  static Floats stored(const Stored* lanes, int) { return load(lanes); }
  static Floats input(const float* pack, int part) { return splat(pack[part]); }
  static Sum dot(Sum sum, Floats stored, Floats input) { return fma(stored, input, sum); }
};

struct Float32 : FloatFormat<Float32, float> {
  static constexpr char kName[] = "float32";
};

struct Float16 : FloatFormat<Float16, Half> {
  static constexpr char kName[] = "float16";
};

struct Bfloat16 : FloatFormat<Bfloat16, Bfloat> {
  static constexpr char kName[] = "bfloat16";
  static constexpr bool kCoarse = true;
  static constexpr int kPack = 2;

#if defined(RINGSERVE_HAS_BFLOAT16_DOT)
  using Input = Bfloat;
  static Words stored(const Stored* lanes, int) { return load_as<Words>(lanes); }
  static Words input(const Input* pack, int) { return splat(load_as<uint32_t>(pack)); }
  static Sum dot(Sum sum, Words stored, Words input) { return dot_bfloat16(sum, stored, input); }
#else
  static constexpr int kParts = 2;
  static Floats stored(const Stored* lanes, int part) {
    // Forces a second load. Keeping the first in a register would make AVX2 spill the sums.
    if (part == 1) asm("" : "+r"(lanes));
    const Words pairs = load_as<Words>(lanes);
    return Floats(part == 0 ? pairs << 16 : pairs & 0xffff0000);
  }
#endif
};

struct Fp8 : FloatFormat<Fp8, Fp8Code> {
  static constexpr char kName[] = "fp8";
  static constexpr float kUnit = 256;
};

// FP8 beside activations that may be rounded to bfloat16.
#if defined(RINGSERVE_HAS_BFLOAT16_DOT)
struct CoarseFp8 : Bfloat16 {
  using Stored = Fp8Code;
  using Values = CoarseFp8;
  static constexpr char kName[] = "fp8 by bfloat16";
  static constexpr float kUnit = Fp8::kUnit;
  static constexpr int kPack = 4;
  static constexpr int kParts = 2;

  static Words stored(const Stored* lanes, int part) {
    return widen_fp8_pair(load_as<Words>(lanes), part);
  }
  static Words input(const Input* pack, int part) { return Bfloat16::input(pack + 2 * part, 0); }
};
#else
using CoarseFp8 = Fp8;
#endif

template <class F>
constexpr bool kIsFp8 = std::is_same_v<typename F::Stored, Fp8Code>;

struct ByteFormat {
  using Stored = int8_t;
  using Input = int8_t;
  using Sum = Words;
  static constexpr bool kScaled = true;
  static constexpr bool kCoarse = true;
  static constexpr float kUnit = 1;
  static constexpr int kPack = 4;
  static constexpr int kParts = 1;
  static constexpr int kRows = kByteRows;

  static Words stored(const Stored* lanes, int) { return load_as<Words>(lanes); }
  static Words input(const Input* pack, int) { return splat(load_as<uint32_t>(pack)); }
};

#if defined(RINGSERVE_HAS_NARROW_SUMS)
constexpr bool kNarrowSums = true;
inline Words dot_unsigned_bytes(Words sum, Words a, Words b) { return dot_narrow(sum, a, b); }
#else
constexpr bool kNarrowSums = false;
Words add_narrow(Words sum, Words narrow_sums);  // named only in code that is not instantiated
#endif

// Values times attention weights, which are unsigned. On AVX2 its sums have 16 bits.
struct Int8Values : ByteFormat {
  static constexpr int kBias = 0;
  static Sum dot(Sum sum, Words stored, Words input) {
    return dot_unsigned_bytes(sum, input, stored);
  }
};

struct Int8 : ByteFormat {
  using Values = Int8Values;
  static constexpr char kName[] = "int8";
  static constexpr int kBias = kByteBias;
  static Sum dot(Sum sum, Words stored, Words input) {
    return dot_biased_bytes(sum, stored, input);
  }
};

template <class... Formats>
struct FormatList {};
using AllFormats = FormatList<Float32, Float16, Bfloat16, Int8, Fp8, CoarseFp8>;

// sums[r][v] += (the kPack inputs at inputs + r * input_stride) . (each lane at stored(v))
template <class F, int Rows, int Vectors, class Address>
RINGSERVE_INLINE void accumulate(typename F::Sum (&sums)[Rows][Vectors], Address stored,
                                 const typename F::Input* inputs, int input_stride) {
  RINGSERVE_UNROLL
  for (int part = 0; part < F::kParts; ++part) {
    decltype(F::stored(nullptr, 0)) columns[Vectors];
    RINGSERVE_UNROLL
    for (int v = 0; v < Vectors; ++v) columns[v] = F::stored(stored(v), part);
    RINGSERVE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const auto input = F::input(inputs + r * input_stride, part);
      RINGSERVE_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = F::dot(sums[r][v], columns[v], input);
    }
  }
}

// The functions below work on whole vectors: `count` is rounded up, and the source padded with 0.

// The maximum keeps a NaN, so that it propagates through the scale to the result.
RINGSERVE_INLINE Words magnitudes_by_lane(const float* source, int count) {
  Words largest = magnitude_bits(load(source));
  for (int i = kLanes; i < count; i += kLanes) {
    largest = max(largest, magnitude_bits(load(source + i)));
  }
  return largest;
}

// The magnitudes that an activation's scale must map to at most 127. With 16-bit sums that includes
// the sum of each neighbouring pair, so that nothing saturates.
RINGSERVE_INLINE Words input_magnitudes(const float* source, int count) {
  Words largest = magnitudes_by_lane(source, count);
  for (int i = 0; kNarrowSums && i < count; i += kLanes) {
    largest = max(largest, magnitude_bits(add_partners<1>(load(source + i))));
  }
  return largest;
}

// Every lane of the result holds it.
RINGSERVE_INLINE Floats largest_magnitude(const float* source, int count) {
  return Floats(max_lanes(magnitudes_by_lane(source, count)));
}

inline Floats reciprocal_or_zero(Floats scale) { return scale > 0x1p-120f ? 1.0f / scale : 0.0f; }

// Stores round(source * inverse) + bias, and returns the rounded values' sums by lane.
RINGSERVE_INLINE Words quantize(const float* source, int count, Floats inverse, int bias,
                                int8_t* target) {
  Words sums{};
  for (int i = 0; i < count; i += kLanes) {
    const Words rounded = Words(fma(load(source + i), inverse, splat(kRounder)));
    store_low_bytes(target + i, rounded + uint32_t(bias));
    sums += rounded - kRounderBits;
  }
  return sums;
}

template <class Source, class Target>
RINGSERVE_INLINE void convert(const Source* source, int count, Target* target) {
  for (int i = 0; i < count; i += kLanes) store(target + i, load(source + i));
}

struct InputScale {
  float scale;
  uint32_t first_sum;  // starting a sum here cancels the stored operand's bias
};

template <class F>
RINGSERVE_INLINE InputScale encode_input(const float* source, int count,
                                         typename F::Input* target) {
  if constexpr (F::kScaled) {
    const Floats scale = Floats(max_lanes(input_magnitudes(source, count))) * (1.0f / 127);
    const Words sums = quantize(source, count, reciprocal_or_zero(scale), 0, target);
    return {scale[0], sum_lanes(sums)[0] * uint32_t(-F::kBias)};
  } else {
    convert(source, count, target);
    return {1, 0};
  }
}

// Copies `count` elements, a multiple of kPack, to one lane of vectors that lie `stride` apart.
template <class F>
RINGSERVE_INLINE void scatter_packs(const typename F::Stored* source, int count,
                                    typename F::Stored* lane, int stride) {
  for (int i = 0; i < count / F::kPack; ++i) {
    std::memcpy(lane + i * stride, source + i * F::kPack, sizeof(*source) * F::kPack);
  }
}

}  // namespace ringserve::RINGSERVE_ISA
