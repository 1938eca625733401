#include "base/units.hpp"

#include <fmt/format.h>

namespace tandem {

std::string format_bytes(uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  double value = static_cast<double>(bytes) / 1024;
  const char* prefix = "KMGTPE";
  // The limits allow for rounding, which would otherwise give "1024 KiB" and "100.0 MiB".
  for (; value >= 1023.5; ++prefix) value /= 1024;
  return fmt::format("{:.{}f} {}iB", value, value < 99.95 ? 1 : 0, *prefix);
}

}  // namespace tandem
