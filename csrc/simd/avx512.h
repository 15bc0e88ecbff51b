// AVX-512 with VNNI, and with BF16 and VBMI where the compiler is told that it may use them.
// simd/portable.h says what each name means.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cstdint>

namespace ringserve::RINGSERVE_ISA {

using Floats = float __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

constexpr int kFloatRows = 12;
constexpr int kByteRows = 6;
constexpr int kAttentionRows = 6;
constexpr int kAttentionVectors = 4;
#if defined(RINGSERVE_ZEN4)
// Prefetching only into L2 takes 5% off the time of Zen 4's matmuls, and a third off attention's.
constexpr int kWeightStreams = 1;
constexpr int kStreamDistance = 6144;
constexpr int kSpanCacheLevel = 0;
constexpr int kFetchLevel = 2;
#elif defined(__AVX512BF16__)
// On Zen 5, prefetching only into L2 makes matmuls 10% slower.
constexpr int kWeightStreams = 1;
constexpr int kStreamDistance = 8192;
constexpr int kSpanCacheLevel = 0;
constexpr int kFetchLevel = 1;
#else
// Ice Lake reads eight streams about a quarter faster than one, however far ahead that one is
// prefetched. With four, decode is 5% slower and prefill 10% faster.
constexpr int kWeightStreams = 8;
constexpr int kStreamDistance = 512;
constexpr int kSpanCacheLevel = 2;
constexpr int kFetchLevel = 1;
#endif
constexpr int kByteBias = 128;
constexpr int kMaxUnsignedByte = 255;

constexpr bool kFusedFma = true;
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline Words load_halves(const void* source) {
  return Words(_mm512_cvtepu16_epi32(_mm256_loadu_epi16(source)));
}

inline Words load_bytes(const uint8_t* source) {
  return Words(_mm512_cvtepu8_epi32(_mm_loadu_epi8(source)));
}

inline void store_low_halves(void* target, Words x) {
  _mm256_storeu_epi16(target, _mm512_cvtepi32_epi16(__m512i(x)));
}

inline void store_low_bytes(void* target, Words x) {
  _mm_storeu_epi8(target, _mm512_cvtepi32_epi8(__m512i(x)));
}

inline Floats load_float16(const void* source) {
  return _mm512_cvtph_ps(_mm256_loadu_epi16(source));
}

inline void store_float16(void* target, Floats x) {
  _mm256_storeu_epi16(target, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

inline Floats load_fp8(const void* source) {
  const __m256i codes = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_epi8(source)), 7);
  return _mm512_cvtph_ps(codes & _mm256_set1_epi16(~0x4000));
}

inline Words look_up_bytes(const uint8_t* table, Words indices) {
  return Words(
      _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_epi8(table)), __m512i(indices)));
}

#define RINGSERVE_HAS_SCALE
inline Floats minus_nearest_integer(Floats x) { return _mm512_reduce_ps(x, _MM_FROUND_NO_EXC); }
inline Floats times_power_of_two(Floats x, Floats power) { return _mm512_scalef_ps(x, power); }

// Assembly, because GCC 12 copies the accumulator before and after the intrinsic.
inline Words dot_unsigned_bytes(Words sum, Words unsigned_bytes, Words signed_bytes) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sum;
}

inline Words dot_biased_bytes(Words sum, Words biased_bytes, Words signed_bytes) {
  return dot_unsigned_bytes(sum, biased_bytes, signed_bytes);
}

#if defined(__AVX512BF16__)
#define RINGSERVE_HAS_BFLOAT16_DOT
inline Floats dot_bfloat16(Floats sum, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

inline void store_bfloat16(void* target, Floats x) {
  _mm256_storeu_epi16(target, __m256i(_mm512_cvtneps_pbh(x)));
}

// The low and the high byte of each FP8 magnitude as a bfloat16, in load_fp8's units.
struct Fp8Tables {
  alignas(64) uint8_t bytes[2][128], pairs[2][64];

  constexpr Fp8Tables() : bytes{}, pairs{} {
    for (int code = 0; code < 128; ++code) {
      const int steps = code < 8 ? code : (8 + code % 8) << (code / 8 - 1);
      const uint32_t bits = std::bit_cast<uint32_t>(float(steps) * 0x1p-17f);
      bytes[0][code] = uint8_t(bits >> 16);
      bytes[1][code] = uint8_t(bits >> 24);
    }
    for (int i = 0; i < 128; ++i) {
      pairs[i / 64][i % 64] = uint8_t(i % 64 / 4 * 4 + i / 64 * 2 + i % 4 / 2 + i % 2 * 64);
    }
  }
};

// The first or the second pair of each lane's four FP8 codes, as bfloat16. By tables, because the
// dot product would read a shifted subnormal as zero.
inline Words widen_fp8_pair(Words codes, int pair) {
  static constexpr Fp8Tables kTables;
  const auto look_up = [codes](const uint8_t* table) {
    return _mm512_permutex2var_epi8(_mm512_load_si512(table), __m512i(codes),
                                    _mm512_load_si512(table + 64));
  };
  const __m512i high = look_up(kTables.bytes[1]) | __m512i(codes & 0x80808080);
  return Words(_mm512_permutex2var_epi8(look_up(kTables.bytes[0]),
                                        _mm512_load_si512(kTables.pairs[pair]), high));
}
#endif

}  // namespace ringserve::RINGSERVE_ISA
