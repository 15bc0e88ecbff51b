// Paged attention. The query heads that share a KV head are the rows of two small matmuls.
//
// A row takes a softmax over each span of keys on its own, and merges the results in order. Spans
// and their tiles are aligned to the keys' indices, and a key that the row cannot see adds an exact
// zero. So a row's bits depend neither on the rows beside it nor on who computed which span.
#pragma once

#include "kernels/latent.h"
#include "kernels/partials.h"
#include "kernels/prefetch_order.h"
#include "kernels/rows.h"

namespace ringserve::RINGSERVE_ISA {

constexpr int kSpanTiles = kSpanKeys / kTileKeys;
static_assert(kSpanTiles == 4, "reduce_four takes a span's tiles");
// The maximum score of a row that sees no key. It is finite, so that the weights are 0, not NaN.
constexpr float kLowestScore = -0x1p127f;

// With narrow sums, this many keys' products are added before they are widened.
constexpr int kNarrowKeys = 2 * kLanes;

// The keys first..end-1 of a span.
struct KeyRange {
  int first, end;
  bool empty() const { return first >= end; }
};

// One thread's working memory, and the steps of one task.
template <class F>
class AttentionWorker {
 public:
  void run(const Attention& layer, int task_index, int previous) {
    const AttentionTask& task = layer.tasks[task_index];
    const QueryBlock& block = layer.query_blocks[task.block];
    const bool split = block.first_partial >= 0;
    const int stride = partial_stride(layer.cache.value_size);
    for (int row = 0; !split && row < block.num_rows; ++row) clear_partial(merged_ + row * stride);
    if (previous < 0 || layer.tasks[previous].block != task.block ||
        layer.tasks[previous].head != task.head) {
      encoded_for_ = nullptr;
    }

    for (int s = task.first_span; s < task.end_span; ++s) {
      const Span& span = layer.spans[s];
      prefetch_order_.plan(layer, task_index, s, transposed_latents());
      if (kFetchesSpans)
        prefetch_order_.share_out(count_prefetch_points(layer.cache, span, block.num_rows));
      has_values_ = false;
      if (s == task.first_span && (previous < 0 || previous != task_index - 1)) {
        prefetch_order_.fetch_start();
      }
      if (span.segment != encoded_for_) encode_queries(layer, block, task.head, *span.segment);
      for (int row = 0; row < block.num_rows; row += kAttentionRows) {
        const int rows = min(kAttentionRows, block.num_rows - row);
        if (row > 0) prefetch_order_.revisit(row + rows == block.num_rows);
        float* partials =
            split ? layer.partials + block.partial_index(task.head, s, row) * stride : partials_;
        attend_rows(layer, block, span, task.head, row, rows, partials);
        for (int r = 0; !split && r < rows; ++r) {
          merge_partial(partials + r * stride, layer.cache.value_size,
                        merged_ + (row + r) * stride);
        }
      }
    }
    for (int row = 0; !split && row < block.num_rows; ++row) {
      write_output(layer, block, task.head, row, merged_ + row * stride);
    }
  }

 private:
  using Stored = typename F::Stored;
  using Input = typename F::Input;
  using Sum = typename F::Sum;
  static constexpr int kMaxStride = partial_stride(kMaxHeadSize);
  static constexpr int kVector = kLanes * F::kPack;  // stored elements
  static constexpr bool kNarrow = F::kScaled && kNarrowSums;
  static constexpr bool kFetchesSpans = F::kScaled && kSpanCacheLevel > 0;
  using Part = typename PrefetchOrder<kFetchesSpans>::Part;
  using Scores = float[kSpanKeys + kLanes];
  static constexpr int kMaxQuerySize = kMaxRotatedKeySize + kMaxHeadSize;

  // The operands of one product of queries and keys. Latent attention has two.
  struct Keys {
    int size;
    ptrdiff_t shift;   // from the parts that prefetch_order_ lists as keys
    int query_column;  // where their queries start in a row of queries_
    const InputScale* query_scales;
    Scores* scores;
  };

