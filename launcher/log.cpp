#include "launcher/log.hpp"

#include <spdlog/async.h>
#include <spdlog/details/null_mutex.h>
#include <spdlog/sinks/base_sink.h>

#include <csignal>

#include "util/descriptor.hpp"
#include "util/poll.hpp"

namespace tandem::cli {
namespace {

constexpr size_t kQueuedLines = 1024;
constexpr Seconds kFlushPatience{1};
constexpr auto kStatusLevel = spdlog::level::trace;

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
      text += fmt::format("tandem: warning: {} lines were dropped, as stderr was not being read\n",
                          dropped - reported_);
      reported_ = dropped;
    }
    if (status) {
      // Wrapping is off while it is drawn, as a wrapped line could not be erased.
      text += fmt::format("\x1b[?7l{}\x1b[?7h", message.payload);
    } else if (message.level == spdlog::level::info) {
      text += fmt::format("tandem: {}\n", message.payload);
    } else {
      text += fmt::format("tandem: {}: {}\n", to_string_view(message.level), message.payload);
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

void write_log(LogLevel level, std::string_view line) {
  using namespace spdlog::level;
  constexpr level_enum kLevels[] = {debug, info, warn, err};
  Log::get().post(kLevels[static_cast<int>(level)], line);
}

void write_status(std::string_view line) { Log::get().post(kStatusLevel, line); }
void flush_log() { Log::get().drain(); }

}  // namespace tandem::cli
