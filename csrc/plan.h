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
  kExchange,  // its `weight` is the index of a link
  kAdd,
  kGate,
  kPack,  // only packs its `output`, for a matrix whose format the producer did not serve
  kRoute,
  kExperts,     // its `weight` is the first of two matrices for each expert
  kHeadLinear,  // its `weight` is the first of one matrix for each head
  kRecurrent,   // DeltaNet if it has gates as its `operand`, and else a short convolution
};

// ringserve.backends.protocol.AttentionLayer says what these mean.
struct AttentionParameters {
  int64_t group, layer, num_heads, window, uses_rope, shares_kv;
  int64_t query_norm, key_norm, value_norm, sink_logits;
  double key_scale, value_scale;
};

// And ringserve.backends.protocol.Router these.
struct RouterParameters {
  int64_t num_experts, top_k, sigmoid, renormalize, num_groups, top_groups, group_experts;
  int64_t selection_bias, expert_scales;
};

// And ringserve.backends.protocol.RecurrentLayer these.
struct RecurrentParameters {
  StateSpec spec;
  int64_t layer, conv, conv_bias, decay_rates, decay_bias, norm;
};

// Buffers and weights are named by index, and -1 means none.
struct Operation {
  Kind kind;
  int64_t selected;  // whether it has a row for each logits request, not for each token
  int64_t input_width, output_width;
  int64_t input;    // packed rows for kLinear and kExperts, floats otherwise
  int64_t operand;  // a second input; kAddNorm adds the first to it, in place
  // The result as floats and as packed rows, as its readers need it.
  int64_t output, packed;
  int64_t packed_for;  // the matrix whose format the packed rows take
  int64_t weight;
  int64_t num_heads;  // of kHeadLinear
  double scale, eps, soft_cap;
  Gating gating;
  AttentionParameters attention;
  RouterParameters router;
  RecurrentParameters recurrent;
};

}  // namespace ringserve