  // How often fetch_share is called for a span: in both matmuls' loops, and in each row's softmax.
  static int count_prefetch_points(const CacheView& cache, const Span& span, int rows) {
    constexpr int kWidth = kAttentionVectors * kLanes;
    const int in_products = kTileKeys / kWidth + divide_up(cache.value_size, kWidth);
    const int tiles = (span.end_key - span.first_key) / kTileKeys;
    return tiles * (divide_up(rows, kAttentionRows) * in_products + rows);
  }

  void encode_queries(const Attention& layer, const QueryBlock& block, int kv_head,
                      const Segment& segment) {
    const CacheView& cache = layer.cache;
    const auto encode = [&](const Head& head, int size, float fp8_scale, Input* target) {
      // Scores are kept in base 2.
      const float factor = layer.scale * kLog2E * (kIsFp8<F> ? F::kUnit * fp8_scale : 1);
      InputScale scale = encode_input<F>(head.values, size, target);
      scale.scale = max(0x1p-100f, scale.scale * factor);  // a masked score must stay -inf
      return scale;
    };
    for (int row = 0; row < block.num_rows; ++row) {
      const QueryRow query(layer, block, kv_head, row);
      const float* source = layer.qkv.row(int(block.chunk->first_row) + query.token) +
                            query.head * cache.query_size();
      Head head(source, cache.head_size);
      const int64_t rope_row = segment.rope_row + (segment.query_moves ? query.token : 0);
      head.rotate(layer.rope + rope_row * layer.rotary_size, layer.rotary_size);
      query_scales_[row] = encode(head, cache.head_size, layer.key_scale, queries_[row]);
      if (cache.latent) {
        latent_query_scales_[row] =
            encode(Head(source + cache.head_size, cache.value_size), cache.value_size,
                   layer.value_scale, queries_[row] + kMaxRotatedKeySize);
      }
      visible_[row] = visible_positions(*block.chunk, segment, query.token, layer.window);
    }
    encoded_for_ = &segment;
  }

  void attend_rows(const Attention& layer, const QueryBlock& block, const Span& span, int kv_head,
                   int first_row, int rows, float* partials) {
    const CacheView& cache = layer.cache;
    const int stride = partial_stride(cache.value_size);
    const int64_t origin = span.first_index - span.segment->offset;
    const auto clip = [origin](int64_t position) {
      return int(min(max(position, origin), origin + kSpanKeys) - origin);
    };
    KeyRange visible[kAttentionRows];
    KeyRange tiles{kSpanKeys, 0};
    for (int r = 0; r < rows; ++r) {
      clear_partial(partials + r * stride);
      visible[r] = {clip(visible_[first_row + r].first), clip(visible_[first_row + r].end)};
      if (visible[r].empty()) continue;
      tiles.first = min(tiles.first, visible[r].first & -kTileKeys);
      tiles.end = max(tiles.end, (visible[r].end + kTileKeys - 1) & -kTileKeys);
    }
    if (tiles.empty()) return;

    const bool fetches = prefetch_order_.key_lead() > 0;
    if (cache.latent) {
      score_latents(cache, tiles, first_row, rows, fetches);
    } else {
      score(cache, {cache.head_size, 0, 0, query_scales_, scores_}, tiles, first_row, rows,
            fetches);
    }
    float factors[kAttentionRows];  // the scale that is still to be applied to the scores
    for (int r = 0; r < rows; ++r) {
      factors[r] = cache.latent ? 1 : query_scales_[first_row + r].scale;
      if (layer.soft_cap > 0) factors[r] = cap(scores_[r], tiles, factors[r], layer.soft_cap);
      mask(scores_[r], tiles, visible[r]);
      if (!block.probe) continue;
      const QueryRow query(layer, block, kv_head, first_row + r);
      if (query.token < block.chunk->num_tokens - 1) continue;
      float* target = block.probe->scores + query.head * block.probe->stride;
      const int64_t shift = span.probe_offset + origin - span.segment->start;
      for (int key = visible[r].first; key < visible[r].end; ++key) {
        target[shift + key] = scores_[r][key] * factors[r];
      }
    }
    if (!has_values_) prepare_values(cache, span);
    softmax(rows, tiles, factors, partials, stride);
    with_variant(rows, fetches, [&]<int Rows, bool Fetch>() {
      if constexpr (kNarrow) {
        sum_values_narrow<Rows, Fetch>(cache, tiles, partials);
      } else {
        sum_values<Rows, Fetch>(layer, tiles, partials);
      }
    });
  }

