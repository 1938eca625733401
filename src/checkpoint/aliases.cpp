#include "checkpoint/aliases.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

namespace tandem {
namespace {

constexpr int64_t kMostFusedExperts = 4096;
constexpr std::string_view kScaleSuffix = "_scale_inv";

/// Scales part where the gate's rows end only if that is between two of their blocks.
bool scales_split_evenly(const StoredTensor& scales, const std::vector<StoredTensor>& all) {
  const std::string name = scales.name.substr(0, scales.name.size() - kScaleSuffix.size());
  const auto weight = std::ranges::find(all, name, &StoredTensor::name);
  return weight == all.end() ||
         (weight->shape.size() == 3 && weight->shape[1] % scales.shape[1] == 0 &&
          std::has_single_bit(static_cast<uint64_t>(weight->shape[1] / scales.shape[1])));
}

/// `fused` is [experts, the rows of each of `parts` in turn, columns].
void add_experts(const StoredTensor& fused, std::string_view module,
                 const std::vector<std::string_view>& parts, std::vector<StoredTensor>& added) {
  const auto count = std::ssize(parts);
  if (fused.shape[1] % count != 0) return;
  const int64_t bytes = fused.bytes.size() / (fused.shape[0] * count);
  for (int64_t index = 0; index < fused.shape[0] * count; ++index) {
    const int64_t begin = fused.bytes.begin + index * bytes;
    added.push_back({fmt::format("{}{}.{}.weight{}", module, index / count, parts[index % count],
                                 fused.name.ends_with(kScaleSuffix) ? kScaleSuffix : ""),
                     fused.dtype,
                     {fused.shape[1] / count, fused.shape[2]},
                     {begin, begin + bytes}});
  }
}

}  // namespace

std::string without_language_model(std::string name) {
  constexpr std::string_view kModule = "language_model.";
  for (size_t at = name.find(kModule); at != name.npos; at = name.find(kModule, at)) {
    name.erase(at, kModule.size());
  }
  return name;
}

void add_published_names(std::vector<StoredTensor>& tensors) {
  std::vector<StoredTensor> added;
  for (StoredTensor& tensor : tensors) {
    tensor.name = without_language_model(std::move(tensor.name));
    for (const char* module : {"embed_tokens.", "layers.", "norm."}) {
      if (tensor.name.starts_with(module)) tensor.name.insert(0, "model.");
    }
  }
  for (const StoredTensor& tensor : tensors) {
    if (tensor.shape.size() != 3 || tensor.bytes.empty() || tensor.shape[0] > kMostFusedExperts) {
      continue;
    }
    const std::string module = tensor.name.substr(0, tensor.name.rfind('.') + 1);
    const std::string part = tensor.name.substr(module.size());
    if (part == "down_proj" || part == "down_proj_scale_inv") {
      add_experts(tensor, module, {"down_proj"}, added);
    } else if (part == "gate_up_proj" ||
               (part == "gate_up_proj_scale_inv" && scales_split_evenly(tensor, tensors))) {
      add_experts(tensor, module, {"gate_proj", "up_proj"}, added);
    }
  }
  std::ranges::move(added, std::back_inserter(tensors));
}

}  // namespace tandem
