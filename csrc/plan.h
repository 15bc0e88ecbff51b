// A recorded forward pass. Written, and its shapes checked, by ringserve/backends/cpu/plan.py.
#pragma once

#include "kernel_set.h"

namespace ringserve {

enum class Kind : int64_t {
  kEmbed,
  kAddNorm,
  kLinear,
  kRopeStore,
  kAttention,
  kSelectRows,
  kSample,
  kExchange  // its `weight` is the index of a link
};

// Buffers and weights are named by index, and -1 means none.
struct Operation {
  Kind kind;
  int64_t selected;  // whether it has a row for each logits request, not for each token
  int64_t input_width, output_width;
  int64_t input;     // packed rows for kLinear, floats otherwise
  int64_t residual;  // gains the input, in place
  // The result as floats and as packed rows, as its readers need it.
  int64_t output, packed;
  int64_t weight, query_norm, key_norm;
  Activation activation;
  int64_t group, layer, num_heads, window;
  double scale, eps, soft_cap, key_scale, value_scale;
};

}  // namespace ringserve
