// Decode attention over a paged KV cache, split over the context as in PagedAttention v2.
//
// It is the twin of the Triton kernel `paged_attention`: it reads the same records (records.py) and
// leaves the same partial results for `merge_splits`. A thread block has 16 query rows, which are
// the query heads of one KV head for a few tokens, so each key is read once for all of them.
//
// The block takes runs of 64 keys from every segment in turn, and each warp takes 16 keys of a run.
// A warp copies its own keys and values to shared memory several runs ahead, so the main loop needs
// no barrier between warps. That pipeline does not drain between segments: the sinks are staged in
// shared memory while the ring's first keys are on their way. At the end the warps' softmaxes are
// merged by log-sum-exp.
//
// The compiler is given the records' columns and: HEAD (64 or 128), STAGES, SHARED_BYTES,
// HARDWARE_FP8, and the types QUERY, OUTPUT, STORED (in the cache) and OPERAND (of the matmuls).
#include <primitives.cuh>

enum class Fp8 : uint8_t {};

// The launch fills these in the same order.
struct Arguments {
  const QUERY* queries;  // [tokens, heads, HEAD], not rotated
  OUTPUT* out;           // [tokens, heads, HEAD]
  float* log_sums;       // [tokens, heads]: log2 of each softmax's denominator
  float* partials;       // [partials, KV heads, 16, HEAD]
  float* partial_log_sums;
  const uint8_t* pool;       // [blocks, key or value, KV heads, block size, HEAD]
  const float* sink_logits;  // [heads], or null
  const int* inputs;
  const int* tiles;
  int query_stride;
  int block_bytes;  // from one block of the pool to the next
  int block_shift;  // log2 of the block size
  int kv_heads;
  int group;   // query heads for each KV head
  int rotary;  // 0 in a layer without RoPE
  int window;  // 0 for none
  float scale;
  float value_scale;
  float cap;  // 0 for none
};

namespace {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
constexpr int kRows = 16;
constexpr int kWarpKeys = 16;
constexpr int kRunKeys = kWarps * kWarpKeys;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

constexpr bool kFp8 = sizeof(STORED) == 1;
constexpr int kVectorBytes = HEAD * sizeof(STORED);
// 16 more bytes in each row of shared memory put the 8 rows of an ldmatrix in different banks.
constexpr int kPadding = 16;

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kNoScore = -1e30f;  // finite, so that a row which has seen no key stays a number
// Without the hardware's conversion, `widen` gives 1/256 of each value, which the scales undo.
constexpr float kWidenedUnit = kFp8 && !HARDWARE_FP8 ? 256.0f : 1.0f;

struct Stage {
  uint8_t keys[kWarpKeys][kVectorBytes + kPadding];
  uint8_t values[kWarpKeys][kVectorBytes + kPadding];
};

struct WarpResult {
  float sums[kRows][HEAD];
  float largest[kRows];
  float total[kRows];
};

struct Shared {
  uint32_t queries[kRows][(2 * HEAD + kPadding) / 4];  // pairs of operands
  union {
    Stage stages[kWarps][STAGES];
    WarpResult results[kWarps];
  };
};
static_assert(sizeof(Shared) == SHARED_BYTES);

__device__ int warp() { return threadIdx.x / 32; }
__device__ int lane() { return threadIdx.x % 32; }
__device__ float to_float(float x) { return x; }

struct KeyRange {
  int low, high;
};

// The keys of a segment that the chunk's token j sees. Neither bound falls as j grows.
__device__ KeyRange visible(const int* segment, int j, int window) {
  int low = max(segment[SEGMENT_OLDEST] + j, 0);
  if (window) low = max(low, segment[SEGMENT_REACH] + j * segment[SEGMENT_MOVES] - (window - 1));
  return {low, min(segment[SEGMENT_NEWEST] + j + 1, segment[SEGMENT_KEYS])};
}

// Walks this block's runs of keys. The splits of a tile take runs in turn, across segments too.
class Runs {
 public:
  const int* segment = nullptr;
  int first_key = 0;  // of the run
  int end = 0;        // of the keys that any row sees in the segment

  __device__ Runs(const Arguments& a, const int* tile)
      : tile_(tile),
        next_segment_(a.inputs + tile[TILE_SEGMENT]),
        segments_left_(tile[TILE_SEGMENTS]),
        splits_(tile[TILE_SPLITS]),
        window_(a.window) {
    advance();
  }

  __device__ bool done() const { return first_key >= end; }

