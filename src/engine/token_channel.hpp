#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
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
  bool cancelled() const { return cancelled_; }

  std::optional<Token> receive();
  void cancel();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Token> tokens_;
  std::exception_ptr error_;
  bool closed_ = false;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace tandem
