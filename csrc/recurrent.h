// The recurrent layers: a short convolution, and Gated DeltaNet. ringserve.config.StateSpec and
// ringserve.backends.protocol.Operators define them.
//
// A layer's part of a state is its log, [log_rows][log_width], and then each value head's matrix.
// A matrix is cut into strips of kStripColumns, each [key_size][columns], which fit the L1 cache.
#pragma once

#include "cache.h"
#include "step.h"

namespace ringserve {

constexpr int kStripColumns = 64;
constexpr int kScanTokens = 32;     // a task takes this many through one strip before the next
constexpr int kConvChannels = 256;  // in a task of the short convolution

struct StateSpec {
  int64_t channels, taps, log_rows, key_heads, value_heads, key_size, value_size;

  RINGSERVE_SHARED int64_t log_width() const { return channels + 2 * value_heads; }
  RINGSERVE_SHARED int64_t matrix_floats() const { return key_size * value_size; }
  RINGSERVE_SHARED int64_t layer_floats() const {
    return log_rows * log_width() + value_heads * matrix_floats();
  }
  int64_t max_lag() const { return log_rows - (taps - 1); }
  // What one task of either kind needs.
  size_t scratch_bytes() const;
};

// One layer in one step.
struct Recurrent {
  StateSpec spec;
  int64_t index;
  Cache* cache;
  const int32_t* blocks;  // of all the step's states
  const float *conv, *conv_bias, *decay_rates, *decay_bias, *norm;
  float norm_eps;
  Rows input, gates, output;

  // Copies `width` columns of the log's rows for the `depth` tokens before the run, oldest first.
  void read_log(const StateRun& run, int depth, int column, int width, float* target) const;
  // Logs the run's newest inputs. Every task of the run must have read the log by then.
  void write_log(const StateRun& run) const;
  void read_matrix(const StateRun& run, int head, float* target) const;
  void write_matrix(const StateRun& run, int head, const float* source) const;

 private:
  size_t log_offset(int64_t position) const;
  size_t matrix_offset(int head) const;
};

}  // namespace ringserve
