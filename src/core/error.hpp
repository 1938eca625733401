#pragma once

#include <fmt/format.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "tandem/error.hpp"

namespace tandem {

template <typename... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::format(format, std::forward<Args>(args)...));
}

/// Rejects the user's input. Messages read "what is wrong, and where; what to do".
template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorKind::kInput, format, std::forward<Args>(args)...);
}

inline std::string errno_text(int code = errno) { return std::generic_category().message(code); }

}  // namespace tandem
