#pragma once

#include <mutex>
#include <string>
#include <string_view>

#include "core/reporter.hpp"
#include "launcher/log.hpp"
#include "util/poll.hpp"

namespace tandem::cli {

/// Writes to stdout at once, whatever is at its other end. A terminal gets no control codes.
void emit(std::string_view given);

/// Log lines and progress on stderr: a bar on a terminal, and otherwise a line now and then.
class Console {
 public:
  /// `origin` names any rank but 0, which alone reports routine progress.
  explicit Console(std::string origin = {});

  void set_level(LogLevel level) { level_ = level; }
  /// An error is left out if it repeats the last one.
  void log(LogLevel level, std::string_view line, const LogFields& fields = {});
  void forget_last_error();
  /// Counts bytes, unless `unit` names something else.
  void progress(const Progress& progress, const char* unit = nullptr);
  Reporter reporter();

 private:
  std::mutex mutex_;
  std::string origin_;
  bool terminal_;
  LogLevel level_ = LogLevel::kInfo;
  std::string last_error_;
  std::string task_;
  bool task_done_ = false;
  uint64_t first_bytes_ = 0;  // a resumed download does not start at zero
  Clock::time_point task_began_;
  Clock::time_point last_shown_;
};

}  // namespace tandem::cli
