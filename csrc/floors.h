// This machine's memory bandwidth and peak arithmetic: the roofline for decode and prefill.
#pragma once

#include <cstddef>
#include <string_view>

namespace ringserve {

// Bytes per second when `threads` read a buffer of `bytes` repeatedly, with the fastest of
// several access patterns.
double read_bandwidth(std::string_view kernel_set, size_t bytes, int threads);

// Multiplications plus additions per second, with every operand in a register.
double peak_operations(std::string_view kernel_set, std::string_view format, int threads);

}  // namespace ringserve
