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

// The gate and up projection, or the down projection, with the most inputs. The experts of a layer
// differ in that where an order of inputs is padded.
const Matrix& widest(std::span<const Matrix> matrices, bool down) {
  const Matrix* found = &matrices[down];
  for (size_t i = down; i < matrices.size(); i += 2) {
    if (matrices[i].inputs > found->inputs) found = &matrices[i];
  }
  return *found;
}

// A lone token is row 0 for each of its experts, so they all read it where it lies.
bool reads_in_place(const MoeLayer& layer) { return layer.num_tokens == 1 && layer.packed_input; }

// The matmul prefetches only within its matrix, and the next expert's lies elsewhere.
// It is inlined, because GCC drops the call of a function that only prefetches.
[[gnu::always_inline]] inline void prefetch_start(const Streams& weights) {
  for (int offset = 0; offset * weights.count < kFetchDistance / 2; offset += kCacheLine) {
    for (int s = 0; s < weights.count; ++s) prefetch(weights.data + s * weights.bytes + offset);
  }
}

}  // namespace

void ExpertRunner::reserve(std::span<const Matrix> matrices, int top_k, int max_tokens) {
  const int slots = most_slots(matrices, top_k * max_tokens);
  const Matrix &gate_up = widest(matrices, false), &down = widest(matrices, true);
  inputs_.reserve(gate_up.format->packed_bytes(slots, gate_up.inputs));
  hidden_.reserve(down.format->packed_bytes(slots, down.inputs));
  outputs_.reserve(slots * row_stride(down.outputs) * sizeof(float));
}

void ExpertRunner::use_memory(std::span<const Matrix> matrices, int num_choices) {
  const int experts = int(matrices.size()) / 2, slots = most_slots(matrices, num_choices);
  const Matrix &gate_up = widest(matrices, false), &down = widest(matrices, true);
  widest_[0] = &gate_up;
  widest_[1] = &down;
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

void* ExpertRunner::packed_rows(const Band& band, bool down) const {
  const Matrix& reader = *widest_[down];
  return (down ? hidden_ : inputs_).memory().data() +
         reader.format->packed_bytes(band.first_slot, reader.inputs);
}

void ExpertRunner::multiply(const MoeLayer& layer, ThreadPool& pool, bool down) {
  const int groups = divide_up(down ? widest_[1]->outputs : widest_[1]->inputs, kGroupSize);
  pool.for_each(num_bands_ * groups, [&](int task, int thread) {
    const Band& band = bands_[task / groups];
    if (const int next = task / groups + 1; task + 1 == next * groups && next < num_bands_) {
      prefetch_start(layer.matrices[2 * bands_[next].expert + down].streams);
    }
    const Matmul matmul{
        .matrix = layer.matrices[2 * band.expert + down],
        .gating = layer.gating,
        .input = !down && reads_in_place(layer) ? layer.packed_input : packed_rows(band, down),
        .output = down ? Rows{output_rows_.row(band.first_slot), output_rows_.stride} : Rows{},
        .packed = down ? nullptr : packed_rows(band, true),
    };
    if (task % groups * kGroupSize >= matmul.matrix.outputs) return;
    matmul.matrix.format->multiply(matmul, 0, band.end_slot - band.first_slot, task % groups,
                                   layer.thread_scratch.row(thread));
  });
}

void ExpertRunner::run(const MoeLayer& layer, ThreadPool& pool, Streams next_weights) {
  use_memory(layer.matrices, layer.num_tokens * layer.top_k);
  sort(layer);
  pool.expect({});
  pool.for_each(reads_in_place(layer) ? 0 : num_bands_, [&](int task, int) {
    const Band& band = bands_[task];
    const Matrix& gate_up = layer.matrices[2 * band.expert];
    void* packed = packed_rows(band, false);
    for (int row = 0; row < band.end_slot - band.first_slot; ++row) {
      const int token = tokens_[band.first_slot + row];
      if (layer.packed_input) {
        gate_up.format->copy_packed_row(layer.packed_input, token, gate_up.inputs, packed, row);
      } else {
        gate_up.format->pack_row(gate_up, layer.input.row(token), packed, row);
      }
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
