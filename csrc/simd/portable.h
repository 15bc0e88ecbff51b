// What an instruction set supplies to the kernels, here in the compiler's vector extension alone.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

namespace ringserve::RINGSERVE_ISA {

// One register, as lanes of 32 bits.
using Floats = float __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

// Tiles, sized so that their sums stay in registers. A matmul's tile is two vectors wide.
constexpr int kFloatRows = 4;
constexpr int kByteRows = 3;
constexpr int kAttentionRows = 3;
constexpr int kAttentionVectors = 2;

// How many runs of a matrix a thread reads side by side, and how many bytes ahead it fetches each.
constexpr int kWeightStreams = 1;
constexpr int kStreamDistance = 8192;
// The cache level into which attention prefetches a whole span of an int8 cache, or 0 for none.
constexpr int kSpanCacheLevel = 0;
// The cache level into which weights, and the next few KV blocks, are prefetched.
constexpr int kFetchLevel = 1;

// Added to the stored operand of dot_biased_bytes, where the instruction wants it unsigned.
constexpr int kByteBias = 0;
// The largest unsigned operand that dot_unsigned_bytes takes.
constexpr int kMaxUnsignedByte = 127;
// A set whose byte products are added in 16 bits defines RINGSERVE_HAS_NARROW_SUMS; see avx2.h.

constexpr bool kFusedFma = false;  // whether fma rounds only once
inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

// Loads and stores move one element for each lane, and need no alignment.
inline Words load_halves(const void* source) {
  uint16_t halves[4];
  std::memcpy(halves, source, sizeof halves);
  return Words{halves[0], halves[1], halves[2], halves[3]};
}

inline Words load_bytes(const uint8_t* source) {
  return Words{source[0], source[1], source[2], source[3]};
}

inline void store_low_halves(void* target, Words x) {
  const uint16_t halves[] = {uint16_t(x[0]), uint16_t(x[1]), uint16_t(x[2]), uint16_t(x[3])};
  std::memcpy(target, halves, sizeof halves);
}

inline void store_low_bytes(void* target, Words x) {
  const uint8_t bytes[] = {uint8_t(x[0]), uint8_t(x[1]), uint8_t(x[2]), uint8_t(x[3])};
  std::memcpy(target, bytes, sizeof bytes);
}

inline Floats load_float16(const void* source) {
  const Words halves = load_halves(source);
  const Words magnitude = halves & 0x7fff;
  const Words normal = (magnitude << 13) + ((127 - 15) << 23);
  // The last bit of 0.5 is worth 2^-24, as is that of a subnormal float16.
  const Words subnormal = Words(Floats(magnitude | std::bit_cast<uint32_t>(0.5f)) - 0.5f);
  const Words finite = magnitude < 0x0400 ? subnormal : normal;
  return Floats((magnitude < 0x7c00 ? finite : normal | 0x7f800000) | (halves & 0x8000) << 16);
}

inline void store_float16(void* target, Floats x) {
  const Words magnitude = Words(x) & 0x7fffffff;
  const Words normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = Words(Floats(magnitude) + 0.5f) & 0x7ff;
  const Words finite = magnitude < std::bit_cast<uint32_t>(0x1p-14f) ? subnormal : normal;
  const Words special = 0x7c00 | (Words(magnitude > 0x7f800000) & 0x200);
  const Words halves = magnitude < std::bit_cast<uint32_t>(0x1p16f) ? finite : special;
  store_low_halves(target, halves | (Words(x) >> 16 & 0x8000));
}

// The values of finite FP8 codes, divided by 256.
inline Floats load_fp8(const void* source) {
  const auto* codes = static_cast<const uint8_t*>(source);
  uint16_t halves[4];
  for (int i = 0; i < 4; ++i) halves[i] = uint16_t((codes[i] & 0x80) << 8 | (codes[i] & 0x7f) << 7);
  return load_float16(halves);
}

// Each byte of `indices` is below 16, and is replaced by that byte of the table.
inline Words look_up_bytes(const uint8_t* table, Words indices) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes bytes = Bytes(indices);
  for (int i = 0; i < 16; ++i) bytes[i] = table[bytes[i]];
  return Words(bytes);
}

// Each lane of `sum` gains the four products of that lane's bytes. Signed bytes are in -127..127.
inline Words dot_biased_bytes(Words sum, Words biased_bytes, Words signed_bytes) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  using Halves = uint16_t __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  const auto even = [](Words bytes) { return Halves(Shorts(Halves(bytes) << 8) >> 8); };
  const auto odd = [](Words bytes) { return Halves(Shorts(bytes) >> 8); };
  const Words pairs =
      Words(even(biased_bytes) * even(signed_bytes) + odd(biased_bytes) * odd(signed_bytes));
  return sum + Words(Ints(pairs << 16) >> 16) + Words(Ints(pairs) >> 16);
}

inline Words dot_unsigned_bytes(Words sum, Words unsigned_bytes, Words signed_bytes) {
  return dot_biased_bytes(sum, unsigned_bytes, signed_bytes);
}

}  // namespace ringserve::RINGSERVE_ISA
