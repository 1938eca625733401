#include "launcher/console.hpp"

#include <unistd.h>

#include <utility>

#include "core/error.hpp"
#include "launcher/log.hpp"
#include "launcher/mpi/launch_context.hpp"
#include "util/descriptor.hpp"
#include "util/strings.hpp"

namespace tandem::cli {
namespace {

constexpr size_t kBarWidth = 20;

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

/// Text from a model or a file could otherwise command the terminal.
std::string with_controls_escaped(std::string_view text) {
  std::string shown;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const auto next = static_cast<unsigned char>(i + 1 < text.size() ? text[i + 1] : 0);
    const bool lays_out = byte == '\n' || byte == '\t' || (byte == '\r' && next == '\n');
    if (byte == 0xC2 && next >= 0x80 && next < 0xA0) {  // a C1 control
      shown += fmt::format("\\x{:02x}", next);
      ++i;
    } else if ((byte < ' ' && !lays_out) || byte == 0x7F) {
      shown += fmt::format("\\x{:02x}", byte);
    } else {
      shown += text[i];
    }
  }
  return shown;
}

}  // namespace

void emit(std::string_view given) {
  static const bool on_terminal = reaches_terminal(STDOUT_FILENO);
  const std::string text = on_terminal ? with_controls_escaped(given) : std::string(given);
  flush_log();  // the two streams may share a terminal or a file
  if (!write_all(STDOUT_FILENO, text)) {
    fail(ErrorKind::kSystem, "cannot write to standard output: {}", errno_text());
  }
}

Console::Console(std::string origin)
    : origin_(std::move(origin)), terminal_(origin_.empty() && reaches_terminal(STDERR_FILENO)) {}

void Console::log(LogLevel level, std::string_view line, const LogFields& fields) {
  if (level < level_) return;
  const std::lock_guard lock(mutex_);
  // Several parts of the program may hear of one fault.
  if (level == LogLevel::kError && std::exchange(last_error_, line) == line) return;
  const bool named = origin_.empty() ||
                     (level == LogLevel::kError && line.find(origin_) != std::string_view::npos);
  write_log(level, (named ? "" : origin_ + ": ") + with_controls_escaped(line), fields);
}

void Console::forget_last_error() {
  const std::lock_guard lock(mutex_);
  last_error_.clear();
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
  const bool draws = terminal_ && log_format() != LogFormat::kJson;
  const bool due = now - last_shown_ >= Seconds(draws ? 0.1 : 5);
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
  if (!draws) return log(LogLevel::kInfo, task_ + ": " + figures);

  const size_t filled =
      progress.total_bytes == 0 ? 0 : kBarWidth * progress.done_bytes / progress.total_bytes;
  write_status(fmt::format("{} [{:<{}}] {}", task_, std::string(filled, '#'), kBarWidth, figures));
}

Reporter Console::reporter() {
  return {[this](LogLevel level, std::string_view line) { log(level, line); },
          [this](const Progress& update) { progress(update); }};
}

}  // namespace tandem::cli
