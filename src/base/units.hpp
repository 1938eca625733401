#pragma once

#include <cstdint>
#include <string>

namespace tandem {

inline constexpr uint64_t kMiB = uint64_t{1} << 20;

/// Such as "942 MiB" or "14.2 GiB".
std::string format_bytes(uint64_t bytes);

}  // namespace tandem
