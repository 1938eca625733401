#include "checkpoint/fingerprint.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <string_view>

#include "base/text_file.hpp"
#include "checkpoint/weight_file.hpp"

namespace tandem {
namespace {

constexpr int64_t kSampleBytes = 4096;
/// In all files together. On network storage each is a round trip, though they overlap.
constexpr int64_t kSamples = 256;
constexpr int64_t kLeastSamples = 3;

/// FNV-1a, which unlike std::hash is the same under every compiler.
uint32_t hash_of(std::string_view bytes) {
  uint32_t hash = 2166136261;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 16777619;
  return hash;
}

std::vector<Range> samples_of(int64_t file_bytes, int64_t count) {
  if (file_bytes <= count * kSampleBytes) return {{0, file_bytes}};
  std::vector<Range> samples;
  for (int64_t index = 1; index <= count; ++index) {
    const int64_t end = file_bytes / count * index;
    samples.push_back({end - kSampleBytes, end});
  }
  return samples;
}

Range header_of(const WeightFile& file) {
  uint64_t length = 0;
  file.copy({0, sizeof length}, &length);
  return {0, static_cast<int64_t>(std::min<uint64_t>(length + sizeof length, file.stamp().size))};
}

}  // namespace

std::vector<std::string> fingerprint_weights(std::span<const std::filesystem::path> files) {
  const int64_t count = std::max(kSamples / std::max<int64_t>(std::ssize(files), 1), kLeastSamples);
  for (const std::filesystem::path& path : files) {
    const WeightFile file(path);
    for (const Range sample : samples_of(file.stamp().size, count)) file.prefetch(sample);
  }
  std::vector<std::string> fingerprints;
  for (const std::filesystem::path& path : files) {
    const WeightFile file(path);
    const auto hash = [&](const std::vector<Range>& ranges) {
      std::string bytes;
      for (const Range range : ranges) {
        bytes.resize(bytes.size() + range.size());
        file.copy(range, bytes.data() + bytes.size() - range.size());
      }
      return hash_of(bytes);
    };
    const int64_t size = file.stamp().size;
    fingerprints.push_back(fmt::format("{} bytes, header {:08x}, data {:08x}", size,
                                       hash({header_of(file)}), hash(samples_of(size, count))));
  }
  return fingerprints;
}

std::string fingerprint_config(const std::filesystem::path& file) {
  std::string text = read_text_file(file);
  std::erase_if(text, [](char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; });
  return fmt::format("text {:08x}", hash_of(text));
}

}  // namespace tandem
