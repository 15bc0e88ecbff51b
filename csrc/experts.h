// A mixture-of-experts layer: a step's tokens sorted by expert, and two grouped matmuls over them.
#pragma once

#include "kernel_set.h"
#include "thread_pool.h"

namespace ringserve {

struct MoeLayer {
  std::span<const Matrix> matrices;  // each expert's gate and up projection, then its down one
  Gating gating;
  int top_k, num_tokens;
  // The tokens' rows: packed or, if experts take their inputs in orders of their own, as floats.
  void* packed_input;
  Rows input;
  Rows choices;         // top_k of Choice for each token
  Rows thread_scratch;  // a row for each thread
};

// Each of a token's choices gets a slot, which is a row of the grouped matmuls. An expert's slots
// are consecutive and start a tile, so the ordinary matmul kernel serves them. A row's result does
// not depend on its slot, and so not on the other tokens of the step.
class ExpertRunner {
 public:
  // Makes room for the largest step, so that a shortage of memory shows at start-up.
  void reserve(std::span<const Matrix> matrices, int top_k, int max_tokens);

  // Computes every chosen expert's output. `next_weights` are those that are read after this layer.
  void run(const MoeLayer& layer, ThreadPool& pool, Streams next_weights);
  // Then this gives the weighted sum of a token's experts, in the order in which it chose them.
  void combine(const MoeLayer& layer, const KernelSet& kernels, int token, float* target) const;

  std::vector<Scratch*> scratch() { return {&indices_, &inputs_, &hidden_, &outputs_}; }

 private:
  // Consecutive slots of one expert, few enough for their inputs to stay in the L2 cache.
  struct Band {
    int expert, first_slot, end_slot;
  };

  // A band's packed rows, as the gate and up projection or the down projection reads them.
  void* packed_rows(const Band& band, bool down) const;
  void use_memory(std::span<const Matrix> matrices, int num_choices);
  void sort(const MoeLayer& layer);
  void multiply(const MoeLayer& layer, ThreadPool& pool, bool down);

  // All of these follow from users' text, so they lie in scratch memory, which is wiped.
  Scratch indices_, inputs_, hidden_, outputs_;
  int* next_slots_ = nullptr;  // for each expert
  int* slots_ = nullptr;       // for each token and choice
  int* tokens_ = nullptr;      // for each slot
  Band* bands_ = nullptr;
  int num_bands_ = 0;
  const Matrix* widest_[2] = {};  // see `widest` in experts.cpp
  Rows output_rows_{};
};

}  // namespace ringserve
