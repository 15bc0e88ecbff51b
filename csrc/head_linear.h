// A matmul with one matrix for each head of a row. Operators.head_linear in
// ringserve/backends/protocol.py defines it.
#pragma once

#include <algorithm>

#include "kernel_set.h"

namespace ringserve {

// A task packs one head of a band of rows, and multiplies it in the thread's own memory. The matmul
// writes whole groups of outputs, which in the result would run into the next head.
class HeadLinear {
 public:
  HeadLinear(std::span<const Matrix> matrices, int input_width)
      : matrices_(matrices),
        kept_(input_width / int(matrices.size()) - matrices[0].inputs),
        band_(8 * matrices[0].format->tile_rows),
        result_stride_(row_stride(matrices[0].outputs)) {}

  size_t scratch_bytes() const {
    const size_t packed = matrices_[0].format->packed_bytes(band_, matrices_[0].inputs);
    return result_bytes() + round_up(packed, kCacheLine);
  }

  int count_tasks(int rows) const { return int(matrices_.size()) * divide_up(rows, band_); }

  void run(int task, int rows, Rows input, Rows output, std::byte* scratch) const {
    const int bands = divide_up(rows, band_), head = task / bands;
    const int first = task % bands * band_, count = std::min(band_, rows - first);
    const Matrix& matrix = matrices_[head];
    const Matmul matmul{
        .matrix = matrix,
        .gating = {},
        .input = scratch + result_bytes(),
        .output = {reinterpret_cast<float*>(scratch), result_stride_},
        .packed = nullptr,
    };
    const auto source = [&](int r) {
      return input.row(first + r) + head * (kept_ + matrix.inputs);
    };
    for (int r = 0; r < count; ++r) {
      matrix.format->pack_row(matrix, source(r) + kept_, matmul.input, r);
    }
    for (int group = 0; group < divide_up(matrix.outputs, kGroupSize); ++group) {
      matrix.format->multiply(matmul, 0, count, group, nullptr);
    }
    for (int r = 0; r < count; ++r) {
      float* target = output.row(first + r) + head * (kept_ + matrix.outputs);
      std::copy_n(matmul.output.row(r), matrix.outputs, std::copy_n(source(r), kept_, target));
    }
  }

 private:
  size_t result_bytes() const { return band_ * result_stride_ * sizeof(float); }

  std::span<const Matrix> matrices_;
  int kept_;  // numbers at the start of each head that are only copied
  int band_;
  size_t result_stride_;
};

}  // namespace ringserve
