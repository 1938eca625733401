#include "util/strings.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace tandem {

std::string_view trimmed(std::string_view text) {
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  return text;
}

std::string lower_case(std::string text) {
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return text;
}

std::vector<std::string> entries_of(std::string_view list, char separator) {
  std::vector<std::string> entries;
  while (!list.empty()) {
    const std::string_view entry = list.substr(0, list.find(separator));
    if (!entry.empty()) entries.emplace_back(entry);
    list.remove_prefix(std::min(entry.size() + 1, list.size()));
  }
  return entries;
}

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string_view json_problem(std::string_view message) {
  message.remove_prefix(message.find(' ') + 1);
  return message.substr(0, std::min(message.find("; last read"), message.find(" parsing '")));
}

std::string format_bytes(uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  double value = static_cast<double>(bytes) / 1024;
  const char* prefix = "KMGTPE";
  // The limits allow for rounding, which would otherwise give "1024 KiB" and "100.0 MiB".
  for (; value >= 1023.5; ++prefix) value /= 1024;
  return fmt::format("{:.{}f} {}iB", value, value < 99.95 ? 1 : 0, *prefix);
}

}  // namespace tandem
