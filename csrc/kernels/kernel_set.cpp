// Compiled once for each instruction set, into a namespace of its own.
//
// The linker keeps one copy of any inline function outside that namespace, and might keep the one
// with instructions that the CPU lacks. So kernels call only what is sure to be inlined.
#include "kernel_set.h"

#include "kernels/attention.h"
#include "kernels/floors.h"
#include "kernels/four_bit.h"
#include "kernels/int4_search.h"
#include "kernels/matmul.h"
#include "kernels/recurrent.h"
#include "kernels/routing.h"
#include "kernels/rows.h"
#include "kernels/sample.h"

namespace ringserve::RINGSERVE_ISA {
namespace {

template <class F>
constexpr FormatKernels format_kernels() {
  FormatKernels kernels{
      .name = F::kName,
      .element_bytes = sizeof(typename F::Stored),
      .pack = F::kPack,
      .scaled = F::kScaled,
      .tile_rows = F::kRows,
      .fp8 = F::kCoarse ? CoarseFp8::kName : Fp8::kName,
      .widen = nullptr,
      .measure = WeightGroup<F>::measure,
      .packed_bytes = packed_bytes<F>,
      .store_weights = store_weights<F>,
      .embed = embed<F>,
      .pack_row = pack_row<F>,
      .copy_packed_row = copy_packed_row<F>,
      .multiply = multiply<F>,
      .rope_store = rope_store<F>,
      .attend = attend<F>,
      .multiply_registers = multiply_registers<F>,
  };
  if constexpr (sizeof(typename F::Stored) > 1) kernels.widen = widen<F>;
  return kernels;
}

template <class C>
constexpr FormatKernels four_bit_kernels() {
  FormatKernels kernels = format_kernels<Int8>();  // whose packed activations it reads
  kernels.name = C::kName;
  kernels.measure = measure_four_bit<C>;
  kernels.store_weights = store_four_bit<C>;
  kernels.multiply = multiply_four_bit<C>;
  kernels.embed = nullptr;
  kernels.rope_store = nullptr;
  kernels.attend = nullptr;
  return kernels;
}

template <class List>
struct FormatTable;

template <class... Formats>
struct FormatTable<FormatList<Formats...>> {
  static constexpr FormatKernels kEntries[] = {format_kernels<Formats>()...,
                                               four_bit_kernels<Int4>(), four_bit_kernels<Fp4>()};
};

}  // namespace

extern constinit const KernelSet kKernels{
    .formats = FormatTable<AllFormats>::kEntries,
    .add_rows = add_rows,
    .add_weighted_row = add_weighted_row,
    .gate_rows = gate_rows,
    .route = route,
    .rms_norm = rms_norm,
    .merge_spans = merge_spans,
    .add_probe_mass = add_probe_mass,
    .short_conv = short_conv,
    .delta_net = delta_net,
    .sample = sample,
    .quantize_int4 = quantize_int4,
    .read_memory = read_memory,
};

}  // namespace ringserve::RINGSERVE_ISA
