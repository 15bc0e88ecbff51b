// Choosing a token's experts. ringserve.backends.protocol.Router defines the rule.
#pragma once

#include "kernels/formats.h"

namespace ringserve::RINGSERVE_ISA {

// The index of the largest value, and the lowest among equals. Taken entries hold -inf.
inline int best_of(const float* values, int count) {
  int best = 0;
  for (int i = 1; i < count; ++i) best = values[i] > values[best] ? i : best;
  return best;
}

inline void score_experts(const Router& router, const float* logits, float* scores) {
  const int count = router.num_experts;
  if (router.sigmoid) {
    for (int i = 0; i < count; i += kLanes) {
      store(scores + i, times_sigmoid(splat(1.0f), load(logits + i)));
    }
    return;
  }
  const float peak = logits[best_of(logits, count)];
  Floats total{};
  for (int i = 0; i < count; i += kLanes) {
    store(scores + i, keep_first(exp2((load(logits + i) - peak) * kLog2E), count - i));
    total += load(scores + i);
  }
  total = sum_lanes(total);
  for (int i = 0; i < count; i += kLanes) store(scores + i, load(scores + i) / total);
}

// Takes the experts of all but the best groups out of the ranking.
inline void drop_groups(const Router& router, float* ranked, float* group_scores) {
  const int size = router.num_experts / router.num_groups;
  for (int g = 0; g < router.num_groups; ++g) {
    float first = -kInfinity, second = -kInfinity;
    for (int i = g * size; i < (g + 1) * size; ++i) {
      second = max(second, min(first, ranked[i]));
      first = max(first, ranked[i]);
    }
    group_scores[g] = router.group_experts == 1 ? first : first + second;
  }
  for (int kept = 0; kept < router.top_groups; ++kept) {
    group_scores[best_of(group_scores, router.num_groups)] = -kInfinity;
  }
  for (int i = 0; i < router.num_experts; ++i) {
    if (group_scores[i / size] != -kInfinity) ranked[i] = -kInfinity;
  }
}

// Logits that are not finite still give valid experts, with weights that are NaN.
inline void route(const Router& router, const float* logits, float* scratch, Choice* choices) {
  const int count = router.num_experts;
  float *scores = scratch, *ranked = scores + row_stride(count);
  score_experts(router, logits, scores);
  for (int i = 0; i < count; ++i) {
    ranked[i] = scores[i] + (router.selection_bias ? router.selection_bias[i] : 0);
  }
  if (router.num_groups > 1) drop_groups(router, ranked, ranked + row_stride(count));
  float total = 0;
  for (int k = 0; k < router.top_k; ++k) {
    const int expert = best_of(ranked, count);
    ranked[expert] = -kInfinity;
    choices[k] = {expert, scores[expert]};
    total += scores[expert];
  }
  for (int k = 0; k < router.top_k; ++k) {
    if (router.renormalize) choices[k].weight /= total + 1e-20f;
    choices[k].weight *= router.expert_scales[choices[k].expert];
  }
}

}  // namespace ringserve::RINGSERVE_ISA
