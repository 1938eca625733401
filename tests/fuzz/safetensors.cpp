// An input is read as a shard index and as a weights file. One that begins with a brace is a header
// and then its data, and is given the header's length, which mutations would rarely keep right.

#include "checkpoint/safetensors.hpp"

#include <cstdint>
#include <string>

#include "tests/fuzz/target.hpp"

namespace tandem::fuzz {
namespace {

std::string with_length(std::string_view input) {
  const auto [header, data] = two_parts(input, "");
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length)
      .append(header)
      .append(data);
}

void read_weights(std::string_view bytes) {
  const WeightFile file(as_file(kSingleWeightsFile, bytes));
  int64_t end = sizeof(uint64_t);
  for (const StoredTensor& tensor : read_safetensors_header(file)) {
    require(end <= tensor.bytes.begin && tensor.bytes.size() >= 0, "tensors do not overlap");
    end = tensor.bytes.end;
    require(end <= std::ssize(bytes), "a tensor lies inside its file");
    if (!tensor.type()) continue;
    uint64_t size = size_of(*tensor.type());
    for (const int64_t extent : tensor.shape) size *= extent;
    require(size == static_cast<uint64_t>(tensor.bytes.size()), "a tensor's shape fits its bytes");
  }
}

void read_index(std::string_view text) {
  const ShardIndex index = read_shard_index(as_file(kShardIndexFile, text));
  for (const std::string& name : index.files) {
    const std::filesystem::path path = std::filesystem::path("/model") / name.c_str();
    require(path.lexically_normal().native().starts_with("/model/"), "a shard is in the folder");
  }
  for (const auto& entry : index.file_of) {
    require(entry.second < index.files.size(), "a tensor's shard is listed");
  }
}

}  // namespace

bool accepts(std::string_view input) {
  return passes([&] { read_weights(input.starts_with('{') ? with_length(input) : input); }) ||
         passes([&] { read_index(input); });
}

}  // namespace tandem::fuzz
