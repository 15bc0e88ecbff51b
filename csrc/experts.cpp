#include "experts.h"

#include <algorithm>
#include <utility>

namespace ringserve {
namespace {

// Each chosen expert may leave all but one row of its last tile empty.
int most_slots(std::span<const Matrix> matrices, int num_choices) {
  const int experts = std::min(int(matrices.size()) / 2, num_choices);
  return num_choices + experts * (matrices[0].format->tile_rows - 1);
}

}  // namespace

void ExpertRunner::reserve(std::span<const Matrix> matrices, int top_k, int max_tokens) {
  const int slots = most_slots(matrices, top_k * max_tokens);
  const Matrix &gate_up = matrices[0], &down = matrices[1];
  inputs_.reserve(gate_up.format->packed_bytes(slots, gate_up.inputs));
  hidden_.reserve(down.format->packed_bytes(slots, down.inputs));
  outputs_.reserve(slots * row_stride(down.outputs) * sizeof(float));
}

void ExpertRunner::use_memory(std::span<const Matrix> matrices, int num_choices) {
  const int experts = int(matrices.size()) / 2, slots = most_slots(matrices, num_choices);
  const Matrix &gate_up = matrices[0], &down = matrices[1];
  inputs_.use(gate_up.format->packed_bytes(slots, gate_up.inputs));
  hidden_.use(down.format->packed_bytes(slots, down.inputs));
  output_rows_ = {outputs_.use<float>(slots * row_stride(down.outputs)), row_stride(down.outputs)};
  constexpr int kBandInts = sizeof(Band) / sizeof(int);  // no band is empty
  next_slots_ = indices_.use<int>(experts + num_choices + slots + num_choices * kBandInts);
  slots_ = next_slots_ + experts;
  tokens_ = slots_ + num_choices;
  bands_ = reinterpret_cast<Band*>(tokens_ + slots);
}

// A counting sort, which keeps an expert's tokens in the order of the step.
void ExpertRunner::sort(const MoeLayer& layer) {
  const int experts = int(layer.matrices.size()) / 2;
  const auto for_each_choice = [&](auto visit) {
    for (int token = 0; token < layer.num_tokens; ++token) {
      const Choice* choices = choices_of(layer.choices, token);
      for (int k = 0; k < layer.top_k; ++k) visit(token, k, choices[k].expert);
    }
  };
  std::fill_n(next_slots_, experts, 0);
  for_each_choice([&](int, int, int expert) { ++next_slots_[expert]; });
  num_bands_ = 0;
  for (int expert = 0, first = 0; expert < experts; ++expert) {
    const int count = std::exchange(next_slots_[expert], first);
    if (count == 0) continue;
    const Matrix& gate_up = layer.matrices[2 * expert];
    const int height = band_rows(gate_up, count), end = first + count;
    for (int slot = first; slot < end; slot += height) {
      bands_[num_bands_++] = {expert, slot, std::min(end, slot + height)};
    }
    first += round_up(count, gate_up.format->tile_rows);
  }
  for_each_choice([&](int token, int k, int expert) {
    const int slot = slots_[token * layer.top_k + k] = next_slots_[expert]++;
    tokens_[slot] = token;
  });
}

void ExpertRunner::multiply(const MoeLayer& layer, ThreadPool& pool, bool down) {
  const int groups = divide_up(layer.matrices[down].outputs, kGroupSize);
  pool.for_each(num_bands_ * groups, [&](int task, int) {
    const Band& band = bands_[task / groups];
    const Matmul matmul{
        .matrix = layer.matrices[2 * band.expert + down],
        .gating = layer.gating,
        .input = (down ? hidden_ : inputs_).memory().data(),
        .output = down ? output_rows_ : Rows{},
        .packed = down ? nullptr : hidden_.memory().data(),
    };
    matmul.matrix.format->multiply(matmul, band.first_slot, band.end_slot, task % groups);
  });
}

void ExpertRunner::run(const MoeLayer& layer, ThreadPool& pool, Streams next_weights) {
  use_memory(layer.matrices, layer.num_tokens * layer.top_k);
  sort(layer);
  pool.expect({});
  const Matrix& gate_up = layer.matrices[0];
  pool.for_each(num_bands_, [&](int task, int) {
    for (int slot = bands_[task].first_slot; slot < bands_[task].end_slot; ++slot) {
      gate_up.format->copy_packed_row(layer.input, tokens_[slot], gate_up.inputs,
                                      inputs_.memory().data(), slot);
    }
  });
  multiply(layer, pool, false);
  pool.expect(next_weights);
  multiply(layer, pool, true);
}

void ExpertRunner::combine(const MoeLayer& layer, const KernelSet& kernels, int token,
                           float* target) const {
  const int width = layer.matrices[1].outputs;
  const Choice* choices = choices_of(layer.choices, token);
  std::fill_n(target, row_stride(width), 0.0f);
  for (int k = 0; k < layer.top_k; ++k) {
    kernels.add_weighted_row(output_rows_.row(slots_[token * layer.top_k + k]), choices[k].weight,
                             width, target);
  }
}

}  // namespace ringserve
