// The recurrent layers. A token's arithmetic is the same in a prefill, a decode and a replay.
//
// The delta rule runs token by token. Its chunked form would multiply matrices instead, but it
// needs more operations, and its rounding would depend on where the chunks are cut.
#pragma once

#include "../recurrent.h"
#include "kernels/rows.h"

namespace ringserve::RINGSERVE_ISA {

constexpr float kL2NormEps = 1e-6f;

// Some columns of a run's inputs. The tokens before its first, which is token 0, are in the log.
class Columns {
 public:
  // Takes the room for the logged rows from `scratch`.
  Columns(const Recurrent& layer, const StateRun& run, int column, int width, float*& scratch)
      : layer_(layer), column_(column), width_(width) {
    const int depth = int(run.lag + layer.spec.taps - 1), channels = int(layer.spec.channels);
    layer.read_log(run, depth, column, width, scratch);
    logged_end_ = scratch += depth * width;
    const Rows rows = column < channels ? layer.input : layer.gates;
    own_ = {rows.row(int(run.first_row)) + (column < channels ? column : column - channels),
            rows.stride};
  }

  float* at(int token) const { return token < 0 ? logged_end_ + token * width_ : own_.row(token); }

  Floats convolve(int token, int i) const {
    const int taps = int(layer_.spec.taps);
    Floats sum{};
    for (int tap = 0; tap < taps; ++tap) {
      const float* weights = layer_.conv + tap * layer_.spec.channels + column_;
      sum = fma(load(weights + i), load(at(token + tap + 1 - taps) + i), sum);
    }
    return sum;
  }

  // Writes the SiLU of the token's convolution, and returns the sum of its squares.
  float activate(int token, float* target) const {
    Floats squares{};
    for (int i = 0; i < width_; i += kLanes) {
      const Floats x = convolve(token, i), y = times_sigmoid(x, x);
      store(target + i, y);
      squares = fma(y, y, squares);
    }
    return sum_lanes(squares)[0];
  }

 private:
  const Recurrent& layer_;
  int column_, width_;
  float* logged_end_;
  Rows own_;
};

// The input's rows are B, C and x. B becomes B * x, which is what the log holds.
inline void short_conv(const Recurrent& layer, const StateRun& run, int part, float* scratch) {
  const int channels = int(layer.spec.channels), first = part * kConvChannels;
  const int width = min(kConvChannels, channels - first);
  const Columns products(layer, run, first, width, scratch);
  for (int token = 0; token < run.num_tokens; ++token) {
    float* b = products.at(token);
    float* target = layer.output.row(int(run.first_row) + token) + first;
    for (int i = 0; i < width; i += kLanes) {
      store(b + i, load(b + i) * load(b + 2 * channels + i));
      const Floats bias = layer.conv_bias ? load(layer.conv_bias + first + i) : Floats{};
      store(target + i, (products.convolve(token, i) + bias) * load(b + channels + i));
    }
  }
}

struct DeltaToken {
  float *query, *key, *value, *output;
  float decay, beta, key_dot_query;
};

// One token's step on some columns of a matrix S. Both products read the old S in one pass, since
// the output, q (decay S + k' delta), is also decay (q S) + (q . k) delta.
template <int Vectors>
RINGSERVE_INLINE void delta_step(const DeltaToken token, int key_size, int column, float* matrix,
                                 int stride) {
  Floats known[Vectors]{}, read[Vectors]{}, delta[Vectors];
  for (int i = 0; i < key_size; ++i) {
    const Floats key = splat(token.key[i]), query = splat(token.query[i]);
    RINGSERVE_UNROLL for (int j = 0; j < Vectors; ++j) {
      const Floats cell = load(matrix + i * stride + j * kLanes);
      known[j] = fma(cell, key, known[j]);
      read[j] = fma(cell, query, read[j]);
    }
  }
  const Floats decay = splat(token.decay);
  RINGSERVE_UNROLL for (int j = 0; j < Vectors; ++j) {
    const int at = column + j * kLanes;
    delta[j] = (load(token.value + at) - decay * known[j]) * token.beta;
    store(token.output + at, fma(delta[j], splat(token.key_dot_query), decay * read[j]));
  }
  for (int i = 0; i < key_size; ++i) {
    const Floats key = splat(token.key[i]);
    RINGSERVE_UNROLL for (int j = 0; j < Vectors; ++j) {
      float* cell = matrix + i * stride + j * kLanes;
      store(cell, fma(delta[j], key, load(cell) * decay));
    }
  }
}

inline void scan(const StateSpec& spec, const DeltaToken* tokens, int count, float* matrix) {
  constexpr int kVectors = 4;
  const int key_size = int(spec.key_size), value_size = int(spec.value_size);
  for (int column = 0; column < value_size; column += kVectors * kLanes) {
    const int strip = column / kStripColumns * kStripColumns;
    const int stride = min(kStripColumns, value_size - strip);
    float* cells = matrix + strip * key_size + (column - strip);
    with_constant<kVectors>((value_size - column) / kLanes, [&]<int Vectors>() {
      for (int t = 0; t < count; ++t) {
        delta_step<Vectors>(tokens[t], key_size, column, cells, stride);
      }
    });
  }
}

// One value head's inputs. Heads that share a query and a key each compute them, which costs a
// tenth of the scan and lets all heads run at once.
class DeltaHead {
 public:
  DeltaHead(const Recurrent& layer, const StateRun& run, int head, float* scratch)
      : layer_(layer),
        head_(head),
        size_(int(layer.spec.key_size)),
        key_head_(int(head * layer.spec.key_heads / layer.spec.value_heads)),
        keys_(int(layer.spec.key_heads) * size_),
        query_(layer, run, key_head_ * size_, size_, scratch),
        key_(layer, run, keys_ + key_head_ * size_, size_, scratch),
        value_(layer, run, int(2 * keys_ + head * layer.spec.value_size),
               int(layer.spec.value_size), scratch),
        b_(layer, run, int(layer.spec.channels + head), 1, scratch),
        a_(layer, run, int(layer.spec.channels + layer.spec.value_heads + head), 1, scratch) {}

