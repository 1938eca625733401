#include "backend/cpu/thread_pool.hpp"

#include <pthread.h>

#include <system_error>

#include "core/error.hpp"
#include "util/poll.hpp"

namespace tandem {
namespace {

/// Outlasts a collective on a local network, after which the next op follows at once.
constexpr Seconds kSpin{0.002};

}  // namespace

ThreadPool::ThreadPool(int threads, ProgressTracker* tracker) : tracker_(tracker) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back(&ThreadPool::work, this, thread);
    }
  } catch (const std::system_error& error) {
    stop();
    refuse("cannot start {} threads: {}; lower --threads", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run_job(const Job& job) {
  if (job.count <= 1 || workers_.empty()) {
    for (int64_t index = 0; index < job.count; ++index) {
      job.call(job.task, index, 0);
      note_progress(tracker_);
    }
    return;
  }
  job_ = job;
  unfinished_ = job.count;
  unclaimed_ = job.count;
  if (sleepers_ > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  claim_tasks(0);
  poll_until([&] { return unfinished_ == 0; }, Seconds::max());
}

void ThreadPool::claim_tasks(int thread) {
  int64_t left = unclaimed_;
  while (left > 0) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    job_.call(job_.task, job_.count - left, thread);
    --unfinished_;
    note_progress(tracker_);
    left = unclaimed_;
  }
}

void ThreadPool::work(int thread) {
  pthread_setname_np(pthread_self(), "tandem-cpu");
  const auto needed = [&] { return unclaimed_ > 0 || stopping_; };
  while (!stopping_) {
    if (!poll_until(needed, kSpin, kSpin)) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, needed);
      --sleepers_;
    }
    claim_tasks(thread);
  }
}

}  // namespace tandem
