// Vector arithmetic for every instruction set, over the header that the build names.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#include RINGSERVE_ISA_HEADER

// A tile's sums stay in registers only if the loops over them are unrolled and inlined.
#define RINGSERVE_INLINE [[gnu::always_inline]] inline
#define RINGSERVE_UNROLL _Pragma("GCC unroll 32")

namespace ringserve::RINGSERVE_ISA {

constexpr int kLanes = sizeof(Floats) / sizeof(float);
using Ints = int32_t __attribute__((vector_size(sizeof(Floats))));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.44269504089f;
// Adding this to a float below 2^22 rounds it to an integer, which the sum's low bits then hold.
constexpr float kRounder = 0x1.8p23f;
constexpr uint32_t kRounderBits = std::bit_cast<uint32_t>(kRounder);

struct Half {
  uint16_t bits;
};
struct Bfloat {
  uint16_t bits;
};

struct Fp8Code {
  uint8_t bits;  // E4M3, without infinities
};

inline Floats splat(float x) { return x - Floats{}; }
inline Words splat(uint32_t x) { return x + Words{}; }

template <class T>
inline T load_as(const void* source) {
  T x;
  std::memcpy(&x, source, sizeof x);
  return x;
}

inline Floats load(const float* source) { return load_as<Floats>(source); }
inline Floats load(const Half* source) { return load_float16(source); }
inline Floats load(const Bfloat* source) { return Floats(load_halves(source) << 16); }
// In units of 256, because a code becomes a float16 by shifting alone, subnormals included.
inline Floats load(const Fp8Code* source) { return load_fp8(source); }

// To the nearest even bfloat16, still as a float. A NaN stays one.
inline Floats round_to_bfloat(Floats x) {
  const Words bits = Words(x);
  return Floats((x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & 0xffff0000);
}

inline void store(float* target, Floats x) { std::memcpy(target, &x, sizeof x); }
inline void store(Half* target, Floats x) { store_float16(target, x); }
inline void store(Bfloat* target, Floats x) {
#if defined(RINGSERVE_HAS_BFLOAT16_DOT)
  store_bfloat16(target, x);
#else
  store_low_halves(target, Words(round_to_bfloat(x)) >> 16);
#endif
}

inline Floats to_floats(Floats x) { return x; }
inline Floats to_floats(Words x) { return __builtin_convertvector(Ints(x), Floats); }

// For scalars and vectors. If either operand is a NaN, the result is b.
template <class T>
constexpr T max(T a, T b) {
  return a > b ? a : b;
}

template <class T>
constexpr T min(T a, T b) {
  return a < b ? a : b;
}

// |x| as bits. These order as the numbers do and put NaN above infinity, so a maximum keeps it.
inline Words magnitude_bits(Floats x) { return Words(x) & 0x7fffffff; }

// To the nearest even code, from units of 1. Anything too large becomes the largest.
inline void store(Fp8Code* target, Floats x) {
  const Floats magnitude = min(Floats(magnitude_bits(x)), splat(448.0f));
  const Words bits = Words(magnitude);
  const Words normal = (bits - ((127 - 7) << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  const Words subnormal = Words(magnitude + 0x1p14f) & 0xf;  // the sum's last bit is worth 2^-9
  store_low_bytes(target, (magnitude < 0x1p-6f ? subnormal : normal) | (Words(x) >> 24 & 0x80));
}

inline Ints lane_indices() {
  return []<int... Lane>(std::integer_sequence<int, Lane...>) {
    return Ints{Lane...};
  }(std::make_integer_sequence<int, kLanes>{});
}

// The first `count` lanes of x, then `rest`.
inline Floats keep_first(Floats x, int count, float rest = 0) {
  return lane_indices() < count ? x : splat(rest);
}

// Lane i of the result is lane index(i) of a followed by b.
template <class Vector, class Index>
RINGSERVE_INLINE Vector shuffle(Vector a, Vector b, Index) {
  return [=]<int... Lane>(std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Index{}(Lane)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){Index{}(Lane)...});
#endif
  }(std::make_integer_sequence<int, sizeof(Vector) / sizeof(a[0])>{});
}

// Adds to each lane the one whose index differs in the bit `Distance`.
template <int Distance>
RINGSERVE_INLINE Floats add_partners(Floats x) {
  return x + shuffle(x, x, [](int lane) { return lane ^ Distance; });
}

// Combines the lanes as a fixed tree. Every lane holds the result.
template <int Distance = kLanes / 2, class Vector, class Combine>
RINGSERVE_INLINE Vector reduce(Vector x, Combine combine) {
  if constexpr (Distance == 0) {
    return x;
  } else {
    const Vector swapped = shuffle(x, x, [](int lane) { return lane ^ Distance; });
    return reduce<Distance / 2>(combine(x, swapped), combine);
  }
}

// Lane i < 4 of the result combines the lanes of x[i], for less than half the work of four trees.
template <class Vector, class Combine>
RINGSERVE_INLINE Vector reduce_four(const Vector* x, Combine combine) {
  const auto halve = [combine](Vector a, Vector b) {
    return combine(shuffle(a, b, [](int lane) { return 2 * lane; }),
                   shuffle(a, b, [](int lane) { return 2 * lane + 1; }));
  };
  Vector all = halve(halve(x[0], x[1]), halve(x[2], x[3]));
  for (int lanes = kLanes; lanes > 4; lanes /= 2) all = halve(all, all);
  return all;
}

template <class Vector>
inline Vector sum_lanes(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return a + b; });
}

