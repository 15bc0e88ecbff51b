#include "executor.h"

#include <algorithm>
#include <cstring>

namespace ringserve {
namespace {

constexpr int kStoredRowsPerTask = 4;
constexpr int kRowsPerTask = 12;  // unless they are packed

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

const FormatKernels& Executor::named_format(std::string_view name) const {
  return find_format(kernels_, name == "fp8" ? format_.fp8 : name);
}

int Executor::add_matrix(std::string_view format, int outputs, int inputs, bool gated, int bias,
                         int up_bias, int scale_group, std::span<const int32_t> input_order) {
  require(outputs > 0 && inputs > 0, "a matrix must not be empty");
  require((up_bias >= 0) == (gated && bias >= 0), "a gated matrix has both biases or neither");
  Matrix matrix{};
  matrix.format = &named_format(format);
  matrix.bias = vector(bias);
  matrix.up_bias = vector(up_bias);
  matrix.outputs = outputs;
  matrix.inputs = inputs;
  matrix.gated = gated;
  if (format == "fp8" || format == "int4" || format == "fp4") {
    require(scale_group >= inputs || (scale_group > 0 && scale_group % kScaleAlignment == 0),
            "a block of quantised weights must be a multiple of 16 inputs wide");
    matrix.scale_group = scale_group < inputs ? scale_group : round_up(inputs, kGroupSize);
  }
  if (format == "fp8") {
    require(!format_.scaled, "FP8 weights cannot be mixed with int8");
    const size_t rows = size_t(round_up(outputs, kGroupSize)) * (gated ? 2 : 1);
    matrix.scales = static_cast<float*>(
        weights_.allocate(rows * divide_up(inputs, scale_group) * sizeof(float)));
  }
  if (!input_order.empty()) {
    require(input_order.size() == size_t(inputs), "an order of inputs has the wrong length");
    auto* order = static_cast<int32_t*>(weights_.allocate(input_order.size_bytes()));
    std::ranges::copy(input_order, order);
    matrix.input_order = order;
  }
  matrix.format->measure(matrix);
  matrix.streams.data = static_cast<std::byte*>(weights_.allocate(matrix.bytes));
  matrices_.push_back(matrix);
  return int(matrices_.size()) - 1;
}

void Executor::fill_matrix(int index, int first_output, bool up, std::string_view source_format,
                           std::span<const std::byte> source, std::span<const float> scales,
                           std::span<const uint8_t> zero_points) {
  const Matrix& matrix = matrices_.at(index);
  const FormatKernels& given = named_format(source_format);
  const bool codes = matrix.scale_group > 0;
  require(codes ? &given == matrix.format : given.widen != nullptr,
          "the rows' number format does not suit the matrix");
  const size_t row_bytes = size_t(matrix.inputs) * given.element_bytes;
  const size_t row_scales = codes ? divide_up(matrix.inputs, matrix.scale_group) : 0;
  const size_t row_zeros = source_format == "int4" ? row_scales : 0;
  const size_t rows = source.size() / row_bytes;
  require(source.size() % row_bytes == 0 && first_output >= 0 &&
              first_output + rows <= size_t(matrix.outputs) && scales.size() == rows * row_scales &&
              zero_points.size() == rows * row_zeros,
          "the rows do not fit the matrix");
  const size_t stride = row_stride(matrix.inputs);
  std::vector<float> padded(pool_.size() * stride);
  // Tasks follow the matrix's tiles, since two 4-bit rows of a tile share their bytes.
  const int skipped = first_output % kGroupSize;
  pool_.for_each(divide_up(skipped + int(rows), kGroupSize), [&](int task, int thread) {
    float* values = padded.data() + thread * stride;
    const int end = std::min(int(rows), (task + 1) * kGroupSize - skipped);
    for (int row = std::max(0, task * kGroupSize - skipped); row < end; ++row) {
      if (codes) {
        std::memcpy(values, source.data() + row * row_bytes, row_bytes);
      } else {
        given.widen(source.data() + row * row_bytes, matrix.inputs, values);
      }
      matrix.format->store_weights(
          matrix, {first_output + row, up, values, scales.data() + row * row_scales,
                   zero_points.data() + row * row_zeros});
    }
  });
}

void Executor::allocate_cache(std::string_view format, int num_blocks, int block_size,
                              std::span<const KvCacheSpec> groups) {
  plan_.clear();  // it was checked against the old cache
  require(named_format(format).attend, "a cache needs 8 bits or more");
  cache_.emplace(named_format(format), num_blocks, block_size, groups);
  limits_.num_blocks = num_blocks;
  limits_.block_size = block_size;
  limits_.head_sizes.clear();
  for (const KvCacheSpec& group : groups) limits_.head_sizes.push_back(group.head_size);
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
  limits_.state_blocks = limits_.max_lag = 0;
  thread_scratch_bytes_ = kAttentionWorkerBytes;
  for (const Matrix& matrix : matrices_) {
    thread_scratch_bytes_ =
        std::max(thread_scratch_bytes_, round_up(matrix.scratch_bytes, kCacheLine));
  }
  for (const Operation& op : plan) {
    const int rows = op.selected ? limits_.max_logits_requests : limits_.max_tokens;
    reserve(op.output, rows * row_stride(op.output_width) * sizeof(float));
    if (op.packed >= 0) {
      const Matrix& reader = matrices_.at(op.packed_for);
      reserve(op.packed, reader.format->packed_bytes(rows, reader.inputs));
    }
    thread_scratch_bytes_ =
        std::max(thread_scratch_bytes_, 3 * row_stride(op.output_width) * sizeof(float));
    if (op.kind == Kind::kExperts) {
      expert_runner_.reserve(expert_matrices(op), int(op.router.top_k), rows);
    } else if (op.kind == Kind::kHeadLinear) {
      thread_scratch_bytes_ = std::max(thread_scratch_bytes_, head_matrices(op).scratch_bytes());
    } else if (op.kind == Kind::kEmbed) {
      require(!matrices_.at(op.weight).scale_group, "an embedding cannot be FP8 or 4 bits");
      const int table_rows = matrices_.at(op.weight).outputs;
      limits_.embedding_rows =
          limits_.embedding_rows ? std::min(limits_.embedding_rows, table_rows) : table_rows;
    } else if (op.kind == Kind::kRecurrent) {
      const StateSpec& spec = op.recurrent.spec;
      const size_t end = (op.recurrent.layer + 1) * spec.layer_floats() * sizeof(float);
      const size_t block_bytes = cache().views()[0].block_bytes;
      require(block_bytes > 0, "a state needs blocks that hold something");
      limits_.state_blocks = std::max<int64_t>(limits_.state_blocks, (end - 1) / block_bytes + 1);
      limits_.max_lag = spec.max_lag();
      thread_scratch_bytes_ = std::max(thread_scratch_bytes_, spec.scratch_bytes());
    } else if (op.kind == Kind::kSample) {
      limits_.vocab_size = int(op.input_width);
    } else if (op.kind == Kind::kRopeStore || op.kind == Kind::kAttention) {
      const int64_t group = op.attention.group, layer = op.attention.layer;
      require(layer >= 0 && layer < cache().views().at(group).num_layers,
              "a layer lies outside the cache");
      limits_.num_groups = std::max(limits_.num_groups, int(group) + 1);
      thread_scratch_bytes_ =
          std::max(thread_scratch_bytes_, attention_scratch_bytes(cache().views()[group]));
    }
  }
  schedules_.resize(limits_.num_groups);
  next_weights_.assign(plan.size(), {});
  for (int i = int(plan.size()) - 1; i > 0; --i) {
    next_weights_[i - 1] = next_weights_[i];
    if (plan[i].kind == Kind::kLinear || plan[i].kind == Kind::kHeadLinear) {
      next_weights_[i - 1] = matrices_.at(plan[i].weight).streams;
    }
    if (plan[i].kind == Kind::kExperts) next_weights_[i - 1] = {};  // they are not chosen yet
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
      case Kind::kAdd:
        add(op, rows);
        break;
      case Kind::kGate:
        gate(op, rows);
        break;
      case Kind::kPack:
        pack(op, rows);
        break;
      case Kind::kRoute:
        route(op, rows);
        break;
      case Kind::kExperts:
        experts(op, rows);
        break;
      case Kind::kLinear:
        linear(op, rows);
        break;
      case Kind::kHeadLinear:
        head_linear(op, rows);
        break;
      case Kind::kRopeStore:
        rope_store(op, step, rows);
        break;
      case Kind::kAttention:
        attention(op, step, rows);
        break;
      case Kind::kRecurrent:
        recurrent(op, step, rows);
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

// The rows in the form that the matrix `reader` multiplies.
void* Executor::packed(int64_t buffer, int rows, int64_t reader) {
  if (buffer < 0) return nullptr;
  const Matrix& matrix = matrices_.at(reader);
  return buffers_.at(buffer).use(matrix.format->packed_bytes(rows, matrix.inputs));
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
// A tile's packed rows are interleaved, so one task takes a whole tile to avoid false sharing.
template <class Compute>
void Executor::produce_rows(const Operation& op, int rows, const Compute& compute) {
  const Rows output = floats(op.output, rows, op.output_width);
  void* packed_output = packed(op.packed, rows, op.packed_for);
  const Matrix* reader = packed_output ? &matrices_[op.packed_for] : nullptr;
  for_each_row(rows, reader ? reader->format->tile_rows : kRowsPerTask, [&](int row, int thread) {
    float* target =
        output.data ? output.row(row) : reinterpret_cast<float*>(thread_scratch(thread));
    compute(row, target);
    if (reader) reader->format->pack_row(*reader, target, packed_output, row);
  });
}

void Executor::embed(const Operation& op, const Step& step, int rows) {
  const Matrix& table = matrices_.at(op.weight);
  produce_rows(op, rows, [&](int row, float* target) {
    table.format->embed(table, step.token(row), float(op.scale), target);
  });
}

void Executor::add_norm(const Operation& op, int rows) {
  const int width = int(op.input_width);
  const Rows input = floats(op.input, rows, width), residual = floats(op.operand, rows, width);
  const float* weight = vector(op.weight);
  produce_rows(op, rows, [&](int row, float* target) {
    if (residual.data) {
      kernels_.add_rows(residual.row(row), input.row(row), 1, width, residual.row(row));
    }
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

void Executor::add(const Operation& op, int rows) {
  const int width = int(op.input_width);
  const Rows x = floats(op.input, rows, width), y = floats(op.operand, rows, width);
  produce_rows(op, rows, [&](int row, float* target) {
    kernels_.add_rows(x.row(row), y.row(row), float(op.scale), width, target);
  });
}

void Executor::gate(const Operation& op, int rows) {
  const int width = int(op.input_width);
  const Rows x = floats(op.input, rows, width), y = floats(op.operand, rows, width);
  produce_rows(op, rows, [&](int row, float* target) {
    kernels_.gate_rows(x.row(row), y.row(row), op.gating, width, target);
  });
}

// Packs the floats that are already in the operation's output, if a matmul reads them.
void Executor::pack(const Operation& op, int rows) {
  if (op.packed >= 0) produce_rows(op, rows, [](int, float*) {});
}

void Executor::linear(const Operation& op, int rows) {
  const Matmul matmul{
      .matrix = matrices_.at(op.weight),
      .gating = op.gating,
      .input = packed(op.input, rows, op.weight),
      .output = floats(op.output, rows, op.output_width),
      .packed = packed(op.packed, rows, op.packed_for),
  };
  const int height = band_rows(matmul.matrix, rows);
  const int groups = divide_up(matmul.matrix.outputs, kGroupSize);
  pool_.for_each(divide_up(rows, height) * groups, [&](int task, int thread) {
    const int first_row = task / groups * height;
    matmul.matrix.format->multiply(matmul, first_row, std::min(rows, first_row + height),
                                   task % groups, thread_scratch(thread));
  });
}

HeadLinear Executor::head_matrices(const Operation& op) const {
  require(!matrices_.at(op.weight).scale_group, "a head's matrix cannot be FP8 or 4 bits");
  require(op.num_heads > 0 && size_t(op.weight + op.num_heads) <= matrices_.size(),
          "a head's matrix is missing");
  return {std::span(matrices_).subspan(op.weight, op.num_heads), int(op.input_width)};
}

void Executor::head_linear(const Operation& op, int rows) {
  const HeadLinear heads = head_matrices(op);
  const Rows input = floats(op.input, rows, op.input_width);
  const Rows output = floats(op.output, rows, op.output_width);
  pool_.for_each(heads.count_tasks(rows), [&](int task, int thread) {
    heads.run(task, rows, input, output, thread_scratch(thread));
  });
  pack(op, rows);
}

void Executor::route(const Operation& op, int rows) {
  const Router router{
      .num_experts = int(op.router.num_experts),
      .top_k = int(op.router.top_k),
      .num_groups = int(op.router.num_groups),
      .top_groups = int(op.router.top_groups),
      .group_experts = int(op.router.group_experts),
      .sigmoid = op.router.sigmoid != 0,
      .renormalize = op.router.renormalize != 0,
      .selection_bias = vector(op.router.selection_bias),
      .expert_scales = vector(op.router.expert_scales),
  };
  const Rows logits = floats(op.input, rows, op.input_width);
  const Rows choices = floats(op.output, rows, op.output_width);
  for_each_row(choices.data ? rows : 0, kRowsPerTask, [&](int row, int thread) {
    kernels_.route(router, logits.row(row), reinterpret_cast<float*>(thread_scratch(thread)),
                   choices_of(choices, row));
  });
}

std::span<const Matrix> Executor::expert_matrices(const Operation& op) const {
  const size_t count = 2 * op.router.num_experts;
  require(op.weight >= 0 && op.weight + count <= matrices_.size(), "an expert is missing");
  return std::span(matrices_).subspan(op.weight, count);
}

void Executor::experts(const Operation& op, int rows) {
  const std::span<const Matrix> matrices = expert_matrices(op);
  const bool ordered = std::ranges::any_of(matrices, &Matrix::input_order);
  const MoeLayer layer{
      .matrices = matrices,
      .gating = op.gating,
      .top_k = int(op.router.top_k),
      .num_tokens = rows,
      .packed_input = ordered ? nullptr : packed(op.input, rows, op.weight),
      .input = ordered ? floats(op.input, rows, op.input_width) : Rows{},
      .choices = floats(op.operand, rows, 2 * op.router.top_k),
      .thread_scratch = {reinterpret_cast<float*>(thread_scratch(0)),
                         thread_scratch_bytes_ / sizeof(float)},
  };
  expert_runner_.run(layer, pool_, next_weights_[&op - plan_.data()]);
  produce_rows(op, rows, [&](int row, float* target) {
    expert_runner_.combine(layer, kernels_, row, target);
  });
}

Attention Executor::describe_attention(const Operation& op, const Step& step, int rows) {
  const GroupBatch& group = step.groups[op.attention.group];
  Attention layer{};
  layer.cache = cache_->views()[op.attention.group];
  layer.index = int(op.attention.layer);
  layer.num_heads = int(op.attention.num_heads);
  layer.scale = float(op.scale);
  layer.soft_cap = float(op.soft_cap);
  layer.norm_eps = float(op.eps);
  layer.key_scale = float(op.attention.key_scale);
  layer.value_scale = float(op.attention.value_scale);
  layer.window = op.attention.window;
  layer.query_norm = vector(op.attention.query_norm);
  layer.key_norm = vector(op.attention.key_norm);
  layer.value_norm = vector(op.attention.value_norm);
  layer.sink_logits = vector(op.attention.sink_logits);
  layer.shares_kv = op.attention.shares_kv;
  layer.qkv = floats(op.input, rows, op.input_width);
  layer.output = floats(op.output, rows, op.output_width);
  layer.slots = group.slots.data();
  layer.rope = group.rope.data();
  layer.rotary_size = op.attention.uses_rope ? int(group.rotary_size) : 0;
  return layer;
}

void Executor::rope_store(const Operation& op, const Step& step, int rows) {
  const Attention layer = describe_attention(op, step, rows);
  for_each_row(rows, kStoredRowsPerTask,
               [&](int row, int) { cache_->format().rope_store(layer, row); });
}

void Executor::attention(const Operation& op, const Step& step, int rows) {
  Attention layer = describe_attention(op, step, rows);
  AttentionSchedule& schedule = schedules_[op.attention.group];
  const bool probes = op.attention.group == 0 && !step.attention.empty();
  schedule.assign(layer, step.groups[op.attention.group], probes ? step.attention.data() : nullptr);

  pool_.for_each(layer.num_tasks, [&](int task, int thread, int previous) {
    cache_->format().attend(layer, task, previous, thread_scratch(thread));
  });
  const int kv_heads = layer.cache.num_kv_heads;
  pool_.for_each(int(schedule.split_blocks().size()) * kv_heads, [&](int task, int) {
    kernels_.merge_spans(layer, layer.query_blocks[schedule.split_blocks()[task / kv_heads]],
                         task % kv_heads);
  });
  pool_.for_each(int(schedule.probes().size()),
                 [&](int probe, int) { kernels_.add_probe_mass(layer, schedule.probes()[probe]); });
  pack(op, rows);
}

void Executor::recurrent(const Operation& op, const Step& step, int rows) {
  const RecurrentParameters& given = op.recurrent;
  const Recurrent layer{
      .spec = given.spec,
      .index = given.layer,
      .cache = &*cache_,
      .blocks = step.state_blocks.data(),
      .conv = vector(given.conv),
      .conv_bias = vector(given.conv_bias),
      .decay_rates = vector(given.decay_rates),
      .decay_bias = vector(given.decay_bias),
      .norm = vector(given.norm),
      .norm_eps = float(op.eps),
      .input = floats(op.input, rows, op.input_width),
      .gates = floats(op.operand, rows, 2 * given.spec.value_heads),
      .output = floats(op.output, rows, op.output_width),
  };
  const int runs = int(step.state_runs.size()), heads = int(layer.spec.value_heads);
  const int tasks = heads ? heads : divide_up(int(layer.spec.channels), kConvChannels);
  const auto kernel = heads ? kernels_.delta_net : kernels_.short_conv;
  pool_.for_each(runs * tasks, [&](int task, int thread) {
    kernel(layer, step.state_runs[task / tasks], task % tasks,
           reinterpret_cast<float*>(thread_scratch(thread)));
  });
  pool_.for_each(runs, [&](int run, int) { layer.write_log(step.state_runs[run]); });
  pack(op, rows);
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
  pack(op, rows);
}

std::vector<Scratch*> Executor::all_scratch() {
  std::vector<Scratch*> all = expert_runner_.scratch();
  all.push_back(&thread_scratch_);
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