  __device__ void advance() {
    first_key += splits_ * kRunKeys;
    for (; done() && segments_left_; --segments_left_, next_segment_ += SEGMENT_SIZE) {
      segment = next_segment_;
      const int start = visible(segment, tile_[TILE_FIRST], window_).low;
      end = visible(segment, tile_[TILE_FIRST] + tile_[TILE_TOKENS] - 1, window_).high;
      const int turn = (tile_[TILE_SPLIT] + splits_ - earlier_runs_ % splits_) % splits_;
      first_key = start + turn * kRunKeys;
      if (start < end) earlier_runs_ += (end - start + kRunKeys - 1) / kRunKeys;
    }
  }

 private:
  const int* tile_;
  const int* next_segment_;
  int segments_left_, splits_, window_;
  int earlier_runs_ = 0;
};

// Copies one warp's share of each run to shared memory.
class Prefetcher {
 public:
  __device__ Prefetcher(const Arguments& a, const int* tile) : a_(a), runs_(a, tile) { locate(); }

  // Starts to copy the next run. After the last it commits empty groups, which keeps the count.
  __device__ void copy_next(Stage& stage) {
    if (!runs_.done()) {
      constexpr int kLanesPerKey = kVectorBytes / 16;
      const int own_slot = block_ < 0 ? -1 : (block_ << a_.block_shift) + within_;
      const int byte = lane() % kLanesPerKey * 16;
      const int head_bytes = kVectorBytes << a_.block_shift;
#pragma unroll
      for (int first = 0; first < kWarpKeys; first += 32 / kLanesPerKey) {
        const int key = first + lane() / kLanesPerKey;
        const int found = __shfl_sync(kAllLanes, own_slot, key), slot = max(found, 0);
        const uint8_t* source = a_.pool + int64_t{slot >> a_.block_shift} * a_.block_bytes;
        source += blockIdx.y * head_bytes + within_block(slot) * kVectorBytes + byte;
        copy_async(&stage.keys[key][byte], source, found >= 0);
        copy_async(&stage.values[key][byte], source + a_.kv_heads * head_bytes, found >= 0);
      }
      runs_.advance();
      locate();
    }
    commit_copies();
  }

 private:
  __device__ int within_block(int index) const { return index & ((1 << a_.block_shift) - 1); }

  // Looks this lane's key up in the block table one run early, which hides that load's latency.
  __device__ void locate() {
    const int key = runs_.first_key + warp() * kWarpKeys + lane() % kWarpKeys;
    block_ = -1;
    if (key >= runs_.end) return;
    int index = runs_.segment[SEGMENT_INDEX] + key;
    if (index >= runs_.segment[SEGMENT_SLOTS]) index -= runs_.segment[SEGMENT_SLOTS];
    block_ = a_.inputs[runs_.segment[SEGMENT_TABLE] + (index >> a_.block_shift)];
    within_ = within_block(index);
  }

  const Arguments& a_;
  Runs runs_;
  int block_ = -1, within_ = 0;
};

// Two bytes of a word of FP8 codes as two Float16.
template <int kLow, int kHigh>
__device__ uint32_t widen(uint32_t codes) {
  if constexpr (HARDWARE_FP8) return widen_fp8(__byte_perm(codes, 0, kLow | kHigh << 4));
  const uint32_t spread = __byte_perm(codes, 0, 0x0404 | kLow << 4 | kHigh << 12);
  return (spread & 0x80008000) | (spread & 0x7F007F00) >> 1;
}

// The whole block rotates the queries to where they meet this segment.
__device__ void stage_queries(const Arguments& a, const int* tile, const int* segment,
                              Shared& shared) {
  const int half = a.rotary / 2;
#pragma unroll 4
  for (int i = threadIdx.x; i < kRows * HEAD / 2; i += kThreads) {
    const int row = i / (HEAD / 2), pair = i % (HEAD / 2), token = row / a.group;
    float x[2] = {};
    if (token < tile[TILE_TOKENS]) {
      const QUERY* query = a.queries + int64_t{tile[TILE_ROW] + token} * a.query_stride;
      query += (blockIdx.y * a.group + row % a.group) * HEAD;
      const int j = tile[TILE_FIRST] + token;
      const float* cos = reinterpret_cast<const float*>(a.inputs);
      cos += (segment[SEGMENT_ROPE_ROW] + j * segment[SEGMENT_MOVES]) * a.rotary;
      const float* sin = cos + half;
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const int d = 2 * pair + k;
        x[k] = to_float(query[d]);
        if (d < half) {
          x[k] = x[k] * cos[d] - to_float(query[d + half]) * sin[d];
        } else if (d < a.rotary) {
          x[k] = x[k] * cos[d - half] + to_float(query[d - half]) * sin[d - half];
        }
      }
    }
    // ldmatrix gives a lane four neighbouring FP8 codes of a key, where mma expects two pairs that
    // lie 8 apart. Shuffling the query's dimensions to match leaves the dot product unchanged.
    const int column = kFp8 ? pair / 8 * 8 + pair % 8 / 2 + pair % 2 * 4 : pair;
    shared.queries[row][column] = pack(OPERAND{}, x[0], x[1]);
  }
}

