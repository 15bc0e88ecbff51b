// Rounds a matrix of floats to int4, for every backend and for checkpoints.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace ringserve {

// Whole rows of `importance.size()` weights become a code each, and a scale and a zero point for
// each kGroupSize. A weight's squared error counts with the importance of its input.
void quantize_int4(std::string_view kernel_set, int threads, std::string_view source_format,
                   std::span<const std::byte> source, std::span<const float> importance,
                   std::span<uint8_t> codes, std::span<float> scales,
                   std::span<uint8_t> zero_points);

}  // namespace ringserve
