// Top-k and top-p, as the lowest logit that each keeps.
//
// Nothing is sorted, and every sum adds the kept tokens in the order and the lanes of the whole
// row. So the shortcuts here change how long a token takes, and never which one a seed picks.
#pragma once

#include "common.h"
#include "kernels/folds.h"

namespace ringserve::RINGSERVE_ISA {

constexpr int kRun = kRowAlignment;  // tokens that are kept or skipped together

// A token's probability over that of the likeliest, or 0 if it is ruled out.
struct TokenWeight {
  float peak, sharpness, min_p;
  float lowest = -kInfinity;

  RINGSERVE_INLINE Floats operator()(Floats logits) const {
    const Floats weight = exp2((logits - peak) * sharpness);
    return (logits >= lowest) & (weight >= min_p) ? weight : 0.0f;
  }
};

// Some of a row's runs, side by side.
struct Candidates {
  const float* logits;
  int size;
  const int32_t* runs = nullptr;  // where each lies in the row; null if this is the whole row

  int first_token(int run) const { return (runs ? runs[run] : run) * kRun; }
};

// A float's place in the order of all floats, and back.
inline int64_t rank_of(float x) {
  const int64_t magnitude = std::bit_cast<uint32_t>(x) & 0x7fffffff;
  return std::bit_cast<int32_t>(x) < 0 ? -magnitude : magnitude;
}

inline float at_rank(int64_t rank) {
  return rank < 0 ? -std::bit_cast<float>(uint32_t(-rank)) : std::bit_cast<float>(uint32_t(rank));
}

// Searches for the highest threshold that keeps a mass of `wanted`.
template <class Mass>
class ThresholdSearch {
 public:
  ThresholdSearch(Candidates row, float peak, Mass mass, double wanted)
      : row_(row), mass_(mass), wanted_(wanted), high_(rank_of(peak)) {}

  bool is_done() const { return low_ >= high_; }

  // One pass over the row, which returns the mass beyond what is wanted. The pass also finds the
  // logits on either side of the threshold, so the range narrows to real logits and soon to one.
  double probe(float& threshold) {
    const int64_t rank = min(max(rank_of(threshold), low_ + 1), high_);
    const float from = threshold = at_rank(rank);
    const float* logits = row_.logits;
    const Mass mass = mass_;
    Floats above = splat(kInfinity), below = -above;
    const float kept = sum_of(row_.size, [&](int i) {
      const Floats x = load(logits + i);
      const Ints keeps = x >= from;
      above = min(above, keeps ? x : kInfinity);
      below = max(below, keeps ? -kInfinity : x);
      // As a conditional around the one in `mass`, this is eight times slower on AVX2 in GCC 12.
      return Floats(keeps & Ints(mass(x)));
    });
    if (kept >= wanted_) {
      low_ = max(rank, rank_of(-max_lanes(-above)[0]));
    } else {
      high_ = min(rank - 1, rank_of(max_lanes(below)[0]));
    }
    return kept - wanted_;
  }

  // At most 32 passes, and about the logarithm of the row's size.
  float bisect() {
    while (!is_done()) {
      float middle = at_rank(low_ + (high_ - low_ + 1) / 2);
      probe(middle);
    }
    return at_rank(low_);
  }

 private:
  Candidates row_;
  Mass mass_;
  double wanted_;
  int64_t low_ = rank_of(-kInfinity), high_;  // the answer's rank lies between, or at either
};

class Truncation {
 public:
  // `scratch` holds two rows. The second is free again once the thresholds are found.
  Truncation(const float* logits, int size, bool truncates, float* scratch)
      : row_{logits, size}, candidates_(row_), scratch_(scratch) {
    if (!truncates || size < kShortRow) {
      peak_ = largest(logits, size);
      return;
    }
    float* maxima = scratch + size;
    maxima_ = {maxima, round_up(size / kRun, kRun)};
    for (int run = 0; run < size / kRun; ++run) maxima[run] = largest(logits + run * kRun, kRun);
    for (int run = size / kRun; run < maxima_.size; ++run) maxima[run] = -kInfinity;
    peak_ = largest(maxima, maxima_.size);
  }