// One warp's online softmax. In mma's layout, a lane has the rows lane / 4 and lane / 4 + 8, and
// of each 8 columns the two from 2 * (lane % 4).
class WarpAttention {
 public:
  __device__ void begin_segment(const Arguments& a, const int* tile, const int* segment,
                                const Shared& shared) {
#pragma unroll
    for (int k = 0; k < HEAD / 16; ++k) {
      load_matrices<false>(queries_[k], &shared.queries[lane() % 16][8 * k + lane() / 16 * 4]);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      seen_[r] = visible(segment, tile[TILE_FIRST] + row(r) / a.group, a.window);
    }
  }

  __device__ void attend(const Arguments& a, const Stage& stage, int first_key) {
    float scores[2][4] = {};  // keys 0 to 7, and 8 to 15
    multiply_keys(stage, scores);
    uint32_t weights[4];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float x[4], largest = largest_[r];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = first_key + i / 2 * 8 + lane() % 4 * 2 + i % 2;
        x[i] = scores[i / 2][2 * r + i % 2] * (a.scale * kWidenedUnit);
        if (a.cap != 0) x[i] = a.cap * tanhf(x[i] / a.cap);
        x[i] = seen_[r].low <= key && key < seen_[r].high ? x[i] * kLog2E : 2 * kNoScore;
        largest = fmaxf(largest, x[i]);
      }
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
      rescale(r, largest);
#pragma unroll
      for (int i = 0; i < 4; ++i) total_[r] += x[i] = exp2f(x[i] - largest);
      weights[r] = pack(OPERAND{}, x[0], x[1]);
      weights[r + 2] = pack(OPERAND{}, x[2], x[3]);
    }
    multiply_values(stage, weights);
  }

  __device__ void write(WarpResult& result, int live_rows) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float total = total_[r] + __shfl_xor_sync(kAllLanes, total_[r], 1);
      total += __shfl_xor_sync(kAllLanes, total, 2);
      if (row(r) >= live_rows) continue;
      if (lane() % 4 == 0) result.largest[row(r)] = largest_[r], result.total[row(r)] = total;
#pragma unroll
      for (int i = 0; i < HEAD / 4; ++i) {
        const int n = i / 2, column = lane() % 4 * 2 + i % 2;
        const int d = kFp8 ? n / 2 * 16 + 2 * column + n % 2 : 8 * n + column;
        result.sums[row(r)][d] = sums_[n][2 * r + i % 2];
      }
    }
  }

 private:
  __device__ static int row(int r) { return lane() / 4 + 8 * r; }

  // The c-th 32 bytes of 16 vectors: both halves of vectors 0 to 7, then those of 8 to 15.
  template <bool kTransposed>
  __device__ static void load(uint32_t (&m)[4], const decltype(Stage::keys)& vectors, int c) {
    const int vector = lane() % 8 + lane() / 16 * 8;
    load_matrices<kTransposed>(m, &vectors[vector][32 * c + lane() / 8 % 2 * 16]);
  }

  __device__ void multiply_keys(const Stage& stage, float (&scores)[2][4]) const {
#pragma unroll
    for (int c = 0; c < kVectorBytes / 32; ++c) {
      uint32_t m[4];
      load<false>(m, stage.keys, c);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const uint32_t low = m[2 * n], high = m[2 * n + 1];
        if constexpr (kFp8) {
          mma(OPERAND{}, scores[n], queries_[2 * c], widen<0, 1>(low), widen<2, 3>(low));
          mma(OPERAND{}, scores[n], queries_[2 * c + 1], widen<0, 1>(high), widen<2, 3>(high));
        } else {
          mma(OPERAND{}, scores[n], queries_[c], low, high);
        }
      }
    }
  }

  __device__ void multiply_values(const Stage& stage, const uint32_t (&weights)[4]) {
#pragma unroll
    for (int c = 0; c < kVectorBytes / 32; ++c) {
      uint32_t m[4];
      load<true>(m, stage.values, c);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int n = 2 * c + h;
        if constexpr (kFp8) {
          // ldmatrix transposes pairs of codes, so even and odd dimensions get a matmul each.
          mma(OPERAND{}, sums_[2 * n], weights, widen<0, 2>(m[h]), widen<0, 2>(m[h + 2]));
          mma(OPERAND{}, sums_[2 * n + 1], weights, widen<1, 3>(m[h]), widen<1, 3>(m[h + 2]));
        } else {
          mma(OPERAND{}, sums_[n], weights, m[h], m[h + 2]);
        }
      }
    }
  }

  __device__ void rescale(int r, float largest) {
    const float factor = exp2f(largest_[r] - largest);
    largest_[r] = largest;
    total_[r] *= factor;
#pragma unroll
    for (int n = 0; n < HEAD / 8; ++n) sums_[n][2 * r] *= factor, sums_[n][2 * r + 1] *= factor;
  }

  uint32_t queries_[HEAD / 16][4] = {};
  KeyRange seen_[2] = {};
  float sums_[HEAD / 8][4] = {};             // of the values, weighted
  float largest_[2] = {kNoScore, kNoScore};  // score so far, as an exponent of 2
  float total_[2] = {};                      // of this lane's weights
};

