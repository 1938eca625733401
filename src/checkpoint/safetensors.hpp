#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "checkpoint/weight_file.hpp"
#include "core/dtype.hpp"

namespace tandem {

inline constexpr const char* kSingleWeightsFile = "model.safetensors";
inline constexpr const char* kShardIndexFile = "model.safetensors.index.json";

struct StoredTensor {
  std::string name;
  std::string dtype;  // as the format spells it, such as "BF16"
  std::vector<int64_t> shape;
  Range bytes;  // counted from the start of the file

  /// Nothing for a type that Tandem does not run.
  std::optional<DType> type() const;
};

/// The tensors of a safetensors file, in the order of their data. Refuses a file whose header does
/// not account for every byte exactly.
std::vector<StoredTensor> read_safetensors_header(const WeightFile& file);

struct ShardIndex {
  std::vector<std::string> files;                   // relative to the index, and never above it
  std::unordered_map<std::string, size_t> file_of;  // from a tensor's name into `files`
};

ShardIndex read_shard_index(const std::filesystem::path& path);

/// Such as "[896, 4864]".
std::string format_shape(std::span<const int64_t> shape);

}  // namespace tandem
