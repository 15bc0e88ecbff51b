// Matmuls over weights of 4 bits, which stay at 4 bits in memory.
//
// A code is widened to a byte, and multiplied with int8's packed activations. For a few rows the
// bytes exist only in registers. For many, a task's tiles are widened once into the thread's
// scratch memory. Both ways give the same bits.
#pragma once

#include "kernels/matmul.h"

namespace ringserve::RINGSERVE_ISA {

constexpr uint32_t kEachByte = 0x01010101;

// AVX2 adds byte products in 16 bits, and int8 has to widen each such sum at once. With a bias of
// 16, a widened code stays under 32, so a whole group's products fit: half the multiplications.
constexpr int kCodeBiasShift = kNarrowSums ? 3 : 0;
constexpr int kCodeBias = Int8::kBias >> kCodeBiasShift;

// A format says what a code's value is, in units of kUnit. `widen` takes a code in each byte, and
// gives its value plus kCodeBias. Each byte of `offsets` is that bias minus the zero point.
struct Int4 {
  static constexpr char kName[] = "int4";
  static constexpr bool kZeroPoints = true;
  static constexpr float kUnit = 1;

  static Words widen(Words codes, Words offsets) {
    using Bytes = uint8_t __attribute__((vector_size(sizeof(Words))));
    return Words(Bytes(codes) + Bytes(offsets));
  }
};

// E2M1, the codes of MXFP4 and NVFP4.
struct Fp4 {
  static constexpr char kName[] = "fp4";
  static constexpr bool kZeroPoints = false;
  static constexpr float kUnit = 0.5f;

  struct Table {
    uint8_t bytes[16];

    constexpr Table() : bytes{} {
      constexpr int kMagnitudes[] = {0, 1, 2, 3, 4, 6, 8, 12};
      for (int code = 0; code < 8; ++code) {
        bytes[code] = uint8_t(kCodeBias + kMagnitudes[code]);
        bytes[code + 8] = uint8_t(kCodeBias - kMagnitudes[code]);
      }
    }
  };

  static Words widen(Words codes, Words) {
    static constexpr Table kTable;
    return look_up_bytes(kTable.bytes, codes);
  }
};

// Walks along the inputs of one tile. Its codes lie in streams as in WeightGroup, but each byte
// holds two: one of the tile's first vector in its low half, and one of the second in its high
// half. The scales follow the last stream, as [tiles][inputs / scale_group][kTileLanes], each run
// with its zero points after it, two to a byte like the codes.
template <class C>
class FourBitTile {
 public:
  static constexpr int kScaleBytes = kTileLanes * sizeof(Bfloat) + C::kZeroPoints * kLanes;
  static constexpr int kPartBytes = kPartInputs * kLanes;
  static constexpr int kPartLines = kPartBytes / kCacheLine;
  // The cache lines that one group's codes and scales can touch.
  static constexpr int kLines = kWeightStreams * kPartLines + divide_up(kScaleBytes, kCacheLine);

  static size_t count_scales(const Matrix& matrix) {
    return divide_up(round_up(matrix.inputs, kGroupSize), matrix.scale_group);
  }

  static void measure(Matrix& matrix) {
    const size_t tiles = count_tiles(matrix);
    matrix.streams = lay_out_streams(tiles * count_groups(matrix.inputs) * kPartBytes);
    matrix.bytes =
        kWeightStreams * matrix.streams.bytes + tiles * count_scales(matrix) * kScaleBytes;
  }

  FourBitTile(const Matrix& matrix, int tile)
      : part_(matrix.streams.data + size_t(tile) * count_groups(matrix.inputs) * kPartBytes),
        scales_(matrix.streams.data + kWeightStreams * matrix.streams.bytes +
                tile * count_scales(matrix) * kScaleBytes),
        stream_bytes_(matrix.streams.bytes),
        scale_group_(matrix.scale_group),
        unscaled_(matrix.scale_group) {}

  void next_group() { part_ += kPartBytes; }

  // Moves past inputs that share their scales.
  void pass_inputs(int count) {
    if ((unscaled_ -= count) > 0) return;
    unscaled_ = scale_group_;
    scales_ += kScaleBytes;
  }

  // [lane][Int8::kPack], for an input of the group that starts a pack.
  uint8_t* codes(unsigned input) const {
    return reinterpret_cast<uint8_t*>(part_ + input / kPartInputs * stream_bytes_ +
                                      input % kPartInputs * kLanes);
  }
  Bfloat* scales() const { return reinterpret_cast<Bfloat*>(scales_); }
  uint8_t* zero_points() const { return reinterpret_cast<uint8_t*>(scales() + kTileLanes); }

  const void* line(unsigned index) const {
    constexpr unsigned kCodeLines = kWeightStreams * kPartLines;
    if (index >= kCodeLines) return scales_ + (index - kCodeLines) * kCacheLine;
    return part_ + index / kPartLines * stream_bytes_ + index % kPartLines * kCacheLine;
  }

