// Compile this file without a sanitizer, so that its bookkeeping neither races nor synchronises.
#include "lanes.h"

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

// These are null unless the program is linked with ThreadSanitizer.
extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
}

namespace lanes {
namespace {

constexpr int kMaxThreads = 256;
constexpr size_t kStackBytes = 64 << 10;
constexpr unsigned kSwitchWithoutSync = 1;

struct Barrier {
  int arrived;
  unsigned generation;
  uint64_t clocks[2];  // ThreadSanitizer's, alternating, as a lane may be one generation ahead
};

struct Fiber {
  ucontext_t context;
  void* tsan;
  const Barrier* waits_at;
  unsigned waits_in;  // that generation
  bool done;
  alignas(64) char stack[kStackBytes];
};

struct Warp {
  Barrier sync, exchange;
  Words words[2][32];
};

Fiber fibers[kMaxThreads], scheduler;
Warp warps[kMaxThreads / 32];
Barrier block_barrier, between_blocks;
Index grid, block;
int threads, current;
size_t shared_bytes;
volatile uint8_t* shared;  // volatile, or filling it would call the sanitizers' memset
void (*kernel)();

void switch_to(Fiber& from, Fiber& to) {
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.tsan, kSwitchWithoutSync);
  swapcontext(&from.context, &to.context);
}

void wait(Barrier& barrier, int count, bool orders_memory) {
  void* clock = &barrier.clocks[barrier.generation % 2];
  if (orders_memory && __tsan_release) __tsan_release(clock);
  if (++barrier.arrived == count) {
    barrier.arrived = 0, ++barrier.generation;
  } else {
    Fiber& own = fibers[current];
    own.waits_at = &barrier, own.waits_in = barrier.generation;
    switch_to(own, scheduler);
  }
  if (orders_memory && __tsan_acquire) __tsan_acquire(clock);
}

void run_lane() {
  for (int number = 0; number < grid.x * grid.y; ++number) {
    if (current == 0) {
      block = {number % grid.x, number / grid.x};
      for (size_t i = 0; i < shared_bytes; ++i) shared[i] = 0xFF;
    }
    wait(between_blocks, threads, true);
    kernel();
    wait(between_blocks, threads, true);
  }
  if (__tsan_release) __tsan_release(&scheduler);
  fibers[current].done = true;
  switch_to(fibers[current], scheduler);
}

// Runs one warp as far ahead of the others as it can get. Returns whether any lane ran.
bool run_warp(int warp) {
  bool ran = false;
  for (int idle = 0, lane = 0; idle < 32; ++idle, lane = (lane + 1) % 32) {
    Fiber& fiber = fibers[current = 32 * warp + lane];
    if (fiber.done || (fiber.waits_at && fiber.waits_at->generation == fiber.waits_in)) continue;
    fiber.waits_at = nullptr;
    switch_to(scheduler, fiber);
    ran = true, idle = -1;
  }
  return ran;
}

}  // namespace

void run_grid(Index size, int count, size_t bytes, void (*function)()) {
  grid = size, threads = count, shared_bytes = bytes, kernel = function;
  shared = static_cast<uint8_t*>(std::malloc(bytes));
  if (__tsan_create_fiber) scheduler.tsan = __tsan_get_current_fiber();
  for (int i = 0; i < threads; ++i) {
    Fiber& fiber = fibers[i];
    if (__tsan_create_fiber) fiber.tsan = __tsan_create_fiber(0);
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, kStackBytes};
    makecontext(&fiber.context, run_lane, 0);
  }
  for (bool ran = true; ran;) {
    ran = false;
    for (int warp = 0; warp < threads / 32; ++warp) ran |= run_warp(warp);
  }
  for (int i = 0; i < threads; ++i) {
    if (fibers[i].done) continue;
    std::fprintf(stderr, "deadlock: thread %d waits at a barrier that others skipped\n", i);
    std::_Exit(1);
  }
  if (__tsan_acquire) __tsan_acquire(&scheduler);
}

Index thread_index() { return {current, 0}; }
Index block_index() { return block; }
void* shared_memory() { return const_cast<uint8_t*>(shared); }

void sync_block() { wait(block_barrier, threads, true); }
void sync_warp() { wait(warps[current / 32].sync, 32, true); }

const Words* exchange(const Words& own) {
  Warp& warp = warps[current / 32];
  Words* all = warp.words[warp.exchange.generation % 2];
  volatile uint32_t* slot = all[current % 32];
  for (int i = 0; i < kExchangeWords; ++i) slot[i] = own[i];
  wait(warp.exchange, 32, false);
  return all;
}

}  // namespace lanes