  // Dispatches to a kernel for this many rows. Only the passes between a span's first and last skip
  // prefetching, and they always have a full tile of rows, so they need just one variant.
  template <class Body>
  RINGSERVE_INLINE static void with_variant(int rows, bool fetches, Body body) {
    if (!fetches) return body.template operator()<kAttentionRows, false>();
    with_constant<kAttentionRows>(rows,
                                  [&]<int Rows>() { body.template operator()<Rows, true>(); });
  }

  // scores = queries . keys, still without the queries' scales.
  RINGSERVE_INLINE void score(const CacheView& cache, const Keys& operands, KeyRange tiles,
                              int first_row, int rows, bool fetches) {
    with_variant(rows, fetches, [&]<int Rows, bool Fetch>() {
      score_rows<Rows, Fetch>(cache, operands, tiles, first_row);
    });
  }

  template <int Rows, bool Fetch>
  [[gnu::noinline]] void score_rows(const CacheView& cache, const Keys& operands, KeyRange tiles,
                                    int first_row) {
    const auto [size, shift, query_column, query_scales, scores] = operands;
    // Where a block is narrower than a vector, the next vector's scores overwrite the spare lanes.
    const int width = min(kLanes, cache.block_size);
    const int pack_stride = cache.block_size * F::kPack;
    const ptrdiff_t scales_offset = shift + size * cache.block_size * ptrdiff_t(sizeof(Stored));
    const int mask = cache.block_size - 1, lead = prefetch_order_.key_lead();
    for (int key = tiles.first; key < tiles.end; key += kAttentionVectors * width) {
      const Stored *keys[kAttentionVectors], *ahead[kAttentionVectors];
      Sum sums[Rows][kAttentionVectors];
      RINGSERVE_UNROLL
      for (int v = 0; v < kAttentionVectors; ++v) {
        const Part* part = prefetch_order_.keys(key + v * width);
        const int index = (key + v * width) & mask;
        keys[v] = reinterpret_cast<const Stored*>(part[0] + shift) + index * F::kPack;
        ahead[v] = reinterpret_cast<const Stored*>(part[lead] + shift) + index * F::kPack;
        if constexpr (F::kScaled && Fetch) {
          prefetch<kFetchLevel>(part[lead] + scales_offset + index * sizeof(float));
          prefetch<kFetchLevel>(*prefetch_order_.values(key + v * width) +
                                cache.value_scales_offset + index * sizeof(float));
        }
        RINGSERVE_UNROLL
        for (int r = 0; r < Rows; ++r) {
          sums[r][v] = Sum(splat(F::kScaled ? query_scales[first_row + r].first_sum : 0));
        }
      }
      prefetch_order_.fetch_share();
      const Input* queries = queries_[first_row] + query_column;
      size_t offset = 0;
      for (int d = 0; d < size; d += F::kPack, offset += pack_stride) {
        RINGSERVE_UNROLL
        for (int v = 0; v < kAttentionVectors * Fetch; ++v)
          prefetch<kFetchLevel>(ahead[v] + offset);
        accumulate<F>(sums, [&](int v) { return keys[v] + offset; }, queries + d, kMaxQuerySize);
      }
      RINGSERVE_UNROLL
      for (int v = 0; v < kAttentionVectors; ++v) {
        const int first = key + v * width;
        Floats key_scale = splat(1.0f);
        if constexpr (F::kScaled) {
          const ptrdiff_t offset = scales_offset + (first & mask) * ptrdiff_t(sizeof(float));
          key_scale = load_as<Floats>(*prefetch_order_.keys(first) + offset);
        }
        RINGSERVE_UNROLL
        for (int r = 0; r < Rows; ++r) store(scores[r] + first, to_floats(sums[r][v]) * key_scale);
      }
    }
  }