  RINGSERVE_INLINE void load_scales(Floats (&values)[2], Words (&offsets)[2]) const {
    Words zeros{};
    if constexpr (C::kZeroPoints) zeros = load_bytes(zero_points());
    RINGSERVE_UNROLL
    for (int v = 0; v < 2; ++v) {
      values[v] = load(scales() + v * kLanes);
      offsets[v] = ((uint32_t{kCodeBias} - (v ? zeros >> 4 : zeros & 15)) & 255) * kEachByte;
    }
  }

  // One pack of inputs, for each of the tile's two vectors.
  RINGSERVE_INLINE void widen(unsigned input, const Words (&offsets)[2], Words (&bytes)[2]) const {
    const Words pairs = load_as<Words>(codes(input));
    bytes[0] = C::widen(pairs & 15 * kEachByte, offsets[0]);
    bytes[1] = C::widen(pairs >> 4 & 15 * kEachByte, offsets[1]);
  }

 private:
  std::byte *part_, *scales_;
  size_t stream_bytes_;
  int scale_group_, unscaled_;
};

// Two threads must not store rows of one tile at once, because the rows share bytes.
template <class C>
void store_four_bit(const Matrix& matrix, const WeightRow& row) {
  const auto [tile, lane] = locate(matrix, row);
  const int column = lane % kLanes, shift = lane / kLanes * 4;
  FourBitTile<C> weights(matrix, tile);
  const auto* codes = static_cast<const uint8_t*>(row.values);
  for (int first = 0; first < matrix.inputs; first += kGroupSize, weights.next_group()) {
    for (int i = 0; i < kGroupSize; i += Int8::kPack) {
      uint8_t* target = weights.codes(i) + column * Int8::kPack;
      const uint32_t pack = load_as<uint32_t>(codes + first + i) & 15 * kEachByte;
      const uint32_t merged = load_as<uint32_t>(target) | pack << shift;
      std::memcpy(target, &merged, sizeof merged);
    }
  }
  for (int i = 0; i * matrix.scale_group < matrix.inputs; ++i) {
    const Floats scale = round_to_bfloat(splat(row.scales[i] * C::kUnit));
    weights.scales()[lane].bits = uint16_t(Words(scale)[0] >> 16);
    if constexpr (C::kZeroPoints)
      weights.zero_points()[column] |= (row.zero_points[i] & 15) << shift;
    weights.pass_inputs(matrix.scale_group);
  }
}

// The integer sums of `Run` inputs that share their scales, from input `first` of a group on.
template <int Run, int Rows>
class RunSums {
 public:
  RINGSERVE_INLINE RunSums(const InputGroup<Int8>* inputs, int first)
      : inputs_(inputs), first_(first) {
    RINGSERVE_UNROLL
    for (int r = 0; r < Rows; ++r) sums_[r][0] = sums_[r][1] = kNarrowSums ? Words{} : start(r);
  }

  // One pack of inputs, from `input` on, times the tile's widened codes.
  RINGSERVE_INLINE void add(const Words (&bytes)[2], int input) {
    RINGSERVE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Words pack = Int8::input(inputs_[r].values + input, 0);
      RINGSERVE_UNROLL
      for (int v = 0; v < 2; ++v) {
        sums_[r][v] = kNarrowSums ? dot_unsigned_bytes(sums_[r][v], bytes[v], pack)
                                  : Int8::dot(sums_[r][v], bytes[v], pack);
      }
    }
  }

  RINGSERVE_INLINE void add_to(Floats (&totals)[Rows][2], const Floats (&scales)[2]) {
    if constexpr (kNarrowSums) {
      RINGSERVE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Words first_sum = start(r);
        RINGSERVE_UNROLL
        for (int v = 0; v < 2; ++v) sums_[r][v] = add_narrow(first_sum, sums_[r][v]);
      }
    }
    add_scaled_sums(totals, sums_, scales, inputs_);
  }

 private:
  // Where a row's sum starts; see add_scaled_sums. The packed `first_sum` cancels int8's bias over
  // a whole group, so a half has to find its own share of the bias.
  RINGSERVE_INLINE Words start(int row) const {
    const InputGroup<Int8>& inputs = inputs_[row];
    if constexpr (Run == kGroupSize) {
      constexpr uint32_t kRestored = kRounderBits - (kRounderBits >> kCodeBiasShift);
      return (splat(inputs.first_sum) >> kCodeBiasShift) + kRestored;
    }
    Words bias{};
    RINGSERVE_UNROLL
    for (int i = first_; i < first_ + Run; i += Int8::kPack) {
      bias = Int8::dot(bias, splat(kCodeBias * kEachByte), Int8::input(inputs.values + i, 0));
    }
    return kRounderBits - bias;
  }

  const InputGroup<Int8>* inputs_;
  int first_;
  Words sums_[Rows][2];
};

