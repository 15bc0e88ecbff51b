// Sizes and small helpers that the kernels and their callers share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

// Marks an inline function that both the kernels and their callers use. It must always be inlined,
// for the reason given in kernels/kernel_set.cpp.
#define RINGSERVE_SHARED [[gnu::always_inline]] inline

namespace ringserve {

constexpr int kCacheLine = 64;
constexpr int kFetchDistance = 8192;  // bytes that are prefetched ahead of a reader
constexpr int kGroupSize = 32;        // inputs that share a scale in int8
constexpr int kScaleAlignment = 16;   // in FP8, the inputs that share one are a multiple of this
constexpr int kRowAlignment = 64;     // rows of floats are padded to a multiple of this many
constexpr int kMaxHeadSize = 512;
constexpr int kMaxRotatedKeySize = 64;  // beside a latent
constexpr int kMinBlockSize = 8;

template <class T>
RINGSERVE_SHARED constexpr T round_up(T value, int multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

RINGSERVE_SHARED constexpr int divide_up(int value, int divisor) {
  return (value + divisor - 1) / divisor;
}

// The number of floats from one row of activations to the next.
RINGSERVE_SHARED constexpr size_t row_stride(int64_t width) {
  return round_up(width, kRowAlignment);
}

template <int CacheLevel = 1>
RINGSERVE_SHARED void prefetch(const void* address) {
  __builtin_prefetch(address, 0, CacheLevel == 1 ? 3 : 2);
}

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// `count` equal runs of memory that lie one after another, and that a kernel reads in lockstep.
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
