#pragma once

// The process's stderr. A thread of spdlog's writes it, so that a reader that has stopped holds up
// no step and no client. Lines that then find no room are dropped and counted.

#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "tandem/events.hpp"

namespace tandem::cli {

enum class LogFormat { kText, kStampedText, kJson };
void set_log_format(LogFormat format);
LogFormat log_format();

/// Keys that a JSON line has beside its message.
using LogFields = std::vector<std::pair<const char*, std::variant<std::string, int64_t, double>>>;

void write_log(LogLevel level, std::string_view line, const LogFields& fields = {});
/// Passes on what another process has logged.
void relay_log(std::string_view text);
/// Draws over the last line, until the next one of either kind.
void write_status(std::string_view line);
/// Waits until all is written, or briefly if nothing is being read.
void flush_log();

}  // namespace tandem::cli
