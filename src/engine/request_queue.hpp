#pragma once

#include <condition_variable>
#include <exception>
#include <future>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "engine/messages.hpp"
#include "engine/token_channel.hpp"
#include "tandem/engine.hpp"
#include "util/poll.hpp"
#include "util/text_stream.hpp"

namespace tandem {

/// Where a request's tokens go, and how they become text.
struct RequestOutput {
  std::shared_ptr<TokenChannel> channel;
  TextStream text;
  bool skip_special_tokens;
  int tokens_before_stop;  // for which stop strings do not yet count
  bool include_stop;
  // The alternatives to report. The sampler finds the larger number for both.
  int top_logprobs;
  int prompt_logprobs;
};

struct Arrival {
  Submit command;
  RequestOutput output;
};

/// What callers' threads and the engine's thread leave for each other.
class RequestQueue {
 public:
  struct Pending {
    std::vector<Arrival> arrivals;
    std::vector<std::promise<std::vector<RankStats>>> stats_wanted;
    bool stop = false;

    bool any() const { return stop || !arrivals.empty() || !stats_wanted.empty(); }
  };

  /// Calls `edit` on the waiting mail. Throws the engine's fault, if it has had one.
  void post(const auto& edit) {
    const std::lock_guard lock(mutex_);
    if (fault_) std::rethrow_exception(fault_);
    edit(pending_);
    posted_.notify_one();
  }

  /// As `post`. If the engine fails, the arrival's channel hears of it, whatever the frontend is
  /// doing.
  void submit(Arrival arrival) {
    post([&](Pending& pending) {
      if (channels_.size() >= prune_at_) {
        std::erase_if(channels_, [](const auto& channel) { return channel.expired(); });
        prune_at_ = 2 * channels_.size() + 64;
      }
      channels_.push_back(arrival.output.channel);
      pending.arrivals.push_back(std::move(arrival));
    });
  }

  void post_stop() {
    const std::lock_guard lock(mutex_);
    pending_.stop = true;
    posted_.notify_one();
  }

  /// Throws the engine's fault, if it has had one.
  void check() const {
    const std::lock_guard lock(mutex_);
    if (fault_) std::rethrow_exception(fault_);
  }

  bool has_mail() const {
    const std::lock_guard lock(mutex_);
    return pending_.any();
  }

  /// Sleeps for up to `patience` until there is something to take. Throws once it is closed.
  Pending take(Seconds patience) {
    std::unique_lock lock(mutex_);
    const auto ready = [&] { return fault_ || pending_.any(); };
    if (patience > Seconds::zero()) posted_.wait_for(lock, patience, ready);
    if (fault_) std::rethrow_exception(fault_);
    metrics_.waiting_requests += static_cast<int>(pending_.arrivals.size());
    return std::exchange(pending_, {});
  }

  void publish(const EngineMetrics& metrics) {
    const std::lock_guard lock(mutex_);
    metrics_ = metrics;
  }

  EngineMetrics metrics() const {
    const std::lock_guard lock(mutex_);
    if (fault_) std::rethrow_exception(fault_);
    EngineMetrics metrics = metrics_;
    metrics.waiting_requests += static_cast<int>(pending_.arrivals.size());
    return metrics;
  }

  /// Answers every open request, and all future mail, with `fault` or an earlier one.
  void close(const std::exception_ptr& fault) {
    std::unique_lock lock(mutex_);
    if (fault_) return;
    fault_ = fault;
    posted_.notify_one();
    const auto channels = std::exchange(channels_, {});
    lock.unlock();
    for (const auto& open : channels) {
      if (const std::shared_ptr<TokenChannel> channel = open.lock()) channel->fail(fault);
    }
  }

 private:
  mutable std::mutex mutex_;
  std::condition_variable posted_;
  Pending pending_;
  std::vector<std::weak_ptr<TokenChannel>> channels_;
  size_t prune_at_ = 0;
  EngineMetrics metrics_;
  std::exception_ptr fault_;
};

}  // namespace tandem
