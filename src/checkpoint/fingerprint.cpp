#include "checkpoint/fingerprint.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <string_view>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/safetensors.hpp"
#include "util/files.hpp"

namespace tandem {
namespace {

constexpr int64_t kSampleBytes = 4096;
/// A tensor of up to this many samples is read whole, as every norm and bias is.
constexpr int64_t kMostSamples = 16;
constexpr int64_t kLeastSamples = 2;
/// Shared between all tensors. On network storage each is a round trip, though they overlap.
constexpr int64_t kSamples = 1024;

/// FNV-1a, which unlike std::hash is the same under every compiler.
struct Hash {
  Hash& add(std::string_view bytes) {
    for (const char byte : bytes)
      value = (value ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
    return *this;
  }

  uint64_t value = 0xCBF29CE484222325;
};

std::vector<Range> samples_of(const std::vector<StoredTensor>& tensors, int64_t budget) {
  const int64_t count =
      std::clamp(budget / std::max<int64_t>(std::ssize(tensors), 1), kLeastSamples, kMostSamples);
  std::vector<Range> samples;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.bytes.size() <= kMostSamples * kSampleBytes) {
      if (!tensor.bytes.empty()) samples.push_back(tensor.bytes);
      continue;
    }
    // From the first bytes to the last, where added tokens' embeddings are.
    for (int64_t index = 0; index < count; ++index) {
      const int64_t begin =
          tensor.bytes.begin + (tensor.bytes.size() - kSampleBytes) * index / (count - 1);
      samples.push_back({begin, begin + kSampleBytes});
    }
  }
  return samples;
}

std::string fingerprint_file(const WeightFile& file, int64_t budget, ProgressTracker* tracker) {
  const std::vector<StoredTensor> tensors = read_safetensors_header(file);
  const std::vector<Range> samples = samples_of(tensors, budget);
  for (const Range sample : samples) file.prefetch(sample);
  Hash header;
  for (const StoredTensor& tensor : tensors) {
    header.add(tensor.name).add(tensor.dtype).add(format_shape(tensor.shape));
  }
  Hash data;
  std::string bytes;
  for (const Range sample : samples) {
    bytes.resize(sample.size());
    file.copy(sample, bytes.data());
    data.add(bytes);
    note_progress(tracker);
  }
  return fmt::format("{} tensors, header {:016x}, data {:016x}", tensors.size(), header.value,
                     data.value);
}

}  // namespace

std::vector<std::string> fingerprint_weights(std::span<const std::filesystem::path> files,
                                             ProgressTracker* tracker) {
  std::vector<std::string> fingerprints;
  for (const std::filesystem::path& path : files) {
    fingerprints.push_back(
        fingerprint_file(WeightFile(path), kSamples / std::ssize(files), tracker));
  }
  return fingerprints;
}

std::string fingerprint_config(const std::filesystem::path& file) {
  std::string text = read_text_file(file);
  std::erase_if(text, [](char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; });
  return fmt::format("text {:016x}", Hash().add(text).value);
}

std::string fingerprint_model(const std::filesystem::path& folder, bool with_weights,
                              std::string_view options) {
  Hash all = Hash().add(fingerprint_config(folder / "config.json"));
  if (!options.empty()) all.add(options);
  if (with_weights) {
    for (const std::string& file : fingerprint_weights(open_checkpoint(folder)->files())) {
      all.add(file);
    }
  }
  return fmt::format("{:016x}", all.value);
}

}  // namespace tandem
