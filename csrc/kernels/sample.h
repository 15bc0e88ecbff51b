// From one row of logits to a token and its scores. Rows are padded to kRowAlignment with -inf.
#pragma once

#include <algorithm>

#include "kernel_set.h"
#include "kernels/truncation.h"

namespace ringserve::RINGSERVE_ISA {

inline void apply_rules(const LogitsRequest& request, const SamplingTables& tables, int size,
                        float* logits) {
  for (int i = 0; request.num_allowed_words >= 0 && i < size; i += kLanes) {
    const uint32_t word = i / 32 < request.num_allowed_words
                              ? tables.allowed[request.first_allowed_word + i / 32]
                              : 0;
    const Words bits = splat(word >> i % 32) & splat(1u) << Words(lane_indices());
    store(logits + i, bits != 0 ? load(logits + i) : -kInfinity);
  }
  for (int64_t i = request.first_bias; i < request.first_bias + request.num_biases; ++i) {
    logits[tables.bias_ids[i]] += tables.bias_values[i];
  }
  const float repetition = float(request.repetition_penalty);
  for (int64_t i = request.first_seen; i < request.first_seen + request.num_seen; ++i) {
    float& logit = logits[tables.seen_ids[i]];
    logit = logit > 0 ? logit / repetition : logit * repetition;
    logit -= float(request.frequency_penalty) * float(tables.seen_counts[i]);
    if (tables.seen_counts[i] > 0) logit -= float(request.presence_penalty);
  }
}

inline int first_equal(const float* logits, float value) {
  int i = 0;
  while (largest(logits + i, kRowAlignment) < value) i += kRowAlignment;
  while (logits[i] != value) ++i;
  return i;
}

// The first token whose cumulative weight passes `uniform` of the total.
inline int pick(const Candidates& row, const TokenWeight& weigh, double uniform,
                float* run_weights) {
  const int num_runs = row.size / kRun;
  double remaining = 0;
  for (int run = 0; run < num_runs; ++run) {
    const float* logits = row.logits + run * kRun;
    remaining += run_weights[run] = sum_of(kRun, [=](int i) { return weigh(load(logits + i)); });
  }
  remaining *= uniform;
  // Rounding may leave a little over at either level; the last token with any weight takes it.
  int chosen = 0;
  double within = 0;
  for (int run = 0; run < num_runs && remaining >= 0; ++run) {
    if (run_weights[run] > 0) chosen = run, within = remaining;
    remaining -= run_weights[run];
  }
  float weights[kRun];
  for (int i = 0; i < kRun; i += kLanes) {
    store(weights + i, weigh(load(row.logits + chosen * kRun + i)));
  }
  int token = -1;
  for (int i = 0; i < kRun && within >= 0; ++i) {
    if (weights[i] > 0) token = row.first_token(chosen) + i;
    within -= weights[i];
  }
  return token;
}

inline int sample_token(const LogitsRequest& request, const SamplingTables& tables,
                        const float* logits, int size, float* scratch) {
  if (request.num_allowed_words >= 0 || request.num_biases > 0 || request.num_seen > 0) {
    std::memcpy(scratch, logits, size * sizeof(float));
    apply_rules(request, tables, size, scratch);
    logits = scratch;
    if (count_if(logits, size, [](Floats x) { return x != x; }) > 0) return -1;
  }
  const bool cuts_count = request.top_k > 0 && request.top_k < size, cuts_mass = request.top_p < 1;
  Truncation truncation(logits, size, request.temperature != 0 && (cuts_count || cuts_mass),
                        scratch + size);
  const float peak = truncation.peak();
  if (peak == -kInfinity) return -1;
  if (request.temperature == 0 || peak == kInfinity) return first_equal(logits, peak);

  const float sharpness = float(min(max(kLog2E / request.temperature, 1e-30), 1e30));
  TokenWeight weigh{peak, sharpness, float(request.min_p)};
  if (cuts_count) weigh.lowest = truncation.top_k(int(request.top_k));
  if (cuts_mass) weigh.lowest = truncation.top_p(request.top_p, weigh);
  return pick(truncation.candidates(), weigh, request.uniform, scratch + 2 * size);
}

// The `count` likeliest tokens, the lowest id first among equals.
inline void find_likeliest(const float* logits, int size, int count, int32_t* ids) {
  const auto likelier = [logits](int32_t a, int32_t b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  };
  for (int i = 0; i < count; ++i) ids[i] = i;
  std::make_heap(ids, ids + count, likelier);
  for (int first = 0; first < size; first += kRowAlignment) {
    if (largest(logits + first, kRowAlignment) <= logits[ids[0]]) continue;
    for (int i = max(first, count); i < first + kRowAlignment; ++i) {
      if (!likelier(i, ids[0])) continue;
      std::pop_heap(ids, ids + count, likelier);
      ids[count - 1] = i;
      std::push_heap(ids, ids + count, likelier);
    }
  }
  std::sort_heap(ids, ids + count, likelier);
}

inline void sample(const Sampling& sampling, int index, float* scratch) {
  const LogitsRequest& request = sampling.logits_requests[index];
  const int size = round_up(sampling.vocab_size, kRowAlignment);
  float* logits = sampling.logits.row(index);
  int32_t* ids = sampling.token_ids + request.first_result;
  float* logprobs = sampling.logprobs + request.first_result;

  ids[0] = -1;
  for (int i = sampling.vocab_size; i < size; ++i) logits[i] = 0;
  for (int i = 0; sampling.soft_cap > 0 && i < size; i += kLanes) {
    store(logits + i, soft_cap(load(logits + i), sampling.soft_cap));
  }
  if (count_if(logits, size, [](Floats x) { return x - x != 0; }) > 0) return;
  for (int i = sampling.vocab_size; i < size; ++i) logits[i] = -kInfinity;

  ids[0] = request.samples ? sample_token(request, sampling.tables, logits, size, scratch)
                           : int32_t(request.target);
  if (ids[0] < 0 || request.num_top < 0) return;

  const float peak = largest(logits, size), own = logits[ids[0]];
  const float log_total =
      __builtin_logf(sum_of(size, [=](int i) { return exp2((load(logits + i) - peak) * kLog2E); }));
  sampling.ranks[index] = 1 + count_if(logits, size, [own](Floats x) { return x > own; });
  if (request.num_top > 0) find_likeliest(logits, size, int(request.num_top), ids + 1);
  for (int i = 0; i <= request.num_top; ++i) logprobs[i] = logits[ids[i]] - peak - log_total;
}

}  // namespace ringserve::RINGSERVE_ISA