  // Scores are the sum of two products, each with its own scales: in trained models the rotated key
  // is far larger than the latent, and would leave it few of int8's steps.
  void score_latents(const CacheView& cache, KeyRange tiles, int first_row, int rows,
                     bool fetches) {
    const Keys latents{cache.value_size, 0, kMaxRotatedKeySize, latent_query_scales_, scores_};
    const Keys rotated{cache.head_size, -ptrdiff_t(cache.values_offset()), 0, query_scales_,
                       rotated_scores_};
    score(cache, rotated, tiles, first_row, rows, fetches);
    score(cache, latents, tiles, first_row, rows, fetches);
    for (int r = 0; r < rows; ++r) {
      const float rotated_scale = query_scales_[first_row + r].scale;
      const Floats scale = splat(latent_query_scales_[first_row + r].scale);
      for (int key = tiles.first; key < tiles.end; key += kLanes) {
        store(scores_[r] + key,
              fma(load(scores_[r] + key), scale, load(rotated_scores_[r] + key) * rotated_scale));
      }
    }
  }

  std::byte* transposed_latents() {
    return reinterpret_cast<std::byte*>(this) + kAttentionWorkerBytes;
  }

  // Transposes the span's latents, and gathers its values' scales.
  void prepare_values(const CacheView& cache, const Span& span) {
    has_values_ = true;
    const int width = min(kLanes, cache.block_size), mask = cache.block_size - 1;
    const size_t offset = cache.value_scales_offset;
    const int run = min(kTileKeys, cache.block_size);
    for (int key = span.first_key; cache.latent && key < span.end_key; key += run) {
      transpose_latents<F>(cache, *prefetch_order_.keys(key), key & mask, (key & mask) + run,
                           const_cast<std::byte*>(*prefetch_order_.values(key)));
    }
    for (int key = span.first_key; F::kScaled && key < span.end_key; key += width) {
      store(value_scales_ + key,
            load_as<Floats>(*prefetch_order_.values(key) + offset + (key & mask) * sizeof(float)));
    }
  }

  // Applies the soft cap, and with it the scale. Returns the scale that is left to apply.
  static float cap(float* scores, KeyRange tiles, float factor, float limit) {
    for (int key = tiles.first; key < tiles.end; key += kLanes) {
      store(scores + key, soft_cap(load(scores + key) * factor, limit * kLog2E));
    }
    return 1;
  }

  static void mask(float* scores, KeyRange tiles, KeyRange visible) {
    for (int key = tiles.first; key < min(visible.first, tiles.end); key += kLanes) {
      store(scores + key, lane_indices() < visible.first - key ? -kInfinity : load(scores + key));
    }
    for (int key = tiles.end - kLanes; key + kLanes > max(visible.end, tiles.first);
         key -= kLanes) {
      store(scores + key, keep_first(load(scores + key), visible.end - key, -kInfinity));
    }
  }

  static Floats largest_by_lane(const float* scores, KeyRange tiles) {
    Floats peak = splat(kLowestScore);
    for (const float* x = scores + tiles.first; x < scores + tiles.end; x += 4 * kLanes) {
      peak = max(peak, max(max(load(x), load(x + kLanes)),
                           max(load(x + 2 * kLanes), load(x + 3 * kLanes))));
    }
    return peak;
  }

