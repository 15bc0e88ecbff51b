// NEON with the dot product extension (Armv8.2). simd/portable.h says what each name means.
#pragma once

#include <arm_neon.h>

#include <cstdint>
#include <cstring>

namespace ringserve::RINGSERVE_ISA {

using Floats = float __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

constexpr int kFloatRows = 12;
constexpr int kByteRows = 6;
constexpr int kAttentionRows = 6;
constexpr int kAttentionVectors = 4;
constexpr int kWeightStreams = 1;
constexpr int kStreamDistance = 8192;
constexpr int kSpanCacheLevel = 0;
constexpr int kFetchLevel = 1;
// sdot takes two signed operands.
constexpr int kByteBias = 0;
constexpr int kMaxUnsignedByte = 127;

constexpr bool kFusedFma = true;
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

inline uint16x4_t load_four_halves(const void* source) {
  return vreinterpret_u16_u8(vld1_u8(static_cast<const uint8_t*>(source)));
}

inline Words load_halves(const void* source) { return vmovl_u16(load_four_halves(source)); }

inline Words load_bytes(const uint8_t* source) {
  uint32_t four;
  std::memcpy(&four, source, sizeof four);
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
}

inline void store_low_halves(void* target, Words x) {
  vst1_u8(static_cast<uint8_t*>(target), vreinterpret_u8_u16(vmovn_u32(x)));
}

inline void store_low_bytes(void* target, Words x) {
  const uint16x4_t halves = vmovn_u32(x);
  const uint8x8_t bytes = vmovn_u16(vcombine_u16(halves, halves));
  std::memcpy(target, &bytes, 4);
}

inline Floats load_float16(const void* source) {
  return vcvt_f32_f16(vreinterpret_f16_u16(load_four_halves(source)));
}

inline void store_float16(void* target, Floats x) {
  vst1_u8(static_cast<uint8_t*>(target), vreinterpret_u8_f16(vcvt_f16_f32(x)));
}

inline Floats load_fp8(const void* source) {
  uint32_t four;
  std::memcpy(&four, source, sizeof four);
  const int16x4_t codes = vget_low_s16(vshll_n_s8(vcreate_s8(four), 7));
  return vcvt_f32_f16(vreinterpret_f16_s16(vbic_s16(codes, vdup_n_s16(0x4000))));
}

inline Words look_up_bytes(const uint8_t* table, Words indices) {
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}

inline Words dot_biased_bytes(Words sum, Words biased_bytes, Words signed_bytes) {
  return Words(vdotq_s32(int32x4_t(sum), int8x16_t(biased_bytes), int8x16_t(signed_bytes)));
}

inline Words dot_unsigned_bytes(Words sum, Words unsigned_bytes, Words signed_bytes) {
  return dot_biased_bytes(sum, unsigned_bytes, signed_bytes);
}

}  // namespace ringserve::RINGSERVE_ISA
