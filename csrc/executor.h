// Owns a model's weights, cache and threads, and replays its plan. One caller at a time.
#pragma once

#include <exception>
#include <functional>
#include <optional>

#include "experts.h"
#include "head_linear.h"
#include "plan.h"
#include "thread_pool.h"

namespace ringserve {

// Hands the floats of a kExchange to the caller, who fills the target. The source may be null, or
// the target itself. An exception ends the step.
using LinkCallback = std::function<void(int link, int rows, Rows source, Rows target)>;

// A step that runs while its caller does something else.
struct Launch {
  Step step;
  uint64_t job = 0;
  std::exception_ptr failure;
};

class Executor {
 public:
  Executor(std::string_view kernel_set, std::string_view format, int threads, int max_tokens,
           int max_logits_requests);

  // Both return the weight's index. A matrix starts as zeros; a bias is a vector's index or -1.
  // In "fp8", "int4" and "fp4", `scale_group` codes in a row share a scale. `input_order` is empty,
  // or as in Matrix.
  int add_vector(std::span<const float> values);
  int add_matrix(std::string_view format, int outputs, int inputs, bool gated, int bias,
                 int up_bias, int scale_group, std::span<const int32_t> input_order);
  // Converts whole rows of a checkpoint's matrix. `up` fills the second half of a gated one.
  void fill_matrix(int index, int first_output, bool up, std::string_view source_format,
                   std::span<const std::byte> source, std::span<const float> scales,
                   std::span<const uint8_t> zero_points);
  size_t weight_bytes() const { return weights_.allocated_bytes(); }

  void allocate_cache(std::string_view format, int num_blocks, int block_size,
                      std::span<const KvCacheSpec> groups);
  Cache& cache();

  void set_plan(std::span<const Operation> plan);
  void run(const Step& step, const LinkCallback& exchange);

  // Queues a step behind those already launched. It needs two threads and a plan without links.
  // While any is unfinished, only these three may be called.
  void launch(Launch& launch);
  // Works on the queue until the step has run, and throws what `run` would have.
  void finish(const Launch& launch);
  void finish_all() { pool_.help(); }

  void wipe_scratch();
  // Every byte of working memory, or of one of the plan's buffers.
  std::vector<std::byte> read_scratch(std::optional<int> buffer);

 private:
  void embed(const Operation& op, const Step& step, int rows);
  void add_norm(const Operation& op, int rows);
  void add(const Operation& op, int rows);
  void gate(const Operation& op, int rows);
  void pack(const Operation& op, int rows);
  void linear(const Operation& op, int rows);
  void head_linear(const Operation& op, int rows);
  void route(const Operation& op, int rows);
  void experts(const Operation& op, int rows);
  void rope_store(const Operation& op, const Step& step, int rows);
  void attention(const Operation& op, const Step& step, int rows);
  void recurrent(const Operation& op, const Step& step, int rows);
  void select_rows(const Operation& op, const Step& step, int rows);
  void sample(const Operation& op, const Step& step, int rows);
  void call_link(const Operation& op, const LinkCallback& exchange, int rows);

  template <class Body>
  void for_each_row(int rows, int rows_per_task, const Body& body);
  template <class Compute>
  void produce_rows(const Operation& op, int rows, const Compute& compute);
  Attention describe_attention(const Operation& op, const Step& step, int rows);
  Rows floats(int64_t buffer, int rows, int64_t width);
  void* packed(int64_t buffer, int rows, int64_t reader);
  HeadLinear head_matrices(const Operation& op) const;
  std::span<const Matrix> expert_matrices(const Operation& op) const;
  // "fp8" has a variant for each precision of activations.
  const FormatKernels& named_format(std::string_view name) const;
  const float* vector(int64_t index) const { return index < 0 ? nullptr : vectors_.at(index); }
  std::byte* thread_scratch(int thread) const;
  std::vector<Scratch*> all_scratch();

  const KernelSet& kernels_;
  const FormatKernels& format_;  // the model's own; each matrix may have another
  ThreadPool pool_;
  StepLimits limits_{};

  Arena weights_;
  std::vector<const float*> vectors_;
  std::vector<Matrix> matrices_;
  std::optional<Cache> cache_;

  std::vector<Operation> plan_;
  std::vector<Streams> next_weights_;  // after each operation
  std::vector<Scratch> buffers_;
  std::vector<AttentionSchedule> schedules_;  // one for each layer group
  ExpertRunner expert_runner_;
  Scratch thread_scratch_;
  size_t thread_scratch_bytes_ = 0;  // for each thread
};

}  // namespace ringserve