  // Makes weights_ = 2^(score - peak), and the partials' headers. Each pass takes all rows, so that
  // their reductions, which are slow to finish, share vectors and overlap.
  RINGSERVE_INLINE void softmax(int rows, KeyRange tiles, const float* factors, float* partials,
                                int stride) {
    constexpr int kFours = divide_up(kAttentionRows, 4);
    const auto larger = [](auto a, auto b) { return max(a, b); };
    Floats peaks[kFours], totals[kFours];
    Words largest[kAttentionRows][kSpanTiles];
    for (int r = 0; r < rows; ++r) by_lane_[r] = largest_by_lane(scores_[r], tiles);
    for (int r = 0; r < rows; r += 4) peaks[r / 4] = reduce_four(by_lane_ + r, larger);
    float whole_peaks[kAttentionRows];
    for (int r = 0; r < rows; ++r) {
      whole_peaks[r] = __builtin_ceilf(max(kLowestScore, peaks[r / 4][r % 4] * factors[r]));
    }
    for (int r = 0; r < rows; ++r) {
      prefetch_order_.fetch_in_softmax(r, rows);
      by_lane_[r] = exponentiate(r, tiles, factors[r], whole_peaks[r], largest[r]);
    }
    for (int r = 0; r < rows; r += 4) {
      totals[r / 4] = reduce_four(by_lane_ + r, [](Floats a, Floats b) { return a + b; });
    }
    if constexpr (F::kScaled) {
      Floats inverses[kAttentionRows];
      for (int r = 0; r < rows; ++r) {
        const Floats most = Floats(reduce_four(largest[r], larger));
        weight_scales_[r] = most * (1.0f / kMaxUnsignedByte);
        if constexpr (kNarrow) {
          // The scale maps the largest weight to an integer. Otherwise equal weights would all be
          // rounded in the same direction, and their errors would add up.
          const Floats room =
              most / Floats(reduce_four(largest_sums_[r], larger)) * kMaxUnsignedByte;
          weight_scales_[r] =
              most / to_floats(Words(__builtin_convertvector(max(room, splat(1.0f)), Ints)));
        }
        inverses[r] = reciprocal_or_zero(weight_scales_[r]);
      }
      for (int r = 0; r < rows; ++r) quantize_weights(r, tiles, inverses[r]);
    }
    for (int r = 0; r < rows; ++r) {
      const PartialHeader header{whole_peaks[r], totals[r / 4][r % 4]};
      std::memcpy(partials + r * stride, &header, sizeof header);
    }
  }

  // Returns the weights' sums by lane. In int8, each weight is multiplied by its value's scale and
  // left in scores_ for quantize_weights, and `largest` receives each tile's maxima by lane.
  RINGSERVE_INLINE Floats exponentiate(int r, KeyRange tiles, float factor, float peak,
                                       Words (&largest)[kSpanTiles]) {
    float* scores = scores_[r];
    Floats total{};
    for (int tile = 0; F::kScaled && tile < kSpanTiles; ++tile) largest[tile] = Words{};
    for (int tile = tiles.first; tile < tiles.end; tile += kTileKeys) {
      prefetch_order_.fetch_share();
      Words most{};
      [[maybe_unused]] Words most_added{};
      [[maybe_unused]] Floats last{};
#pragma GCC unroll 8
      for (int i = 0; i < kTileKeys; i += kLanes) {
        const Floats score = fma(load(scores + tile + i), splat(factor), splat(-peak));
        const Floats weight = exp2<F::kCoarse>(score);
        total += weight;
        if constexpr (F::kScaled) {
          const Floats scaled = weight * load(value_scales_ + tile + i);
          most = max(most, Words(scaled));
          if constexpr (kNarrow) {  // of the weights that will share a 16-bit sum
            if (i % kNarrowKeys > 0) {
              most_added = max(most_added, Words(add_partners<1>(add_partners<4>(last + scaled))));
            }
            last = scaled;
          }
          store(scores + tile + i, scaled);
        } else {
          store(weights_[r] + tile + i, weight);
        }
      }
      if constexpr (F::kScaled) largest[unsigned(tile) / kTileKeys] = most;
      if constexpr (kNarrow) largest_sums_[r][unsigned(tile) / kTileKeys] = most_added;
    }
    return total;
  }

