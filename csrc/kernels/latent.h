// Latent attention's cached vector serves as most of the key and as the whole value.
//
// The pool holds it once, in the layout of keys (see cache.h). Attention transposes one span at a
// time into the layout of values, in the thread's own memory, where all query heads read it.
#pragma once

#include "kernels/formats.h"

namespace ringserve::RINGSERVE_ISA {

// Transposes a square of kSide tokens and kSide dimensions in registers.
template <class F>
class LatentSquare {
 public:
  static constexpr int kSide = min(kLanes, kMinBlockSize);

  RINGSERVE_INLINE static void transpose(const typename F::Stored* source, size_t source_stride,
                                         typename F::Stored* target, size_t target_stride) {
    Row rows[kRows];
    RINGSERVE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      rows[i] = load_as<Row>(source + i * source_stride);
      if constexpr (F::kScaled) rows[i] ^= Element(F::kBias);  // values have no bias
      rows[i] = shuffle(rows[i], rows[i], [](int e) {
        return e / kCell * kCell + e % F::kPack * F::kPack + e % kCell / F::kPack;
      });
    }
    // The rows now form a square of cells. Each round of interleaving transposes one bit of it.
    RINGSERVE_UNROLL
    for (int round = 1; round < kRows; round *= 2) {
      Row next[kRows];
      RINGSERVE_UNROLL
      for (int i = 0; i < kRows / 2; ++i) {
        next[2 * i] = interleave<0>(rows[i], rows[i + kRows / 2]);
        next[2 * i + 1] = interleave<1>(rows[i], rows[i + kRows / 2]);
      }
      RINGSERVE_UNROLL
      for (int i = 0; i < kRows; ++i) rows[i] = next[i];
    }
    RINGSERVE_UNROLL
    for (int i = 0; i < kRows; ++i) std::memcpy(target + i * target_stride, rows + i, sizeof(Row));
  }

 private:
  template <int Bytes>
  using Unsigned =
      std::conditional_t<Bytes == 1, uint8_t, std::conditional_t<Bytes == 2, uint16_t, uint32_t>>;
  using Element = Unsigned<sizeof(typename F::Stored)>;
  using Pack = Unsigned<sizeof(Element) * F::kPack>;
  typedef Element Row __attribute__((vector_size(kSide * sizeof(Pack))));
  typedef Pack Packs __attribute__((vector_size(kSide * sizeof(Pack))));
  static constexpr int kRows = kSide / F::kPack;
  static constexpr int kCell = F::kPack * F::kPack;  // kPack dimensions of kPack tokens

  // The cells of one half of a and of b, in turn.
  template <int Half>
  RINGSERVE_INLINE static Row interleave(Row a, Row b) {
    return Row(shuffle(Packs(a), Packs(b), [](int pack) {
      const int cell = pack / F::kPack;
      return cell % 2 * kSide + (Half * kRows + cell) / 2 * F::kPack + pack % F::kPack;
    }));
  }
};

// Copies tokens first..end-1 of a block's latents, and the block's scales, to a part of values.
template <class F>
void transpose_latents(const CacheView& cache, const std::byte* latents, int first, int end,
                       std::byte* values) {
  using Square = LatentSquare<F>;
  const auto* source = reinterpret_cast<const typename F::Stored*>(latents);
  auto* target = reinterpret_cast<typename F::Stored*>(values);
  const size_t block_size = cache.block_size, size = cache.value_size;
  for (size_t token = first; token < size_t(end); token += Square::kSide) {
    for (size_t d = 0; d < size; d += Square::kSide) {
      Square::transpose(source + d * block_size + token * F::kPack, block_size * F::kPack,
                        target + token * size + d * F::kPack, size * F::kPack);
    }
  }
  if constexpr (F::kScaled) {
    const size_t offset = cache.value_scales_offset;
    std::memcpy(values + offset, latents + offset, block_size * sizeof(float));
  }
}

}  // namespace ringserve::RINGSERVE_ISA
