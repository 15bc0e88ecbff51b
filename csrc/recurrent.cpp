#include "recurrent.h"

#include <algorithm>

namespace ringserve {

size_t StateSpec::scratch_bytes() const {
  const int64_t logged = std::max<int64_t>(kConvChannels, 2 * key_size + value_size + 2);
  const int64_t tile = kScanTokens * 2 * (key_size + value_size);
  return row_stride(matrix_floats() + tile + log_rows * logged) * sizeof(float);
}

void Recurrent::read_log(const StateRun& run, int depth, int column, int width,
                         float* target) const {
  for (int row = 0; row < depth; ++row) {
    cache->read_state(blocks + run.first_block, log_offset(run.position - depth + row) + column,
                      {target + row * width, size_t(width)});
  }
}

void Recurrent::write_log(const StateRun& run) const {
  const int32_t* own = blocks + run.first_block;
  for (int64_t t = std::max<int64_t>(0, run.num_tokens - spec.log_rows); t < run.num_tokens; ++t) {
    const int row = int(run.first_row + t);
    const size_t offset = log_offset(run.position + t), channels = spec.channels;
    cache->write_state(own, offset, {input.row(row), channels});
    if (gates.data) {
      cache->write_state(own, offset + channels, {gates.row(row), size_t(2 * spec.value_heads)});
    }
  }
}

void Recurrent::read_matrix(const StateRun& run, int head, float* target) const {
  cache->read_state(blocks + run.first_block, matrix_offset(head),
                    {target, size_t(spec.matrix_floats())});
}

void Recurrent::write_matrix(const StateRun& run, int head, const float* source) const {
  cache->write_state(blocks + run.first_block, matrix_offset(head),
                     {source, size_t(spec.matrix_floats())});
}

// The positions before a sequence's first have rows too, which are still zero when they are read.
size_t Recurrent::log_offset(int64_t position) const {
  const int64_t row = (position + spec.log_rows) % spec.log_rows;
  return index * spec.layer_floats() + row * spec.log_width();
}

size_t Recurrent::matrix_offset(int head) const {
  return (index + 1) * spec.layer_floats() - (spec.value_heads - head) * spec.matrix_floats();
}

}  // namespace ringserve
