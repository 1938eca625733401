#include "base/units.hpp"

#include <fmt/core.h>

namespace tandem {

std::string format_bytes(uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  double value = static_cast<double>(bytes) / 1024;
  const char* prefix = "KMGTPE";
  for (; value >= 1024; ++prefix) value /= 1024;
  return fmt::format("{:.{}f} {}iB", value, value < 100 ? 1 : 0, *prefix);
}

}  // namespace tandem
