#include "checkpoint/safetensors.hpp"

#include <fmt/ranges.h>
#include <simdjson.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <cstring>
#include <tuple>
#include <unordered_set>

#include "checkpoint/placeholder.hpp"
#include "core/error.hpp"
#include "util/files.hpp"

namespace tandem {
namespace {

namespace fs = std::filesystem;
namespace dom = simdjson::dom;

static_assert(std::endian::native == std::endian::little, "safetensors data is little-endian");

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the reference reader's limit

/// Nothing for a type newer than this table, which is no reason to refuse the rest of a file.
std::optional<int> bits_of(std::string_view dtype) {
  constexpr std::pair<std::string_view, int> kBits[] = {
      {"BF16", 16}, {"F16", 16}, {"F32", 32}, {"F64", 64}, {"C64", 64},
      {"BOOL", 8},  {"U8", 8},   {"I8", 8},   {"U16", 16}, {"I16", 16},
      {"U32", 32},  {"I32", 32}, {"U64", 64}, {"I64", 64}, {"F4", 4}};
  for (const auto& [name, bits] : kBits) {
    if (name == dtype) return bits;
  }
  if (dtype.starts_with("F8_")) return 8;
  if (dtype.starts_with("F6_")) return 6;
  return std::nullopt;
}

template <typename... Args>
[[noreturn]] void refuse_damaged(const fs::path& path, fmt::format_string<Args...> cause,
                                 Args&&... args) {
  refuse("{} is damaged: {}; delete it and download it again", path.string(),
         fmt::format(cause, std::forward<Args>(args)...));
}

void refuse_other_formats(const fs::path& path, std::string_view start) {
  // A header's length can begin with any bytes, but the header itself begins with a brace.
  if (start.size() > kLengthBytes && start[kLengthBytes] == '{') return;
  refuse_placeholder(path, start);
  if (start.starts_with("GGUF") || start.starts_with("PK\x03\x04")) {
    refuse("{} is a {} file under another name; use the model's safetensors weights", path.string(),
           start.front() == 'G' ? "GGUF" : "PyTorch or zip");
  }
}

simdjson::padded_string read_header_text(const WeightFile& file, int64_t file_bytes) {
  std::string start(std::min<int64_t>(file_bytes, 64), '\0');
  file.copy({0, std::ssize(start)}, start.data());
  refuse_other_formats(file.path(), start);
  if (file_bytes < kLengthBytes) {
    refuse_damaged(file.path(), "it is truncated to {} bytes", file_bytes);
  }
  uint64_t length = 0;
  std::memcpy(&length, start.data(), sizeof length);
  if (length > kMaxHeaderBytes) {
    refuse_damaged(file.path(), "it claims a header of {} bytes, and safetensors allows {}", length,
                   kMaxHeaderBytes);
  }
  const Range header{kLengthBytes, kLengthBytes + static_cast<int64_t>(length)};
  if (header.end > file_bytes) {
    refuse_damaged(file.path(), "it is truncated to {} bytes, inside a header of {}", file_bytes,
                   length);
  }
  if (header.empty()) refuse_damaged(file.path(), "it begins with zeros in place of a header");
  simdjson::padded_string text(length);
  file.copy(header, text.data());
  return text;
}

/// Holds an error if `text` is not JSON. The result lives in `parser`.
template <typename Text>
simdjson::simdjson_result<dom::element> parse(dom::parser& parser, const Text& text,
                                              const fs::path& path) {
  if (parser.allocate(text.size(), kMaxJsonNesting + 1) != simdjson::SUCCESS) {
    fail(ErrorKind::kSystem, "there is no memory to read {}; free some", path.string());
  }
  const auto root = parser.parse(text);
  if (root.error() == simdjson::DEPTH_ERROR) {
    refuse_damaged(path, "its JSON is nested more than {} levels deep", kMaxJsonNesting);
  }
  return root;
}

/// Nothing unless `value` is a list of integers from 0 to 2^63 - 1.
std::optional<std::vector<int64_t>> counts_in(simdjson::simdjson_result<dom::element> value) {
  dom::array list;
  if (value.get(list) != simdjson::SUCCESS) return std::nullopt;
  std::vector<int64_t> counts;
  counts.reserve(list.size());
  for (const dom::element item : list) {
    int64_t count = 0;
    if (item.get(count) != simdjson::SUCCESS || count < 0) return std::nullopt;
    counts.push_back(count);
  }
  return counts;
}

void check_length(const fs::path& path, const StoredTensor& tensor) {
  const std::optional<int> element_bits = bits_of(tensor.dtype);
  if (!element_bits) return;
  int64_t bits = *element_bits;
  bool overflow = false;
  for (const int64_t extent : tensor.shape) overflow |= __builtin_mul_overflow(bits, extent, &bits);
  if (overflow || bits % 8 != 0 || bits / 8 != tensor.bytes.size()) {
    refuse_damaged(path, "tensor \"{}\" has {} bytes, which does not fit {} of shape {}",
                   tensor.name, tensor.bytes.size(), tensor.dtype, format_shape(tensor.shape));
  }
}

StoredTensor parse_tensor(const fs::path& path, std::string_view name, dom::element entry,
                          int64_t data_start) {
  std::string_view dtype;
  if (entry["dtype"].get(dtype) != simdjson::SUCCESS) {
    refuse_damaged(path, "tensor \"{}\" has no valid dtype", name);
  }
  auto shape = counts_in(entry["shape"]);
  if (!shape) refuse_damaged(path, "tensor \"{}\" has no valid shape", name);
  const auto offsets = counts_in(entry["data_offsets"]);
  Range bytes;
  if (!offsets || offsets->size() != 2 || offsets->front() > offsets->back() ||
      __builtin_add_overflow(data_start, offsets->back(), &bytes.end)) {
    refuse_damaged(path, "tensor \"{}\" has no valid data_offsets", name);
  }
  bytes.begin = data_start + offsets->front();
  StoredTensor tensor{std::string(name), std::string(dtype), std::move(*shape), bytes};
  check_length(path, tensor);
  return tensor;
}

void check_coverage(const fs::path& path, const std::vector<StoredTensor>& sorted, Range data) {
  int64_t end = data.begin;
  for (const StoredTensor& tensor : sorted) {
    if (tensor.bytes.begin != end) {
      refuse_damaged(path, "tensor \"{}\" {}", tensor.name,
                     tensor.bytes.begin < end ? "overlaps another" : "follows a gap");
    }
    end = tensor.bytes.end;
  }
  if (end != data.end) {
    refuse_damaged(path, "it is {}, with {} bytes where its header describes {}",
                   end > data.end ? "truncated" : "too long", data.end, end);
  }
}

bool stays_inside_folder(std::string_view name) {
  if (name.empty() || name.size() >= PATH_MAX || name.front() == '/' ||
      name.find('\0') != std::string_view::npos) {
    return false;
  }
  const fs::path path(name);
  return std::find(path.begin(), path.end(), "..") == path.end();
}

}  // namespace

std::optional<DType> StoredTensor::type() const {
  if (dtype == "BF16") return DType::kBFloat16;
  if (dtype == "F16") return DType::kFloat16;
  if (dtype == "F32") return DType::kFloat32;
  if (dtype == "F8_E4M3") return DType::kFloat8;
  if (dtype == "U8") return DType::kUInt8;
  if (dtype == "I8") return DType::kInt8;
  if (dtype == "I32") return DType::kInt32;
  return std::nullopt;
}

std::vector<StoredTensor> read_safetensors_header(const WeightFile& file) {
  const int64_t file_bytes = file.stamp().size;
  const simdjson::padded_string text = read_header_text(file, file_bytes);
  const Range data{kLengthBytes + static_cast<int64_t>(text.size()), file_bytes};
  dom::parser parser;
  dom::object header;
  if (parse(parser, text, file.path()).get(header) != simdjson::SUCCESS) {
    refuse_damaged(file.path(), "its header is not a valid JSON object");
  }
  std::vector<StoredTensor> tensors;
  std::unordered_set<std::string_view> names;
  for (const dom::key_value_pair entry : header) {
    if (!names.insert(entry.key).second) {
      refuse_damaged(file.path(), "its header lists \"{}\" twice", entry.key);
    }
    if (entry.key == "__metadata__") continue;
    tensors.push_back(parse_tensor(file.path(), entry.key, entry.value, data.begin));
  }
  std::sort(tensors.begin(), tensors.end(), [](const StoredTensor& a, const StoredTensor& b) {
    return std::tie(a.bytes.begin, a.bytes.end) < std::tie(b.bytes.begin, b.bytes.end);
  });
  check_coverage(file.path(), tensors, data);
  return tensors;
}

ShardIndex read_shard_index(const fs::path& path) {
  const WeightFile must_be_a_regular_file(path);
  const std::string text = read_model_file(path, kMaxTableBytes);
  refuse_placeholder(path, text);
  dom::parser parser;
  dom::element root;
  if (parse(parser, text, path).get(root) != simdjson::SUCCESS) {
    refuse_damaged(path, "it is not valid JSON");
  }
  dom::object weight_map;
  if (root["weight_map"].get(weight_map) != simdjson::SUCCESS || weight_map.size() == 0) {
    refuse_damaged(path, "it has no \"weight_map\" from tensors to files");
  }
  ShardIndex index;
  index.file_of.reserve(weight_map.size());
  std::unordered_map<std::string_view, size_t> numbers;
  std::unordered_map<std::string, size_t> plain_numbers;  // so that "a" and "./a" are read once
  for (const dom::key_value_pair entry : weight_map) {
    std::string_view file;
    if (entry.value.get(file) != simdjson::SUCCESS) {
      refuse_damaged(path, "it gives no file name for tensor \"{}\"", entry.key);
    }
    const auto [number, is_new] = numbers.try_emplace(file);
    if (is_new) {
      if (!stays_inside_folder(file)) {
        refuse(
            "{} puts tensor \"{}\" in \"{}\", which is not a file inside the model's folder; "
            "name each shard relative to the index",
            path.string(), entry.key, file);
      }
      const auto [plain, is_new_file] =
          plain_numbers.try_emplace(fs::path(file).lexically_normal(), index.files.size());
      if (is_new_file) index.files.push_back(plain->first);
      number->second = plain->second;
    }
    index.file_of[std::string(entry.key)] = number->second;
  }
  return index;
}

std::string format_shape(std::span<const int64_t> shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

}  // namespace tandem
