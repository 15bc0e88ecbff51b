// Hands a pool's loops back and forth between its owner and its first worker, for ThreadSanitizer.
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>

#include "thread_pool.h"

using namespace ringserve;

namespace {

int allowed_cpus() {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  return CPU_COUNT(&allowed);
}

// Nothing here is atomic but the verdict, so a task that runs twice, or out of turn, is a race.
bool is_sound(int threads) {
  ThreadPool pool(threads);
  std::mt19937 random(threads);
  std::vector<int> runs(64), expected(64), scratch(threads);
  const int cpus = allowed_cpus();
  std::atomic<bool> pinned = false;
  const auto loops = [&](int count) {
    for (int loop = 0; loop < 20; ++loop) {
      pool.for_each(count, [&](int task, int thread) {
        ++runs[task], ++scratch[thread];
        if (allowed_cpus() != cpus) pinned = true;
      });
      for (int task = 0; task < count; ++task) ++expected[task];
    }
  };
  for (int round = 0; round < 1000; ++round) {
    const int count = random() % 65, choice = random() % 8;
    if (choice == 0) {
      pool.help();
      pool.wipe_stacks();
      loops(count);
      continue;
    }
    const uint64_t job = pool.post([&, count] { loops(count); });
    if (choice == 1) std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
    pool.help(job - random() % 2);
  }
  pool.help();
  return runs == expected && !pinned;
}

}  // namespace

int main() {
  for (const int threads : {2, 3, 5}) std::printf("%s\n", is_sound(threads) ? "sound" : "unsound");
}
