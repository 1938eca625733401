#pragma once

#include <fmt/format.h>

#include <string>
#include <utility>

namespace tandem::emulator {

void print_finding(const std::string& message);
[[noreturn]] void abort_with(const std::string& message);

/// Ends the process for a mistake that hardware would report late or never.
template <typename... Args>
[[noreturn]] void fault(fmt::format_string<Args...> format, Args&&... args) {
  abort_with(fmt::format(format, std::forward<Args>(args)...));
}

/// Explains a mistake for which the real library returns only `status`, and returns that.
template <typename Status, typename... Args>
Status reject(Status status, fmt::format_string<Args...> format, Args&&... args) {
  print_finding(fmt::format(format, std::forward<Args>(args)...));
  return status;
}

/// The function and source line of an instruction, as far as addr2line can tell. Slow.
std::string source_of(const void* instruction);

}  // namespace tandem::emulator
