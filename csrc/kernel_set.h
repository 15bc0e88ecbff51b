// The kernels of one instruction set. Each call does one task on the calling thread.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "attention_schedule.h"
#include "recurrent.h"
#include "step.h"

namespace ringserve {

struct FormatKernels;

struct Matrix {
  const FormatKernels* format;
  Streams streams;  // in the layout of kernels/weights.h
  size_t bytes;
  size_t scratch_bytes;         // that a thread needs to multiply by it
  const float *bias, *up_bias;  // or null; the second only if gated
  int outputs, inputs;
  bool gated;  // each output has a gate's row and an up projection's
  // Null, or for each of `inputs` the activation that it multiplies. There, -1 stands for zero.
  const int32_t* input_order;
  int scale_group;  // the inputs that share a scale, if the matrix was given as codes; otherwise 0
  float* scales;    // only in FP8
};

// One row of a checkpoint's matrix, while it is being loaded.
struct WeightRow {
  int output;
  bool up;
  const void* values;          // codes of a byte each, or floats; padded with zeros
  const float* scales;         // only with codes
  const uint8_t* zero_points;  // only in int4
};

// One row of floats, and where it goes as int4. See int4.h.
struct Int4Row {
  const float *values, *importance;
  int width;
  uint8_t* codes;
  float* scales;
  uint8_t* zero_points;
};

enum class Activation : int64_t { kSilu, kGeluTanh, kSigmoid, kClampedSwiglu };

// How a gate's value and its up projection's are combined.
struct Gating {
  Activation activation;
  float alpha, limit;  // only for kClampedSwiglu
};

struct Matmul {
  const Matrix& matrix;
  Gating gating;
  void* input;  // packed rows
  // Either may be null: the result as floats, and packed for the next matmul.
  Rows output;
  void* packed;
};

struct Router {
  int num_experts, top_k, num_groups, top_groups, group_experts;
  bool sigmoid, renormalize;
  const float* selection_bias;  // or null
  const float* expert_scales;
};

struct Choice {
  int32_t expert;
  float weight;
};

RINGSERVE_SHARED Choice* choices_of(Rows rows, int token) {
  return reinterpret_cast<Choice*>(rows.row(token));
}

struct SamplingTables {
  const uint32_t* allowed;
  const int32_t* bias_ids;
  const float* bias_values;
  const int32_t *seen_ids, *seen_counts;
};

struct Sampling {
  Rows logits;
  int vocab_size;
  float soft_cap;  // 0: none
  const LogitsRequest* logits_requests;
  SamplingTables tables;
  int32_t* token_ids;
  float* logprobs;
  int32_t* ranks;
};

// Arrays of floats are padded to kRowAlignment. A 4-bit format serves only matmuls.
struct FormatKernels {
  const char* name;
  int element_bytes, pack;
  bool scaled;
  int tile_rows;
  // The name of the FP8 variant that goes with this format: it reads the same packed rows. For int8
  // it serves only an FP8 cache.
  const char* fp8;

  // Reads a checkpoint's plain elements. Null in a format of 8 bits or fewer.
  void (*widen)(const void* source, int count, float* target);
  void (*measure)(Matrix& matrix);  // sets the sizes of its memory
  size_t (*packed_bytes)(int rows, int width);
  void (*store_weights)(const Matrix& matrix, const WeightRow& row);
  void (*embed)(const Matrix& matrix, int token, float scale, float* target);
  void (*pack_row)(const Matrix& reader, const float* source, void* packed, int row);
  void (*copy_packed_row)(void* source, int source_row, int width, void* target, int target_row);
  // Computes kGroupSize outputs of some rows. `first_row` is a multiple of tile_rows.
  void (*multiply)(const Matmul& matmul, int first_row, int end_row, int output_group,
                   void* scratch);
  void (*rope_store)(const Attention& layer, int token);
  // `previous` is the task of this layer that last used the scratch, or -1.
  void (*attend)(const Attention& layer, int task, int previous, void* scratch);
  double (*multiply_registers)(int repeats);
};

struct KernelSet {
  std::span<const FormatKernels> formats;

  // target = (x + y) * scale. It may be x or y.
  void (*add_rows)(const float* x, const float* y, float scale, int width, float* target);
  void (*add_weighted_row)(const float* source, float weight, int width, float* target);
  void (*gate_rows)(const float* x, const float* y, Gating gating, int width, float* target);
  // `scratch` holds three rows of logits.
  void (*route)(const Router& router, const float* logits, float* scratch, Choice* choices);
  void (*rms_norm)(const float* source, const float* weight, int width, float eps, float* target);
  void (*merge_spans)(const Attention& layer, const QueryBlock& block, int kv_head);
  void (*add_probe_mass)(const Attention& layer, const Probe& probe);
  // A task is kConvChannels of a run's channels, or one of its value heads.
  void (*short_conv)(const Recurrent& layer, const StateRun& run, int task, float* scratch);
  void (*delta_net)(const Recurrent& layer, const StateRun& run, int task, float* scratch);
  // `scratch` holds three rows of logits.
  void (*sample)(const Sampling& sampling, int request, float* scratch);
  void (*quantize_int4)(const Int4Row& row);
  uint32_t (*read_memory)(const std::byte* data, size_t bytes, int streams, int lookahead);
};

// A matmul's rows are cut into equal bands, whose packed inputs stay in the L2 cache while a thread
// works through the outputs.
inline int band_rows(const Matrix& matrix, int rows) {
  constexpr size_t kBandBytes = 384 << 10;
  const int bands = int(matrix.format->packed_bytes(rows, matrix.inputs) / kBandBytes) + 1;
  return round_up(divide_up(rows, bands), matrix.format->tile_rows);
}

// The sets of this build that this CPU can run, fastest first.
std::vector<std::string> supported_kernel_sets();

// Both throw std::invalid_argument for a name that cannot be used.
const KernelSet& find_kernel_set(std::string_view name);
const FormatKernels& find_format(const KernelSet& kernels, std::string_view name);

}  // namespace ringserve