  // `room` holds the token's four vectors.
  DeltaToken prepare(int token, float* room) const {
    float *query = room, *key = query + size_, *value = key + size_;
    const float query_factor =
        1 / __builtin_sqrtf((query_.activate(token, query) + kL2NormEps) * float(size_));
    const float key_factor = 1 / __builtin_sqrtf(key_.activate(token, key) + kL2NormEps);
    value_.activate(token, value);
    Floats dot{};
    for (int i = 0; i < size_; i += kLanes) {
      store(query + i, load(query + i) * query_factor);
      store(key + i, load(key + i) * key_factor);
      dot = fma(load(query + i), load(key + i), dot);
    }
    const float a = *a_.at(token) + layer_.decay_bias[head_];
    const float softplus = max(0.0f, a) + __builtin_log1pf(__builtin_expf(-__builtin_fabsf(a)));
    return {.query = query,
            .key = key,
            .value = value,
            .output = value + layer_.spec.value_size,
            .decay = __builtin_expf(-layer_.decay_rates[head_] * softplus),
            .beta = times_sigmoid(splat(1.0f), splat(*b_.at(token)))[0],
            .key_dot_query = sum_lanes(dot)[0]};
  }

 private:
  const Recurrent& layer_;
  int head_, size_, key_head_, keys_;
  Columns query_, key_, value_, b_, a_;
};

inline void delta_net(const Recurrent& layer, const StateRun& run, int head, float* scratch) {
  const StateSpec& spec = layer.spec;
  const int size = int(spec.value_size), token_floats = 2 * int(spec.key_size + size);
  float *matrix = scratch, *tile = matrix + spec.matrix_floats();
  const DeltaHead inputs(layer, run, head, tile + kScanTokens * token_floats);
  layer.read_matrix(run, head, matrix);

  const int stored_at = int(run.advance - run.lag);
  for (int first = -int(run.lag), end; first < run.num_tokens; first = end) {
    end = min(first + kScanTokens, first < stored_at ? stored_at : int(run.num_tokens));
    DeltaToken tokens[kScanTokens];
    for (int t = first; t < end; ++t) {
      tokens[t - first] = inputs.prepare(t, tile + (t - first) * token_floats);
    }
    scan(spec, tokens, end - first, matrix);
    if (end == stored_at) layer.write_matrix(run, head, matrix);
    for (int t = max(first, 0); t < end; ++t) {
      const int row = int(run.first_row) + t;
      float* output = tokens[t - first].output;
      rms_norm(output, layer.norm, size, layer.norm_eps, output);
      gate_rows(layer.input.row(row) + spec.channels + head * size, output,
                {Activation::kSilu, 0, 0}, size, layer.output.row(row) + head * size);
    }
  }
}

}  // namespace ringserve::RINGSERVE_ISA
