#include "executor.h"

#include <algorithm>
#include <cstring>

namespace ringserve {
namespace {

constexpr int kStoredRowsPerTask = 4;
// A product's tasks share packed rows of about this size, which stay in the second-level cache.
constexpr size_t kPackedBytesPerTask = 384 << 10;

size_t row_stride(int64_t width) { return round_up(width, kRowAlignment); }

}  // namespace

Executor::Executor(std::string_view kernel_set, std::string_view format, int threads,
                   int max_tokens, int max_logits_requests)
    : kernels_(find_kernel_set(kernel_set)),
      format_(find_format(kernels_, format)),
      pool_(threads) {
  require(max_tokens > 0 && max_logits_requests >= 0, "a step must have room for a token");
  limits_.max_tokens = max_tokens;
  limits_.max_logits_requests = max_logits_requests;
}

int Executor::add_vector(std::span<const float> values) {
  auto* data = static_cast<float*>(weights_.allocate(row_stride(values.size()) * sizeof(float)));
  std::ranges::copy(values, data);
  vectors_.push_back(data);
  return int(vectors_.size()) - 1;
}

int Executor::add_matrix(int outputs, int inputs, bool gated, int bias, int scale_group) {
  require(outputs > 0 && inputs > 0, "a matrix must not be empty");
  Matrix matrix{&format_, {}, 0, vector(bias), outputs, inputs, gated, nullptr, 0};
  if (scale_group > 0) {
    require(!format_.scaled, "FP8 weights cannot be mixed with int8");
    require(scale_group >= inputs || scale_group % kScaleAlignment == 0,
            "a block of FP8 weights must be a multiple of 16 inputs wide");
    matrix.format = &find_format(kernels_, format_.fp8);
    matrix.scale_group = round_up(std::min(scale_group, inputs), kScaleAlignment);
    const size_t rows = size_t(round_up(outputs, kGroupSize)) * (gated ? 2 : 1);
    matrix.scales = static_cast<float*>(
        weights_.allocate(rows * divide_up(inputs, scale_group) * sizeof(float)));
  }
  matrix.format->measure(matrix);
  matrix.streams.data = static_cast<std::byte*>(weights_.allocate(matrix.bytes));
  matrices_.push_back(matrix);
  return int(matrices_.size()) - 1;
}

void Executor::fill_matrix(int index, int first_output, bool up, std::string_view source_format,
                           std::span<const std::byte> source, std::span<const float> scales) {
  const Matrix& matrix = matrices_.at(index);
  const FormatKernels& given = find_format(kernels_, source_format);
  require(matrix.scales ? source_format == "fp8" : given.widen != nullptr,
          "the rows' number format does not suit the matrix");
  const size_t row_bytes = size_t(matrix.inputs) * given.element_bytes;
  const size_t row_scales = matrix.scales ? divide_up(matrix.inputs, matrix.scale_group) : 0;
  const size_t rows = source.size() / row_bytes;
  require(source.size() % row_bytes == 0 && first_output >= 0 &&
              first_output + rows <= size_t(matrix.outputs) && scales.size() == rows * row_scales,
          "the rows do not fit the matrix");
  const size_t stride = row_stride(matrix.inputs);
  std::vector<float> padded(pool_.size() * stride);
  pool_.for_each(divide_up(int(rows), kGroupSize), [&](int task, int thread) {
    float* values = padded.data() + thread * stride;
    for (int row = task * kGroupSize; row < std::min(int(rows), (task + 1) * kGroupSize); ++row) {
      if (matrix.scales) {
        std::memcpy(values, source.data() + row * row_bytes, row_bytes);
      } else {
        given.widen(source.data() + row * row_bytes, matrix.inputs, values);
      }
      matrix.format->store_weights(
          matrix, {first_output + row, up, values, scales.data() + row * row_scales});
    }
  });
}

void Executor::allocate_cache(std::string_view format, const CacheShape& shape) {
  plan_.clear();  // it was checked against the old cache
  cache_.emplace(find_format(kernels_, format == "fp8" ? format_.fp8 : format), shape);
  limits_.num_blocks = shape.num_blocks;
  limits_.block_size = shape.block_size;
  limits_.head_size = shape.head_size;
}

Cache& Executor::cache() {
  require(cache_.has_value(), "the cache has not been allocated");
  return *cache_;
}

void Executor::set_plan(std::span<const Operation> plan) {
  const auto reserve = [&](int64_t buffer, size_t bytes) {
    if (buffer < 0) return;
    if (size_t(buffer) >= buffers_.size()) buffers_.resize(buffer + 1);
    buffers_[buffer].reserve(bytes);
  };
  plan_.clear();
  limits_.embedding_rows = limits_.vocab_size = limits_.num_groups = 0;
  thread_scratch_bytes_ = kAttentionScratchBytes;
  for (const Operation& op : plan) {
    const int rows = op.selected ? limits_.max_logits_requests : limits_.max_tokens;
    reserve(op.output, rows * row_stride(op.output_width) * sizeof(float));
    reserve(op.packed, format_.packed_bytes(rows, int(op.output_width)));
    thread_scratch_bytes_ =
        std::max(thread_scratch_bytes_, 2 * row_stride(op.output_width) * sizeof(float));
    if (op.kind == Kind::kEmbed) {
      require(!matrices_.at(op.weight).scales, "an embedding cannot be FP8");
      const int table_rows = matrices_.at(op.weight).outputs;
      limits_.embedding_rows =
          limits_.embedding_rows ? std::min(limits_.embedding_rows, table_rows) : table_rows;
    } else if (op.kind == Kind::kSample) {
      limits_.vocab_size = int(op.input_width);
    } else if (op.kind == Kind::kRopeStore || op.kind == Kind::kAttention) {
      require(op.group >= 0 && op.layer >= 0 && op.layer < cache().view().num_layers,
              "a layer lies outside the cache");
      limits_.num_groups = std::max(limits_.num_groups, int(op.group) + 1);
    }
  }
  schedules_.resize(limits_.num_groups);
  next_weights_.assign(plan.size(), {});
  for (int i = int(plan.size()) - 1; i > 0; --i) {
    next_weights_[i - 1] = next_weights_[i];
    if (plan[i].kind == Kind::kLinear) next_weights_[i - 1] = matrices_.at(plan[i].weight).streams;
  }
  plan_.assign(plan.begin(), plan.end());
}

void Executor::run(const Step& step, const LinkCallback& exchange) {
  require(!plan_.empty(), "no forward pass has been compiled");
  validate(step, limits_);
  thread_scratch_.use(pool_.size() * thread_scratch_bytes_);
  for (AttentionSchedule& schedule : schedules_) schedule.clear();
  for (const Operation& op : plan_) {
    const int rows = int(op.selected ? step.logits_requests.size() : step.token_ids.size());
    if (rows == 0) continue;
    pool_.expect(next_weights_[&op - plan_.data()]);
    switch (op.kind) {
      case Kind::kEmbed:
        embed(op, step, rows);
        break;
      case Kind::kAddNorm:
        add_norm(op, rows);
        break;
      case Kind::kLinear:
        linear(op, rows);
        break;
      case Kind::kRopeStore:
        rope_store(op, step, rows);
        break;
      case Kind::kAttention:
        attention(op, step, rows);
        break;
      case Kind::kSelectRows:
        select_rows(op, step, rows);
        break;
      case Kind::kSample:
        sample(op, step, rows);
        break;
      case Kind::kExchange:
        call_link(op, exchange, rows);
        break;
    }
  }
}

void Executor::launch(Launch& launch) {
  launch.job = pool_.post([this, &launch] {
    try {
      run(launch.step,
          [](int, int, Rows, Rows) { require(false, "a launched step has no links"); });
    } catch (...) {
      launch.failure = std::current_exception();
    }
  });
}

void Executor::finish(const Launch& launch) {
  pool_.help(launch.job);
  if (launch.failure) std::rethrow_exception(launch.failure);
}

Rows Executor::floats(int64_t buffer, int rows, int64_t width) {
  if (buffer < 0) return {};
  return {buffers_.at(buffer).use<float>(rows * row_stride(width)), row_stride(width)};
}

void* Executor::packed(int64_t buffer, int rows, int64_t width) {
  return buffer < 0 ? nullptr : buffers_.at(buffer).use(format_.packed_bytes(rows, int(width)));
}

std::byte* Executor::thread_scratch(int thread) const {
  return thread_scratch_.memory().data() + thread * thread_scratch_bytes_;
}

template <class Body>
void Executor::for_each_row(int rows, int rows_per_task, const Body& body) {
  pool_.for_each(divide_up(rows, rows_per_task), [&](int task, int thread) {
    const int end = std::min(rows, (task + 1) * rows_per_task);
    for (int row = task * rows_per_task; row < end; ++row) body(row, thread);
  });
}

// Calls compute(row, target) for each row of the result, and packs the row while it is in cache.
// A task is one tile, whose packed rows share cache lines.
template <class Compute>
void Executor::produce_rows(const Operation& op, int rows, const Compute& compute) {
  const Rows output = floats(op.output, rows, op.output_width);
  void* packed_output = packed(op.packed, rows, op.output_width);
  for_each_row(rows, format_.tile_rows, [&](int row, int thread) {
    float* target =
        output.data ? output.row(row) : reinterpret_cast<float*>(thread_scratch(thread));
    compute(row, target);
    if (packed_output) format_.pack_row(target, int(op.output_width), packed_output, row);
  });
}

void Executor::embed(const Operation& op, const Step& step, int rows) {
  const Matrix& table = matrices_.at(op.weight);
  produce_rows(op, rows, [&](int row, float* target) {
    format_.embed(table, step.token(row), float(op.scale), target);
  });
}

void Executor::add_norm(const Operation& op, int rows) {
  const int width = int(op.input_width);
  const Rows input = floats(op.input, rows, width), residual = floats(op.residual, rows, width);
  const float* weight = vector(op.weight);
  produce_rows(op, rows, [&](int row, float* target) {
    if (residual.data) kernels_.add_row(input.row(row), width, residual.row(row));
    kernels_.rms_norm((residual.data ? residual : input).row(row), weight, width, float(op.eps),
                      target);
  });
}

void Executor::select_rows(const Operation& op, const Step& step, int rows) {
  const Rows input = floats(op.input, int(step.token_ids.size()), op.input_width);
  produce_rows(op, rows, [&](int row, float* target) {
    std::memcpy(target, input.row(int(step.logits_requests[row].row)),
                op.input_width * sizeof(float));
  });
}

void Executor::linear(const Operation& op, int rows) {
  const Matmul matmul{
      .matrix = matrices_.at(op.weight),
      .activation = op.activation,
      .input = packed(op.input, rows, op.input_width),
      .output = floats(op.output, rows, op.output_width),
      .packed = packed(op.packed, rows, op.output_width),
  };
  const int bands = int(format_.packed_bytes(rows, int(op.input_width)) / kPackedBytesPerTask) + 1;
  const int band_rows = round_up(divide_up(rows, bands), format_.tile_rows);
  const int groups = divide_up(matmul.matrix.outputs, kGroupSize);
  pool_.for_each(divide_up(rows, band_rows) * groups, [&](int task, int) {
    const int first_row = task / groups * band_rows;
    matmul.matrix.format->multiply(matmul, first_row, std::min(rows, first_row + band_rows),
                                   task % groups);
  });
}

Attention Executor::describe_attention(const Operation& op, const Step& step, int rows) {
  const GroupBatch& group = step.groups[op.group];
  Attention layer{};
  layer.cache = cache_->view();
  layer.index = int(op.layer);
  layer.num_heads = int(op.num_heads);
  layer.scale = float(op.scale);
  layer.soft_cap = float(op.soft_cap);
  layer.norm_eps = float(op.eps);
  layer.key_scale = float(op.key_scale);
  layer.value_scale = float(op.value_scale);
  layer.window = op.window;
  layer.query_norm = vector(op.query_norm);
  layer.key_norm = vector(op.key_norm);
  layer.qkv = floats(op.input, rows, op.input_width);
  layer.output = floats(op.output, rows, op.output_width);
  layer.slots = group.slots.data();
  layer.rope = group.rope.data();
  layer.rotary_size = int(group.rotary_size);
  return layer;
}

void Executor::rope_store(const Operation& op, const Step& step, int rows) {
  const Attention layer = describe_attention(op, step, rows);
  for_each_row(rows, kStoredRowsPerTask,
               [&](int row, int) { cache_->format().rope_store(layer, row); });
}

void Executor::attention(const Operation& op, const Step& step, int rows) {
  Attention layer = describe_attention(op, step, rows);
  AttentionSchedule& schedule = schedules_[op.group];
  const bool probes = op.group == 0 && !step.attention.empty();
  schedule.assign(layer, step.groups[op.group], probes ? step.attention.data() : nullptr);

  pool_.for_each(layer.num_tasks, [&](int task, int thread, int previous) {
    cache_->format().attend(layer, task, previous, thread_scratch(thread));
  });
  const int kv_heads = layer.cache.num_kv_heads;
  pool_.for_each(int(schedule.split_blocks().size()) * kv_heads, [&](int task, int) {
    kernels_.merge_spans(layer, layer.query_blocks[schedule.split_blocks()[task / kv_heads]],
                         task % kv_heads);
  });
  pool_.for_each(int(schedule.probes().size()), [&](int probe, int) {
    kernels_.add_probe_mass(schedule.probes()[probe], layer.num_heads);
  });
  if (op.packed >= 0) produce_rows(op, rows, [](int, float*) {});
}

void Executor::sample(const Operation& op, const Step& step, int rows) {
  const Sampling sampling{
      .logits = floats(op.input, rows, op.input_width),
      .vocab_size = int(op.input_width),
      .soft_cap = float(op.soft_cap),
      .logits_requests = step.logits_requests.data(),
      .tables = {step.allowed.data(), step.bias_ids.data(), step.bias_values.data(),
                 step.seen_ids.data(), step.seen_counts.data()},
      .token_ids = step.result_ids.data(),
      .logprobs = step.result_logprobs.data(),
      .ranks = step.ranks.data(),
  };
  pool_.for_each(rows, [&](int request, int thread) {
    kernels_.sample(sampling, request, reinterpret_cast<float*>(thread_scratch(thread)));
  });
}

void Executor::call_link(const Operation& op, const LinkCallback& exchange, int rows) {
  exchange(int(op.weight), rows, floats(op.input, rows, op.input_width),
           floats(op.output, rows, op.output_width));
  if (op.packed >= 0) produce_rows(op, rows, [](int, float*) {});
}

std::vector<Scratch*> Executor::all_scratch() {
  std::vector<Scratch*> all{&thread_scratch_};
  for (Scratch& buffer : buffers_) all.push_back(&buffer);
  for (AttentionSchedule& schedule : schedules_) {
    for (Scratch* scratch : schedule.scratch()) all.push_back(scratch);
  }
  return all;
}

void Executor::wipe_scratch() {
  for (Scratch* scratch : all_scratch()) scratch->wipe();
  pool_.wipe_stacks();
}

std::vector<std::byte> Executor::read_scratch(std::optional<int> buffer) {
  std::vector<std::byte> bytes;
  for (const Scratch* scratch : buffer ? std::vector{&buffers_.at(*buffer)} : all_scratch()) {
    const Memory& memory = scratch->memory();
    bytes.insert(bytes.end(), memory.data(), memory.data() + memory.size());
  }
  return bytes;
}

}  // namespace ringserve
