#pragma once

// The process's stderr. A thread of spdlog's writes it, so that a reader that has stopped holds up
// no step and no client. Lines that then find no room are dropped and counted.

#include <string_view>

#include "tandem/events.hpp"

namespace tandem::cli {

void write_log(LogLevel level, std::string_view line);
/// Draws over the last line, until the next one of either kind.
void write_status(std::string_view line);
/// Waits until all is written, or briefly if nothing is being read.
void flush_log();

}  // namespace tandem::cli
