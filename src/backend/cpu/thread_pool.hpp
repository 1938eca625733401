#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "core/parallel_for.hpp"
#include "health/progress.hpp"

namespace tandem {

/// Threads that spin between the ops of a step and sleep between requests. The caller takes part,
/// and never waits for a thread that has not claimed a task, so a busy machine only slows it.
class ThreadPool {
 public:
  /// `threads` counts the caller.
  ThreadPool(int threads, ProgressTracker* tracker);
  ~ThreadPool();

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  /// Calls `task(index, thread)` for every index below `count`. Tasks must not throw.
  template <typename Task>
  void run(int64_t count, const Task& task) {
    run_job({count, &task, [](const void* erased, int64_t index, int thread) {
               (*static_cast<const Task*>(erased))(index, thread);
             }});
  }

 private:
  struct Job {
    int64_t count;
    const void* task;
    void (*call)(const void* task, int64_t index, int thread);
  };

  void run_job(const Job& job);
  void claim_tasks(int thread);
  void work(int thread);
  void stop();

  ProgressTracker* tracker_;
  Job job_{};  // read only by a thread that holds one of its tasks
  alignas(64) std::atomic<int64_t> unclaimed_ = 0;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
  alignas(64) std::atomic<int> sleepers_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

inline ParallelFor parallel_on(ThreadPool& pool) {
  return [&pool](int64_t count, const auto& task) {
    pool.run(count, [&](int64_t index, int) { task(index); });
  };
}

}  // namespace tandem
