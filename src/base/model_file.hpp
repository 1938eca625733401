#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

// A model's folder may come from anywhere, so its files are bounded: see docs/limits.md.

namespace tandem {

inline constexpr int kMaxJsonNesting = 128;
inline constexpr size_t kMaxSettingsBytes = size_t{16} << 20;  // config.json and the like
inline constexpr size_t kMaxTableBytes = size_t{128} << 20;    // the index, a vocabulary, merges

/// As read_text_file, but refuses unread a pipe, a device, or a file of over `max_bytes`.
std::string read_model_file(const std::filesystem::path& path, size_t max_bytes);

}  // namespace tandem
