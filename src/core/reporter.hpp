#pragma once

#include <fmt/format.h>

#include <functional>
#include <string_view>
#include <utility>

#include "tandem/events.hpp"

namespace tandem {

/// Where log lines and progress go. It is passed along, as two engines may share a process.
struct Reporter {
  std::function<void(LogLevel, std::string_view)> on_log;
  std::function<void(const Progress&)> on_progress;

  template <typename... Args>
  void log(LogLevel level, fmt::format_string<Args...> format, Args&&... args) const {
    if (on_log) on_log(level, fmt::format(format, std::forward<Args>(args)...));
  }

  void progress(const Progress& progress) const {
    if (on_progress) on_progress(progress);
  }
};

}  // namespace tandem