template <class Vector>
inline Vector max_lanes(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return max(a, b); });
}

// 2^x for x <= 127, within 3e-7 or, for a result that is then rounded to 8 bits, within 1e-4.
// Exactly 1 at 0 and exactly 0 from -127 down; a NaN stays one.
template <bool Coarse = false>
inline Floats exp2(Floats x) {
#if defined(RINGSERVE_HAS_SCALE)
  const Floats fraction = minus_nearest_integer(x);
  const auto scale = [=](Floats power) { return times_power_of_two(power, x - fraction); };
#else
  x = max(splat(-127.0f), x);
  const Floats shifted = x + (kRounder + 127);  // its low bits are the result's exponent field
  const Floats fraction = x - (shifted - (kRounder + 127));
  const auto scale = [=](Floats power) { return power * Floats(Words(shifted) << 23); };
#endif
  Floats power;
  if constexpr (Coarse) {
    power = fma(splat(5.500893e-2f), fraction, splat(2.4221096e-1f));
    power = fma(power, fraction, splat(6.9328293e-1f));
  } else {
    power = fma(splat(1.32647272e-3f), fraction, splat(9.67151265e-3f));
    power = fma(power, fraction, splat(5.55073374e-2f));
    power = fma(power, fraction, splat(2.40222421e-1f));
    power = fma(power, fraction, splat(6.93146978e-1f));
  }
  return scale(fma(power, fraction, splat(1.0f)));
}

// numerator / (1 + e^-x)
inline Floats times_sigmoid(Floats numerator, Floats x) {
  return numerator / (1.0f + exp2(min(splat(126.0f), x * -kLog2E)));
}

// cap * tanh(x / cap)
inline Floats soft_cap(Floats x, float cap) {
  return times_sigmoid(splat(2 * cap), x * (2 / cap)) - cap;
}

// Calls body.operator()<count>(), for a count in 1..Limit that is known only at run time.
template <int Limit, class Body>
RINGSERVE_INLINE void with_constant(int count, Body body) {
  if constexpr (Limit > 1) {
    if (count < Limit) return with_constant<Limit - 1>(count, body);
  }
  body.template operator()<Limit>();
}

}  // namespace ringserve::RINGSERVE_ISA