  RINGSERVE_INLINE void quantize_weights(int r, KeyRange tiles, const Floats& inverses) {
    for (int tile = tiles.first; tile < tiles.end; tile += kTileKeys) {
      const Floats inverse = splat(inverses[unsigned(tile) / kTileKeys]);
      RINGSERVE_UNROLL
      for (int i = 0; i < kTileKeys; i += kLanes) {
        store_low_bytes(weights_[r] + tile + i,
                        Words(fma(load(scores_[r] + tile + i), inverse, splat(kRounder))));
      }
    }
  }

  // partials = weights_ . values. Lanes past the head's size read what follows in the pool, and
  // nothing uses their sums.
  template <int Rows, bool Fetch>
  [[gnu::noinline]] void sum_values(const Attention& layer, KeyRange tiles, float* partials) {
    const int value_size = layer.cache.value_size;
    const int stride = partial_stride(value_size);
    const int run = min(kTileKeys, layer.cache.block_size);
    const int summed = F::kScaled ? kTileKeys : tiles.end - tiles.first;  // keys, in registers
    const float unit = kIsFp8<F> ? F::kUnit * layer.value_scale : 1;
    const int mask = layer.cache.block_size - 1, lead = prefetch_order_.value_lead();
    const size_t scales_offset = layer.cache.value_scales_offset;
    for (int first = tiles.first; first < tiles.end; first += summed) {
      for (int d = 0; d < value_size; d += kAttentionVectors * kLanes) {
        prefetch_order_.fetch_share();
        Sum sums[Rows][kAttentionVectors] = {};
        for (int key = first; key < first + summed; key += run) {
          const Part* part = prefetch_order_.values(key);
          const int offset = (key & mask) * value_size + d * F::kPack;
          const auto* values = reinterpret_cast<const Stored*>(part[0]) + offset;
          const ptrdiff_t distance = part[lead] - part[0];
          if (F::kScaled && Fetch)
            prefetch<kFetchLevel>(part[lead] + scales_offset + (key & mask) * sizeof(float));
          const Input* weights = reinterpret_cast<const Input*>(weights_) + key;
          for (int i = 0; i < run; i += F::kPack, values += value_size * F::kPack) {
            RINGSERVE_UNROLL
            for (int j = 0; j < kAttentionVectors * kVector * int(sizeof(Stored)) * Fetch;
                 j += kCacheLine) {
              prefetch<kFetchLevel>(reinterpret_cast<Part>(values) + distance + j);
            }
            accumulate<typename F::Values>(
                sums, [values](int v) { return values + v * kVector; }, weights + i, kSpanKeys);
          }
        }
        add_to_partials(sums, first, first == tiles.first, unit, partials + d, stride);
      }
    }
  }

