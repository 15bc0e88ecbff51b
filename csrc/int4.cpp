#include "int4.h"

#include "kernel_set.h"
#include "thread_pool.h"

namespace ringserve {

void quantize_int4(std::string_view kernel_set, int threads, std::string_view source_format,
                   std::span<const std::byte> source, std::span<const float> importance,
                   std::span<uint8_t> codes, std::span<float> scales,
                   std::span<uint8_t> zero_points) {
  const KernelSet& kernels = find_kernel_set(kernel_set);
  const FormatKernels& given = find_format(kernels, source_format);
  const size_t width = importance.size();
  require(given.widen && width > 0, "only floats can be rounded to int4");
  const size_t rows = codes.size() / width, groups = divide_up(int(width), kGroupSize);
  require(codes.size() == rows * width && source.size() == codes.size() * given.element_bytes &&
              scales.size() == rows * groups && zero_points.size() == scales.size(),
          "the arrays do not fit the matrix");
  ThreadPool pool(threads);
  std::vector<float> widened(pool.size() * row_stride(width));
  pool.for_each(int(rows), [&](int row, int thread) {
    float* values = widened.data() + thread * row_stride(width);
    given.widen(&source[row * width * given.element_bytes], int(width), values);
    kernels.quantize_int4({values, importance.data(), int(width), &codes[row * width],
                           &scales[row * groups], &zero_points[row * groups]});
  });
}

}  // namespace ringserve
