#include "launcher/log.hpp"

#include <fmt/chrono.h>
#include <spdlog/async.h>
#include <spdlog/details/null_mutex.h>
#include <spdlog/sinks/base_sink.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "util/descriptor.hpp"
#include "util/poll.hpp"

namespace tandem::cli {
namespace {

constexpr size_t kQueuedLines = 1024;
constexpr Seconds kFlushPatience{1};
constexpr auto kStatusLevel = spdlog::level::trace;

std::atomic<LogFormat> current_format = LogFormat::kText;

std::string time_stamp() {
  using namespace std::chrono;
  const auto now = system_clock::now();
  return fmt::format("{:%FT%T}.{:03}Z", fmt::gmtime(system_clock::to_time_t(now)),
                     duration_cast<milliseconds>(now.time_since_epoch()).count() % 1000);
}

std::string formatted(LogLevel level, std::string_view line, const LogFields& fields = {}) {
  constexpr const char* kLevelNames[] = {"debug", "info", "warning", "error"};
  const char* name = kLevelNames[static_cast<int>(level)];
  if (current_format != LogFormat::kJson) {
    return fmt::format("{}tandem: {}{}\n",
                       current_format == LogFormat::kStampedText ? time_stamp() + " " : "",
                       level == LogLevel::kInfo ? "" : fmt::format("{}: ", name), line);
  }
  nlohmann::ordered_json entry = {{"time", time_stamp()}, {"level", name}, {"message", line}};
  for (const auto& field : fields) {
    std::visit([&](const auto& value) { entry[field.first] = value; }, field.second);
  }
  return entry.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace) + "\n";
}

class Log final : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 public:
  /// Never destroyed, as its thread may be stuck in a write.
  static Log& get() {
    static Log& log = *new Log;
    return log;
  }

  void post(spdlog::level::level_enum level, std::string_view line) {
    ++posted_;
    logger_->log(level, "{}", line);
  }

  void drain() {
    const auto done = [this] { return written_ + queue_->overrun_counter() >= posted_; };
    while (written_ != stuck_at_) {
      const size_t before = written_;
      if (poll_until(done, {}, kFlushPatience)) return;
      if (written_ == before) stuck_at_ = before;
    }
  }

 private:
  Log() {
    // Signals are for the threads that expect them, and a closed log is no reason to end.
    sigset_t all;
    sigset_t usual;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &usual);
    queue_ = std::make_shared<spdlog::details::thread_pool>(kQueuedLines, 1);
    pthread_sigmask(SIG_SETMASK, &usual, nullptr);
    logger_ = std::make_shared<spdlog::async_logger>("tandem", spdlog::sink_ptr(this), queue_,
                                                     spdlog::async_overflow_policy::overrun_oldest);
    logger_->set_level(kStatusLevel);
  }

  void sink_it_(const spdlog::details::log_msg& message) override {
    const bool status = message.level == kStatusLevel;
    std::string text = std::exchange(status_shown_, status) || status ? "\r\x1b[K" : "";
    if (const size_t dropped = queue_->overrun_counter(); dropped > reported_) {
      text += formatted(
          LogLevel::kWarning,
          fmt::format("{} lines were dropped, as stderr was not being read", dropped - reported_));
      reported_ = dropped;
    }
    if (status) {
      // Wrapping is off while it is drawn, as a wrapped line could not be erased.
      text += fmt::format("\x1b[?7l{}\x1b[?7h", message.payload);
    } else {
      text.append(message.payload.begin(), message.payload.end());
    }
    write_all(STDERR_FILENO, text);
    ++written_;
  }
  void flush_() override {}

  std::shared_ptr<spdlog::details::thread_pool> queue_;
  std::shared_ptr<spdlog::async_logger> logger_;
  std::atomic<size_t> posted_ = 0;
  std::atomic<size_t> written_ = 0;
  std::atomic<size_t> stuck_at_ = SIZE_MAX;
  size_t reported_ = 0;
  bool status_shown_ = false;
};

}  // namespace

void set_log_format(LogFormat format) { current_format = format; }
LogFormat log_format() { return current_format; }

void write_log(LogLevel level, std::string_view line, const LogFields& fields) {
  relay_log(formatted(level, line, fields));
}

void relay_log(std::string_view text) { Log::get().post(spdlog::level::info, text); }
void write_status(std::string_view line) { Log::get().post(kStatusLevel, line); }
void flush_log() { Log::get().drain(); }

}  // namespace tandem::cli
