#pragma once

#include <memory>
#include <string>

#include "tandem/engine.hpp"
#include "util/poll.hpp"

namespace tandem::server {

/// Prometheus metrics, under vLLM's names. Any thread may call. No label holds a client's text.
class Metrics {
 public:
  /// One choice's progress.
  struct Timeline {
    Clock::time_point arrived;
    int prompt_tokens = 0;
    int tokens = 0;
    double prefill_seconds = 0;
    Clock::time_point first_token;
    Clock::time_point last_token;
  };

  Metrics(const std::string& model, const std::string& prefix);
  ~Metrics();

  /// Moves `timeline` on by a token that has just arrived.
  void count_token(Timeline& timeline);
  /// `reason` is stop, length, abort or error.
  void count_ending(const Timeline& timeline, const std::string& reason);
  void count_request(int longest_answer);
  void count_response(const char* route, int status);
  void update(const EngineMetrics& engine);

  /// In Prometheus's text format.
  std::string text() const;

 private:
  struct Series;
  std::unique_ptr<Series> series_;
};

/// The log line for the time between two readings. Empty if the engine had nothing to do.
std::string status_line(const EngineMetrics& before, const EngineMetrics& now, Seconds elapsed);

}  // namespace tandem::server
