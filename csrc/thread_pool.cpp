#include "thread_pool.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "placement.h"
#include "stack.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace ringserve {
namespace {

constexpr int kMaxThreads = 1024;
// Longer than the gaps within a step, and about what it costs to sleep and be woken.
constexpr std::chrono::microseconds kSpinTime{100};
// A little less than the shortest time slice of Linux on two CPUs.
constexpr std::chrono::microseconds kYieldInterval{1000};
constexpr size_t kWorkerStackBytes = 32 << 10;   // several times the deepest kernel's frames
constexpr size_t kMaxPrefetchBytes = 256 << 10;  // what is prefetched must fit in the L2 cache

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Subnormal numbers, which a softmax is full of, take x86 a hundred cycles each. Every thread runs
// its tasks under the same setting, whatever another library has left in the caller's.
class FlushSubnormals {
#if defined(__x86_64__)
 public:
  FlushSubnormals() { _mm_setcsr(kMaskExceptions | kFlushResults | kFlushOperands); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kMaskExceptions = 0x1f80, kFlushResults = 0x8000, kFlushOperands = 0x40;
  const unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace

template <class Ready>
void ThreadPool::Signal::wait(Ready ready) {
  if (ready()) return;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 32; ++i) {
      if (ready()) return;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock lock(mutex_);
  ++sleepers_;
  condition_.wait(lock, ready);
  --sleepers_;
}

void ThreadPool::Signal::notify() {
  if (sleepers_ == 0) return;
  // A thread holds the lock from counting itself as a sleeper until it waits, so taking the lock
  // here ensures that it cannot miss the notification.
  mutex_.lock();
  mutex_.unlock();
  condition_.notify_all();
}

// Takes a quarter of the remaining tasks. Each claim is an atomic operation that stalls the
// thread's reads, and only the last claims need to be small for the load to balance.
ThreadPool::Tasks ThreadPool::Queue::claim(bool from_front) {
  uint64_t seen = range.load(std::memory_order_relaxed);
  while (true) {
    const int first = int(uint32_t(seen)), end = int(seen >> 32);
    if (first >= end) return {};
    const int count = std::max(1, (end - first) / 4);
    const uint64_t rest = from_front ? seen + count : seen - (uint64_t(count) << 32);
    if (range.compare_exchange_weak(seen, rest)) {
      return from_front ? Tasks{first, first + count} : Tasks{end - count, end};
    }
  }
}

bool ThreadPool::Queue::is_untouched() const {
  return int(uint32_t(range.load(std::memory_order_relaxed))) ==
         start.load(std::memory_order_relaxed);
}

ThreadPool::ThreadPool(int threads) {
  require(threads >= 1 && threads <= kMaxThreads, "the number of threads must be from 1 to 1024");
  queues_ = std::vector<Queue>(threads);
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

uint64_t ThreadPool::post(std::function<void()> job) {
  require(size() > 1, "a job can be posted only where there are two threads");
  {
    const std::lock_guard lock(jobs_mutex_);
    jobs_.push_back(std::move(job));
  }
  const uint64_t number = ++posted_;
  started_.notify();
  return number;
}

void ThreadPool::help(uint64_t job) {
  follow(0, [&] { return ended_ >= job; });
}

void ThreadPool::wipe_stacks() {
  ++wipes_;
  started_.notify();
}

void ThreadPool::stop() {
  stopping_ = true;
  started_.notify();
  for (std::thread& worker : workers_) worker.join();
}

template <class Ready>
void ThreadPool::prefetch_until(int thread, Ready ready) const {
  constexpr int kBurst = 8 * kCacheLine;
  const int streams = fetch_streams_.load(std::memory_order_relaxed);
  const size_t bytes = fetch_bytes_.load(std::memory_order_relaxed), share = bytes / size();
  const uintptr_t start = fetch_address_.load(std::memory_order_relaxed) + thread * share;
  // Kernels prefetch only ahead of themselves, so the first bytes are always requested here.
  const size_t certain = streams == 1 ? kFetchDistance : kBurst;
  for (size_t done = 0; done < share && done * streams < kMaxPrefetchBytes; done += kBurst) {
    if (done >= certain && ready()) return;
    for (int stream = 0; stream < streams; ++stream) {
      for (int i = 0; i < kBurst; i += kCacheLine) {
        prefetch(reinterpret_cast<void*>(start + stream * bytes + done + i));
      }
    }
  }
}

void ThreadPool::run(int count, const void* context, Call call) {
  [[maybe_unused]] const FlushSubnormals flush;
  if (count <= 1 || size() == 1) {
    for (int task = 0; task < count; ++task) call(context, task, leader_, task - 1);
    return;
  }
  context_ = context;
  call_ = call;
  fetch_address_.store(reinterpret_cast<uintptr_t>(expected_.data), std::memory_order_relaxed);
  fetch_bytes_.store(expected_.bytes, std::memory_order_relaxed);
  fetch_streams_.store(expected_.count, std::memory_order_relaxed);
  unfinished_.store(count, std::memory_order_relaxed);
  const auto boundary = [&](int thread) {
    return (uint64_t(count) * thread + size() - 1) / size();
  };
  for (int thread = 0; thread < size(); ++thread) {
    queues_[thread].start.store(int(boundary(thread)), std::memory_order_relaxed);
    queues_[thread].range.store(boundary(thread) | boundary(thread + 1) << 32,
                                std::memory_order_release);
  }
  ++loops_;
  started_.notify();
  drain(leader_);
  const auto finished = [this] { return unfinished_ == 0; };
  prefetch_until(leader_, finished);
  finished_.wait(finished);
}

void ThreadPool::drain(int thread) {
  int done = 0, previous = -1;
  queues_[thread].cpu.store(current_cpu(), std::memory_order_relaxed);
  for (int i = 0; i < size(); ++i) {
    Queue& queue = queues_[(thread + i) % size()];
    // If a range's own thread has not started on it, take it from the front to read sequentially.
    const bool from_front = i == 0 || queue.is_untouched();
    for (Tasks tasks; tasks = queue.claim(from_front), tasks.first < tasks.end;) {
      for (int task = tasks.first; task < tasks.end; ++done, previous = task++) {
        call_(context_, task, thread, previous);
      }
    }
  }
  if (done > 0 && (unfinished_ -= done) == 0) finished_.notify();
}

template <class Leave>
void ThreadPool::follow(int thread, Leave leave) {
  [[maybe_unused]] const FlushSubnormals flush;
  auto rested = std::chrono::steady_clock::now();
  while (!leave()) {
    const uint64_t seen = loops_;
    const auto ready = [&] { return loops_ != seen || leave(); };
    drain(thread);
    if (const auto now = std::chrono::steady_clock::now(); now - rested > kYieldInterval) {
      yield_or_migrate(thread);
      rested = std::chrono::steady_clock::now();
    }
    prefetch_until(thread, ready);
    started_.wait(ready);
  }
}

// A thread that is preempted inside a task stalls the loop for a whole time slice, so followers
// yield between loops instead. If two of the pool's threads are on one CPU, this one migrates.
// Linux would not move it: with three busy threads on two CPUs, every placement looks equally
// balanced.
void ThreadPool::yield_or_migrate(int thread) {
  const int own = current_cpu();
  const auto shares = [&](const Queue& other) {
    return &other != &queues_[thread] && other.cpu == own;
  };
  if (own >= 0 && std::ranges::any_of(queues_, shares)) {
    std::vector<int> taken;
    for (const Queue& queue : queues_) taken.push_back(queue.cpu);
    leave_cpus(taken);
    queues_[thread].cpu = current_cpu();
    if (current_cpu() != own) return;
  }
  std::this_thread::yield();
}

void ThreadPool::serve(int thread) {
  uint64_t wiped = 0;
  const auto has_job = [&] { return thread == 1 && posted_ > ended_; };
  while (!stopping_) {
    follow(thread, [&] { return stopping_ || wipes_ != wiped || has_job(); });
    if (const uint64_t wipes = wipes_; std::exchange(wiped, wipes) != wipes) {
      wipe_stack(kWorkerStackBytes);
    }
    if (has_job()) lead_next_job();
  }
}

void ThreadPool::lead_next_job() {
  std::unique_lock lock(jobs_mutex_);
  const std::function<void()> job = std::move(jobs_.front());
  jobs_.pop_front();
  lock.unlock();
  leader_ = 1;
  job();
  leader_ = 0;
  ++ended_;
  started_.notify();
}

}  // namespace ringserve
