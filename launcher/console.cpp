#include "launcher/console.hpp"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <utility>

#include "base/error.hpp"
#include "base/units.hpp"
#include "cluster/launch_context.hpp"

namespace tandem::cli {
namespace {

constexpr const char* kEraseLine = "\r\x1b[K";
constexpr size_t kBarWidth = 20;

void write_error(const std::string& text) { std::fwrite(text.data(), 1, text.size(), stderr); }

std::string figures_of(const Progress& progress, double rate, const char* unit) {
  if (unit == nullptr) {
    return fmt::format("{} of {}, {}/s", format_bytes(progress.done_bytes),
                       format_bytes(progress.total_bytes),
                       format_bytes(static_cast<uint64_t>(rate)));
  }
  const uint64_t total = progress.total_bytes;
  return fmt::format("{}{} {}, {:.1f}/s", progress.done_bytes,
                     total > 0 ? fmt::format(" of {}", total) : "", unit, rate);
}

}  // namespace

void emit(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail(ErrorKind::kSystem, "cannot write to standard output: {}", errno_text());
  }
}

Console::Console(std::string origin)
    : origin_(std::move(origin)), terminal_(origin_.empty() && reaches_terminal(STDERR_FILENO)) {}

void Console::log(LogLevel level, std::string_view line) {
  if (level < level_) return;
  constexpr const char* kLabels[] = {"debug: ", "", "warning: ", "error: "};
  const std::lock_guard lock(mutex_);
  // Several parts of the program may hear of one fault.
  if (level == LogLevel::kError && std::exchange(last_error_, line) == line) return;
  const bool named = origin_.empty() ||
                     (level == LogLevel::kError && line.find(origin_) != std::string_view::npos);
  write_error(fmt::format("{}tandem: {}{}{}\n", bar_shown_ ? kEraseLine : "",
                          kLabels[static_cast<int>(level)], named ? "" : origin_ + ": ", line));
  bar_shown_ = false;
}

void Console::progress(const Progress& progress, const char* unit) {
  if (level_ > LogLevel::kInfo) return;
  const Clock::time_point now = Clock::now();
  const bool done = progress.total_bytes > 0 && progress.done_bytes >= progress.total_bytes;
  if (progress.task != task_) {
    task_ = progress.task;
    task_done_ = false;
    first_bytes_ = progress.done_bytes;
    task_began_ = last_shown_ = now;
  }
  const bool due = now - last_shown_ >= Seconds(terminal_ ? 0.1 : 5);
  if (task_done_ || !(done || due)) return;
  task_done_ = done;
  // Another rank speaks up only when it is keeping the job waiting.
  if (!origin_.empty() && now - task_began_ < Seconds(5)) return;
  last_shown_ = now;

  const double elapsed = Seconds(now - task_began_).count();
  if (done) {
    const std::string all = unit == nullptr ? format_bytes(progress.total_bytes)
                                            : fmt::format("{} {}", progress.total_bytes, unit);
    return log(LogLevel::kInfo, fmt::format("{}: {} in {:.1f} s", task_, all, elapsed));
  }
  const double rate = static_cast<double>(progress.done_bytes - first_bytes_) / elapsed;
  std::string figures = figures_of(progress, rate, unit);
  if (rate > 0 && progress.total_bytes > 0) {
    figures += fmt::format(", {:.0f} s left",
                           static_cast<double>(progress.total_bytes - progress.done_bytes) / rate);
  }
  if (!terminal_) return log(LogLevel::kInfo, task_ + ": " + figures);

  const size_t filled =
      progress.total_bytes == 0 ? 0 : kBarWidth * progress.done_bytes / progress.total_bytes;
  const std::lock_guard lock(mutex_);
  // Wrapping is off while the bar is drawn, as a wrapped line could not be erased.
  write_error(fmt::format("{}\x1b[?7l{} [{:<{}}] {}\x1b[?7h", kEraseLine, task_,
                          std::string(filled, '#'), kBarWidth, figures));
  bar_shown_ = true;
}

Reporter Console::reporter() {
  return {[this](LogLevel level, std::string_view line) { log(level, line); },
          [this](const Progress& update) { progress(update); }};
}

}  // namespace tandem::cli