// Widens in registers. `Run` inputs share a scale: a whole group, or half of one as in NVFP4.
template <class C, int Run, int Rows>
[[gnu::noinline]] void multiply_codes(FourBitTile<C> weights, int groups,
                                      const InputGroup<Int8>* inputs, Floats (*results)[2]) {
  Floats totals[Rows][2] = {};
  for (; groups > 0; --groups, weights.next_group(), inputs += Int8::kRows) {
    RINGSERVE_UNROLL
    for (int first = 0; first < kGroupSize; first += Run) {
      Floats scales[2];
      Words offsets[2], bytes[2];
      weights.load_scales(scales, offsets);
      RunSums<Run, Rows> sums(inputs, first);
      RINGSERVE_UNROLL
      for (int i = first; i < first + Run; i += Int8::kPack) {
        if (i * kLanes % kCacheLine == 0) prefetch<kFetchLevel>(weights.codes(i) + kStreamDistance);
        weights.widen(i, offsets, bytes);
        sums.add(bytes, i);
      }
      for (int i = 0; i < weights.kScaleBytes; i += kCacheLine) {
        prefetch<kFetchLevel>(weights.zero_points() + kStreamDistance + i);
      }
      sums.add_to(totals, scales);
      weights.pass_inputs(Run);
    }
  }
  std::memcpy(results, totals, sizeof totals);
}

struct WideGroup {
  Words bytes[kGroupSize / Int8::kPack][2];
  Floats scales[2];
};

template <class C>
void measure_four_bit(Matrix& matrix) {
  FourBitTile<C>::measure(matrix);
  matrix.scratch_bytes = tiles_per_group(matrix) * count_groups(matrix.inputs) * sizeof(WideGroup);
}

template <class C>
void widen_tile(FourBitTile<C> weights, int groups, WideGroup* target) {
  for (; groups > 0; --groups, weights.next_group(), ++target) {
    Words offsets[2];
    weights.load_scales(target->scales, offsets);
    RINGSERVE_UNROLL
    for (int i = 0; i < kGroupSize; i += Int8::kPack) {
      weights.widen(i, offsets, target->bytes[i / Int8::kPack]);
    }
    weights.pass_inputs(kGroupSize);
  }
}

// Each of the passes over a widened tile prefetches its share of `next`, the next task's tile.
template <class C, int Rows>
[[gnu::noinline]] void multiply_widened(const WideGroup* weights, int groups,
                                        const InputGroup<Int8>* inputs, FourBitTile<C> next,
                                        int pass, int passes, Floats (*results)[2]) {
  Floats totals[Rows][2] = {};
  for (; groups > 0; --groups, ++weights, inputs += Int8::kRows) {
    RunSums<kGroupSize, Rows> sums(inputs, 0);
    RINGSERVE_UNROLL
    for (int i = 0; i < kGroupSize; i += Int8::kPack) sums.add(weights->bytes[i / Int8::kPack], i);
    sums.add_to(totals, weights->scales);
    if (pass >= next.kLines) continue;
    for (int line = pass; line < next.kLines; line += passes) prefetch<2>(next.line(line));
    next.next_group();
    next.pass_inputs(kGroupSize);
  }
  std::memcpy(results, totals, sizeof totals);
}

template <class C>
void multiply_four_bit(const Matmul& matmul, int first_row, int end_row, int output_group,
                       void* scratch) {
  const Matrix& matrix = matmul.matrix;
  const int groups = count_groups(matrix.inputs), tiles = tiles_per_group(matrix);
  const int passes = divide_up(end_row - first_row, Int8::kRows);
  const bool halves = matrix.scale_group % kGroupSize != 0;
  const bool widened = passes > 2 && !halves;
  const auto wide = [=](int tile) {
    return static_cast<WideGroup*>(scratch) + tile % tiles * groups;
  };
  for (int tile = output_group * tiles; widened && tile < (output_group + 1) * tiles; ++tile) {
    widen_tile(FourBitTile<C>(matrix, tile), groups, wide(tile));
  }
  multiply_tiles<Int8>(
      matmul, first_row, end_row, output_group,
      [&]<int Rows>(int tile, int pass, const InputGroup<Int8>* inputs, Floats(*results)[2]) {
        if (widened) {
          multiply_widened<C, Rows>(wide(tile), groups, inputs, {matrix, tile + tiles}, pass,
                                    passes, results);
        } else if (halves) {
          multiply_codes<C, kGroupSize / 2, Rows>({matrix, tile}, groups, inputs, results);
        } else {
          multiply_codes<C, kGroupSize, Rows>({matrix, tile}, groups, inputs, results);
        }
      });
}

}  // namespace ringserve::RINGSERVE_ISA
