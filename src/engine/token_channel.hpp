#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>

#include "tandem/events.hpp"

namespace tandem {

/// Carries one request's tokens from the engine's thread to its reader. Either may outlive the
/// other.
class TokenChannel {
 public:
  /// A token with a finish reason is the last.
  void send(Token token);
  void fail(std::exception_ptr error);
  void set_cached_tokens(int count) { cached_tokens_ = count; }
  /// Only the first call counts.
  void set_prefill_seconds(double seconds) {
    if (prefill_seconds_ == 0) prefill_seconds_ = seconds;
  }
  /// Only before the first token.
  void add_prompt_logprob(Token token);
  bool cancelled() const { return cancelled_; }

  std::optional<Token> receive();
  void cancel();
  bool ready();
  void on_ready(std::function<void()> wake);
  int cached_tokens() const { return cached_tokens_; }
  double prefill_seconds() const { return prefill_seconds_; }
  std::vector<Token> prompt_logprobs();

 private:
  bool has_news() const { return !tokens_.empty() || closed_ || cancelled_; }
  void notify();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Token> tokens_;
  std::vector<Token> prompt_logprobs_;
  std::exception_ptr error_;
  std::function<void()> wake_;
  std::atomic<int> cached_tokens_ = 0;
  std::atomic<double> prefill_seconds_ = 0;
  bool closed_ = false;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace tandem
