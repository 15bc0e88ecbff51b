// AVX2 with FMA and F16C. simd/portable.h says what each name means.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace ringserve::RINGSERVE_ISA {

using Floats = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));

constexpr int kFloatRows = 6;
constexpr int kByteRows = 4;
constexpr int kAttentionRows = 4;
constexpr int kAttentionVectors = 2;
// Zen 3 reads four streams about a third faster than one, however far ahead that one is fetched.
constexpr int kWeightStreams = 4;
constexpr int kStreamDistance = 768;
constexpr int kSpanCacheLevel = 1;
constexpr int kFetchLevel = 1;
constexpr int kByteBias = 128;
// vpmaddubsw adds each pair of products in 16 bits, so the broadcast operand is scaled to make such
// sums fit. Moving signs between the operands instead keeps a third of a bit, for 30% more time.
#define RINGSERVE_HAS_NARROW_SUMS
constexpr int kMaxUnsignedByte = 254;  // bounds the sum of eight, so that times 127 it fits 16 bits

constexpr bool kFusedFma = true;
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Words load_halves(const void* source) {
  return Words(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i_u*>(source))));
}

inline Words load_bytes(const uint8_t* source) {
  return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
}

inline void store_low_halves(void* target, Words x) {
  const __m256i low = __m256i(x & 0xffff);
  _mm_storeu_si128(static_cast<__m128i_u*>(target),
                   _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

inline void store_low_bytes(void* target, Words x) {
  const __m256i low = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  _mm_storeu_si64(
      target, _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

inline Floats load_float16(const void* source) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i_u*>(source)));
}

inline void store_float16(void* target, Floats x) {
  _mm_storeu_si128(static_cast<__m128i_u*>(target), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

inline Floats load_fp8(const void* source) {
  const __m128i codes = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(source)), 7);
  return _mm256_cvtph_ps(codes & _mm_set1_epi16(~0x4000));
}

inline Words look_up_bytes(const uint8_t* table, Words indices) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(table));
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytes), __m256i(indices)));
}

// Each lane holds two sums of 16 bits.
inline Words dot_narrow(Words sums, Words unsigned_bytes, Words signed_bytes) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes));
  sums = Words(_mm256_add_epi16(__m256i(sums), pairs));
  // Without this barrier, GCC regroups a run of these sums as a tree and spills registers.
  asm("" : "+x"(sums));
  return sums;
}

inline Words add_narrow(Words sum, Words narrow_sums) {
  sum += Words(_mm256_madd_epi16(__m256i(narrow_sums), _mm256_set1_epi16(1)));
  asm("" : "+x"(sum));
  return sum;
}

inline Words dot_biased_bytes(Words sum, Words biased_bytes, Words signed_bytes) {
  return add_narrow(sum, dot_narrow(Words{}, biased_bytes, signed_bytes));
}

}  // namespace ringserve::RINGSERVE_ISA
