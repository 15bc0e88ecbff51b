// Sizes and small helpers that the kernels and their callers share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

// For inline functions that kernels call: see kernels/kernel_set.cpp.
#define RINGSERVE_SHARED [[gnu::always_inline]] inline

namespace ringserve {

constexpr int kCacheLine = 64;
constexpr int kFetchDistance = 8192;  // how far ahead of its reader a stream is fetched
constexpr int kGroupSize = 32;        // inputs that share a scale in int8
constexpr int kScaleAlignment = 16;   // in FP8, the inputs that share one are a multiple of this
constexpr int kRowAlignment = 64;     // rows of floats are padded to a multiple of this many
constexpr int kMaxHeadSize = 512;
constexpr int kMinBlockSize = 8;

template <class T>
RINGSERVE_SHARED constexpr T round_up(T value, int multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

RINGSERVE_SHARED constexpr int divide_up(int value, int divisor) {
  return (value + divisor - 1) / divisor;
}

// In floats.
RINGSERVE_SHARED constexpr size_t row_stride(int64_t width) {
  return round_up(width, kRowAlignment);
}

// Into the first-level cache: on Zen 5, a stream that is fetched only to the second is 10% slower.
RINGSERVE_SHARED void prefetch(const void* address) { __builtin_prefetch(address); }

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// `count` runs of memory, end to end, that are read side by side.
struct Streams {
  std::byte* data;
  size_t bytes;  // of each
  int count;
};

// Activations, one row for each token.
struct Rows {
  float* data;
  size_t stride;

  RINGSERVE_SHARED float* row(int index) const { return data + index * stride; }
};

}  // namespace ringserve
