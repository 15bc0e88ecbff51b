// Stands in for kernels/primitives.cuh and CUDA's built-ins, as the PTX manual defines them.
#pragma once

#include <math.h>

#include <bit>
#include <cstdlib>

#include "lanes.h"

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __syncthreads lanes::sync_block
#define __syncwarp lanes::sync_warp
#define threadIdx lanes::thread_index()
#define blockIdx lanes::block_index()

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }

template <class T>
T __shfl_sync(uint32_t, T x, int lane) {
  return std::bit_cast<T>(lanes::exchange({std::bit_cast<uint32_t>(x)})[lane % 32][0]);
}

template <class T>
T __shfl_xor_sync(uint32_t mask, T x, int bits) {
  return __shfl_sync(mask, x, threadIdx.x ^ bits);
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return word;
}

template <class T>
T& dynamic_shared() {
  return *static_cast<T*>(lanes::shared_memory());
}

inline void wait_for_previous_kernel() {}

// A copy spoils its target at the earliest moment and fills it at the latest. So using the target
// too late or too early is both a data race and a wrong result.
namespace copies {

struct Sixteen {
  uint64_t low, high;
};

struct Copy {
  Sixteen* target;
  const Sixteen* source;
  int group;
};

struct Queue {
  Copy copies[128];
  unsigned first, end;
  int groups;
};

inline Queue queues[256];

template <class T>
T* aligned(T* address) {
  if (reinterpret_cast<uintptr_t>(address) % 16) std::abort();
  return address;
}

}  // namespace copies

inline void copy_async(void* target, const void* source, bool valid) {
  using namespace copies;
  Queue& queue = queues[threadIdx.x];
  if (queue.end - queue.first == 128) std::abort();
  const Copy copy = {static_cast<Sixteen*>(aligned(target)),
                     valid ? static_cast<const Sixteen*>(aligned(source)) : nullptr, queue.groups};
  *copy.target = {0x7F7F7F7F7F7F7F7F, ~uint64_t{0}};
  queue.copies[queue.end++ % 128] = copy;
}

inline void commit_copies() { ++copies::queues[threadIdx.x].groups; }

template <int kPending>
void wait_for_copies() {
  for (copies::Queue& queue = copies::queues[threadIdx.x]; queue.first < queue.end; ++queue.first) {
    const copies::Copy& copy = queue.copies[queue.first % 128];
    if (copy.group >= queue.groups - kPending) break;
    *copy.target = copy.source ? *copy.source : copies::Sixteen{};
  }
}

inline uint16_t half_of(uint32_t word, int which) { return word >> 16 * which; }

template <bool kTransposed>
void load_matrices(uint32_t (&m)[4], const void* row) {
  const uint32_t* own = static_cast<const uint32_t*>(copies::aligned(row));
  const lanes::Words* rows = lanes::exchange({own[0], own[1], own[2], own[3]});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    const auto at = [&](int r, int c) { return uint32_t{half_of(rows[8 * i + r][c / 2], c % 2)}; };
    m[i] = kTransposed ? at(2 * t, g) | at(2 * t + 1, g) << 16 : rows[8 * i + g][t];
  }
}

inline float to_float(BFloat16 x) { return std::bit_cast<float>(static_cast<uint32_t>(x) << 16); }
inline float to_float(Float16 x) { return std::bit_cast<_Float16>(x); }

inline uint32_t round_to(Float16, float x) { return std::bit_cast<uint16_t>(_Float16(x)); }

inline uint32_t round_to(BFloat16, float x) {
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <class T>
uint32_t pack(T, float low, float high) {
  return round_to(T{}, low) | round_to(T{}, high) << 16;
}

template <class T>
void mma(T, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const lanes::Words* all = lanes::exchange({a[0], a[1], a[2], a[3], b0, b1});
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      const uint32_t left = all[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2];
      const uint32_t right = all[column * 4 + k % 8 / 2][4 + k / 8];
      c[i] += to_float(T{half_of(left, k % 2)}) * to_float(T{half_of(right, k % 2)});
    }
  }
}

inline uint32_t widen_fp8(uint16_t codes) {
  const auto value = [](int code) {
    const int exponent = code >> 3 & 15, mantissa = code & 7;
    const float size = ldexpf(mantissa + (exponent ? 8 : 0), max(exponent, 1) - 10);
    return (code & 0x7F) == 0x7F ? NAN : code & 0x80 ? -size : size;
  };
  return pack(Float16{}, value(codes & 0xFF), value(codes >> 8));
}