  // sum_values for AVX2, where the instruction count is the limit. Adding several keys' products in
  // 16 bits before widening them saves a third of the instructions.
  template <int Rows, bool Fetch>
  [[gnu::noinline]] void sum_values_narrow(const CacheView& cache, KeyRange tiles,
                                           float* partials) {
    constexpr int kRuns = kTileKeys / kMinBlockSize;
    const size_t value_size = cache.value_size;
    const int stride = partial_stride(cache.value_size);
    const int mask = cache.block_size - 1, lead = prefetch_order_.value_lead();
    for (int first = tiles.first; first < tiles.end; first += kTileKeys) {
      Part runs[kRuns], ahead[kRuns];
      for (int run = 0; run < kRuns; ++run) {
        const int key = first + run * kMinBlockSize;
        const Part* part = prefetch_order_.values(key);
        runs[run] = part[0] + (key & mask) * value_size;
        if (Fetch) ahead[run] = part[lead] + (key & mask) * value_size;
      }
      for (size_t d = 0; d < value_size; d += kAttentionVectors * kLanes) {
        prefetch_order_.fetch_share();
        Sum sums[Rows][kAttentionVectors] = {};
#pragma GCC unroll 1
        for (unsigned key = 0; key < kTileKeys; key += kNarrowKeys) {
          Sum narrow[Rows][kAttentionVectors] = {};
          RINGSERVE_UNROLL
          for (int i = 0; i < kNarrowKeys; i += F::kPack) {
            const int run = key / kMinBlockSize + i / kMinBlockSize;
            const size_t offset = i % kMinBlockSize * value_size + d * F::kPack;
            const auto* values = reinterpret_cast<const Stored*>(runs[run] + offset);
            if (Fetch) prefetch<kFetchLevel>(ahead[run] + offset);
            accumulate<typename F::Values>(
                narrow, [values](int v) { return values + v * kVector; },
                weights_[0] + first + key + i, kSpanKeys);
          }
          RINGSERVE_UNROLL
          for (int r = 0; r < Rows; ++r) {
            RINGSERVE_UNROLL
            for (int v = 0; v < kAttentionVectors; ++v) {
              sums[r][v] = add_narrow(sums[r][v], narrow[r][v]);
            }
          }
        }
        add_to_partials(sums, first, first == tiles.first, 1, partials + d, stride);
      }
    }
  }

  // Scales the sums of the keys from `first` on, and adds them to the partial results. The scale is
  // `unit`, or in int8 that of each row's weights.
  template <int Rows>
  RINGSERVE_INLINE void add_to_partials(const Sum (&sums)[Rows][kAttentionVectors], int first,
                                        bool replace, float unit, float* partials, int stride) {
    RINGSERVE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats scale = splat(F::kScaled ? weight_scales_[r][first / kTileKeys] : unit);
      RINGSERVE_UNROLL
      for (int v = 0; v < kAttentionVectors; ++v) {
        float* target = partials + r * stride + kPartialHeader + v * kLanes;
        store(target, fma(to_floats(sums[r][v]), scale, replace ? Floats{} : load(target)));
      }
    }
  }

  alignas(kCacheLine) Input queries_[kQueryRows][kMaxQuerySize];
  alignas(kCacheLine) Scores scores_[kAttentionRows];
  alignas(kCacheLine) float value_scales_[kSpanKeys + kLanes];
  alignas(kCacheLine) Input weights_[kAttentionRows][kSpanKeys];
  alignas(kCacheLine) float partials_[kAttentionRows * kMaxStride];
  alignas(kCacheLine) float merged_[kQueryRows * kMaxStride];
  Floats by_lane_[round_up(kAttentionRows, 4)];
  Floats weight_scales_[kAttentionRows];  // a lane for each tile
  Words largest_sums_[kNarrow ? kAttentionRows : 1][kSpanTiles];
  InputScale query_scales_[kQueryRows];
  InputScale latent_query_scales_[kQueryRows];
  alignas(kCacheLine) Scores rotated_scores_[kAttentionRows];
  PositionRange visible_[kQueryRows];
  const Segment* encoded_for_;  // the segment that queries_ are rotated for
  bool has_values_;             // whether prepare_values has run for this span
  PrefetchOrder<kFetchesSpans> prefetch_order_;
};

template <class F>
void attend(const Attention& layer, int task, int previous, void* scratch) {
  static_assert(sizeof(AttentionWorker<F>) <= kAttentionWorkerBytes);
  static_cast<AttentionWorker<F>*>(scratch)->run(layer, task, previous);
}

}  // namespace ringserve::RINGSERVE_ISA