  float peak() const { return peak_; }

  // They hold every token that the thresholds found so far keep.
  const Candidates& candidates() const { return candidates_; }

  float top_k(int k) {
    const auto one = [](Floats) { return splat(1.0f); };
    // If k runs reach some logit, then so do k tokens.
    if (k < maxima_.size) keep_runs(ThresholdSearch(maxima_, peak_, one, k).bisect());
    return threshold(one, k, candidates_.size);
  }

  float top_p(double p, TokenWeight weigh) {
    const float total = total_of(candidates_, weigh);
    if (maxima_.size > 0 && !candidates_.runs) {
      // Even a whole row of such weights would make up only half of what top-p drops.
      const float negligible = float(1 - p) * total / float(2 * row_.size);
      TokenWeight heavy = weigh;
      heavy.lowest = max(weigh.lowest, peak_ + __builtin_log2f(negligible) / weigh.sharpness);
      // The check fails only where p is so near 1 that rounding decides.
      if (keep_runs(heavy.lowest) && total_of(candidates_, heavy) < p * total) candidates_ = row_;
    }
    return threshold(weigh, p * total, total);
  }

 private:
  static constexpr int kShortRow = 1024;
  static constexpr int kSampleSize = 4096;
  static constexpr int kMostSecants = 10;

  template <class Mass>
  static float total_of(Candidates row, Mass mass) {
    return sum_of(row.size, [=](int i) { return mass(load(row.logits + i)); });
  }

  // Skips the runs that lie wholly below `lowest`, unless most would stay.
  bool keep_runs(float lowest) {
    const int count = count_if(maxima_.logits, maxima_.size, [=](Floats x) { return x >= lowest; });
    if (2 * count * kRun > row_.size) return false;
    auto* runs = reinterpret_cast<int32_t*>(scratch_ + row_.size + row_.size / 4);
    for (int run = 0, kept = 0; kept < count; ++run) {
      if (maxima_.logits[run] < lowest) continue;
      std::memcpy(scratch_ + kept * kRun, row_.logits + run * kRun, kRun * sizeof(float));
      runs[kept++] = run;
    }
    candidates_ = {scratch_, count * kRun, runs};
    return true;
  }

  // Many candidates make a smooth curve of mass against threshold. A sample of them then gives two
  // good guesses, and the secant method needs a third of the passes of a bisection.
  template <class Mass>
  float threshold(Mass mass, double wanted, double total) {
    ThresholdSearch search(candidates_, peak_, mass, wanted);
    if (candidates_.size < 4 * kSampleSize) return search.bisect();
    const Candidates sample = take_sample();
    const double scale = total_of(sample, mass) / total;
    const auto guess = [&](double kept) {
      return ThresholdSearch(sample, largest(sample.logits, kSampleSize), mass, kept * scale)
          .bisect();
    };
    float earlier = guess(wanted);
    double earlier_excess = search.probe(earlier);
    float next = guess(wanted - earlier_excess);
    for (int pass = 0; pass < kMostSecants && !search.is_done(); ++pass) {
      const double excess = search.probe(next);
      const double slope = (excess - earlier_excess) / (double(next) - earlier);
      if (!(slope < 0)) break;
      earlier = next, earlier_excess = excess;
      next = float(next - excess / slope);
    }
    return search.bisect();
  }

  Candidates take_sample() const {
    float* sample = scratch_ + row_.size + row_.size / 2;
    const int stride = candidates_.size / kSampleSize;
    for (int i = 0; i < kSampleSize; i += kLanes) {
      store(sample + i, load(candidates_.logits + i * stride));
    }
    return {sample, kSampleSize};
  }

  const Candidates row_;
  Candidates candidates_;
  Candidates maxima_{};  // the largest logit of each run, if the row is long enough to skip any
  float* const scratch_;
  float peak_;
};

}  // namespace ringserve::RINGSERVE_ISA