// Merges the warps' results into the output, or into a partial result if the tile is split.
__device__ void merge_warps(const Arguments& a, const int* tile, const Shared& shared) {
  for (int i = threadIdx.x; i < tile[TILE_TOKENS] * a.group * HEAD; i += kThreads) {
    const int row = i / HEAD, d = i % HEAD, head = blockIdx.y * a.group + row % a.group;
    const bool has_sink = a.sink_logits && tile[TILE_SPLIT] == 0;
    const float sink = has_sink ? a.sink_logits[head] * kLog2E : kNoScore;
    float largest = sink;
    for (const WarpResult& each : shared.results) largest = fmaxf(largest, each.largest[row]);
    float total = has_sink ? exp2f(sink - largest) : 0, sum = 0;
    for (const WarpResult& each : shared.results) {
      const float factor = exp2f(each.largest[row] - largest);
      total += each.total[row] * factor;
      sum += each.sums[row][d] * factor;
    }
    if (total == 0) total = 1;  // a split may see no key
    const float y = sum * (a.value_scale * kWidenedUnit) / total, log_sum = largest + log2f(total);
    if (tile[TILE_SPLITS] > 1) {
      const int index = (tile[TILE_PARTIAL] * a.kv_heads + blockIdx.y) * kRows + row;
      a.partials[index * HEAD + d] = y;
      if (d == 0) a.partial_log_sums[index] = log_sum;
    } else {
      const int64_t index = int64_t{tile[TILE_ROW] + row / a.group} * a.kv_heads * a.group + head;
      a.out[index * HEAD + d] = OUTPUT{static_cast<uint16_t>(pack(OUTPUT{}, y, 0))};
      if (d == 0) a.log_sums[index] = log_sum;
    }
  }
}

}  // namespace

// The grid is [tiles, KV heads].
extern "C" __global__ void __launch_bounds__(kThreads)
    decode_attention(const __grid_constant__ Arguments a) {
  const int* tile = a.tiles + blockIdx.x * TILE_SIZE;
  if (tile[TILE_TOKENS] == 0) {
    wait_for_previous_kernel();  // the next kernel waits only for this one
    return;
  }
  Shared& shared = dynamic_shared<Shared>();
  Stage* stages = shared.stages[warp()];
  // The records were written before the step's first layer, so they can be read before the wait.
  Prefetcher prefetcher(a, tile);
  Runs runs(a, tile);
  wait_for_previous_kernel();
  for (int stage = 0; stage < STAGES - 1; ++stage) prefetcher.copy_next(stages[stage]);

  WarpAttention attention;
  const int* segment = nullptr;
  for (int stage = 0; !runs.done(); runs.advance(), stage = (stage + 1) % STAGES) {
    if (segment != runs.segment) {
      segment = runs.segment;
      __syncthreads();  // every warp has read the previous segment's queries
      stage_queries(a, tile, segment, shared);
      __syncthreads();  // the queries are written
      attention.begin_segment(a, tile, segment, shared);
    }
    wait_for_copies<STAGES - 2>();
    __syncwarp();  // every lane's copies have arrived, and none still reads the previous stage
    prefetcher.copy_next(stages[(stage + STAGES - 1) % STAGES]);
    const int first_key = runs.first_key + warp() * kWarpKeys;
    if (first_key < runs.end) attention.attend(a, stages[stage], first_key);
  }

  __syncthreads();  // no warp still reads its stages, whose memory the results take over
  attention.write(shared.results[warp()], tile[TILE_TOKENS] * a.group);
  __syncthreads();  // the results are written
  merge_warps(a, tile, shared);
}
