// Sums, counts and maxima over a row that is padded to kRowAlignment.
#pragma once

#include "simd/vector.h"

namespace ringserve::RINGSERVE_ISA {

// Folds term(i) over a row with four accumulators, to hide the latency of each operation.
template <class Vector, class Term, class Combine>
RINGSERVE_INLINE auto fold(int size, Vector first, Term term, Combine combine) {
  Vector chains[4] = {first, first, first, first};
  for (int i = 0; i < size; i += 4 * kLanes) {
    RINGSERVE_UNROLL
    for (int c = 0; c < 4; ++c) chains[c] = combine(chains[c], term(i + c * kLanes));
  }
  return reduce(combine(combine(chains[0], chains[1]), combine(chains[2], chains[3])), combine)[0];
}

template <class Term>
RINGSERVE_INLINE auto sum_of(int size, Term term) {
  using Vector = decltype(term(0));
  return fold(size, Vector{}, term, [](Vector a, Vector b) { return a + b; });
}

inline float largest(const float* logits, int size) {
  return fold(
      size, splat(-kInfinity), [=](int i) { return load(logits + i); },
      [](Floats a, Floats b) { return max(a, b); });
}

template <class Predicate>
RINGSERVE_INLINE int count_if(const float* logits, int size, Predicate predicate) {
  return -sum_of(size, [=](int i) -> Ints { return predicate(load(logits + i)); });
}

}  // namespace ringserve::RINGSERVE_ISA
