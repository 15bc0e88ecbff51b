// Persistent worker threads, for parallel loops that may last only microseconds.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "common.h"

namespace ringserve {

// A work-stealing pool. Each thread starts on its own range of tasks, so that it reads memory
// sequentially, and then steals from the end of the others' ranges. A loop ends when its tasks are
// done. There is no barrier for the threads, so one that is descheduled between loops delays
// nobody.
//
// The leader is the thread that calls for_each, and the others join its loops. Normally that is the
// pool's owner. During a posted job it is the first worker, so the owner can prepare the next step.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // counting the caller's
  ~ThreadPool();

  int size() const { return int(queues_.size()); }

  // Calls body(task, thread) for each task below `count`. A body that takes a third argument is
  // told the task that its thread has just done, or -1. The body must not throw.
  template <class Body>
  void for_each(int count, const Body& body) {
    run(count, &body, [](const void* context, int task, int thread, [[maybe_unused]] int previous) {
      if constexpr (std::is_invocable_v<Body, int, int>) {
        (*static_cast<const Body*>(context))(task, thread);
      } else {
        (*static_cast<const Body*>(context))(task, thread, previous);
      }
    });
  }

  // Announces the weights that a later loop will read. A thread that has run out of tasks
  // prefetches the start of its share of them, so that the memory bus stays busy between loops.
  void expect(Streams memory) { expected_ = memory; }

  // Queues a job for the first worker to lead, and returns its number. Until it has ended, the
  // owner may only post and help. The job must not throw.
  uint64_t post(std::function<void()> job);
  // Joins the posted jobs' loops until this job, or every job, has ended.
  void help(uint64_t job);
  void help() { help(posted_); }

  // Has each worker zero its dead stack frames, without waiting for it.
  void wipe_stacks();

 private:
  using Call = void (*)(const void* context, int task, int thread, int previous);

  // Spins briefly and then sleeps, which frees the core for a thread that was descheduled.
  class Signal {
   public:
    template <class Ready>
    void wait(Ready ready);
    void notify();

   private:
    std::atomic<int> sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable condition_;
  };

  struct Tasks {
    int first = 0, end = 0;
  };

  struct alignas(2 * kCacheLine) Queue {
    std::atomic<uint64_t> range = 0;  // the first unclaimed task, and above it the end
    std::atomic<int> start = 0;       // the first task, before any was claimed
    std::atomic<int> cpu = -1;        // where its thread last worked
    Tasks claim(bool from_front);     // empty if none is left
    bool is_untouched() const;
  };

  void run(int count, const void* context, Call call);
  void drain(int thread);
  template <class Ready>
  void prefetch_until(int thread, Ready ready) const;
  template <class Leave>
  void follow(int thread, Leave leave);
  void yield_or_migrate(int thread);
  void serve(int thread);
  void lead_next_job();
  void stop();

  std::vector<Queue> queues_;
  std::vector<std::thread> workers_;
  Streams expected_{};
  int leader_ = 0;
  std::mutex jobs_mutex_;
  std::deque<std::function<void()>> jobs_;
  Signal started_, finished_;
  // The loop's body is read only by a thread that holds one of its tasks.
  alignas(2 * kCacheLine) const void* context_ = nullptr;
  Call call_ = nullptr;
  // These are read without synchronisation, and may belong to different loops. That is harmless,
  // because prefetching a wrong address cannot fault.
  std::atomic<uintptr_t> fetch_address_ = 0, fetch_bytes_ = 0;
  std::atomic<int> fetch_streams_ = 0;
  std::atomic<uint64_t> loops_ = 0, wipes_ = 0, posted_ = 0, ended_ = 0;
  std::atomic<bool> stopping_ = false;
  alignas(2 * kCacheLine) std::atomic<int> unfinished_ = 0;
};

}  // namespace ringserve
