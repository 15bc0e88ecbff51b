// Runs a CUDA grid on the host: one thread block at a time, with a fiber for each lane.
//
// To ThreadSanitizer each fiber is a thread, and only CUDA's own barriers order them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lanes {

struct Index {
  int x, y;
};

constexpr int kExchangeWords = 6;
using Words = uint32_t[kExchangeWords];

void run_grid(Index grid, int threads, size_t shared_bytes, void (*kernel)());

Index thread_index();
Index block_index();
void* shared_memory();  // every block finds it full of NaN

void sync_block();
void sync_warp();
// Returns the words of all 32 lanes of the warp. Like a shuffle, it orders no memory access.
const Words* exchange(const Words& own);

}  // namespace lanes
