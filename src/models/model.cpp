#include "models/model.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "base/error.hpp"

namespace tandem {
namespace {

struct Family {
  std::string_view model_type;
  std::string_view architecture;
  ModelSpec (*read)(const Config&, const std::string&);
};

constexpr Family kFamilies[] = {{"qwen2", "Qwen2ForCausalLM", read_qwen_spec},
                                {"qwen3", "Qwen3ForCausalLM", read_qwen_spec},
                                {"qwen3_moe", "Qwen3MoeForCausalLM", read_qwen_spec},
                                {"llama", "LlamaForCausalLM", read_qwen_spec},
                                {"deepseek_v2", "DeepseekV2ForCausalLM", read_deepseek_spec},
                                {"deepseek_v3", "DeepseekV3ForCausalLM", read_deepseek_spec}};

const Family& family_of(const Config& config) {
  const std::string type = config.text("model_type").value_or("");
  const std::vector<std::string> architectures = config.texts("architectures");
  const std::string architecture = architectures.empty() ? "" : architectures.front();
  std::string supported;
  for (const Family& family : kFamilies) {
    if ((type.empty() || type == family.model_type) &&
        (architecture.empty() ? !type.empty() : architecture == family.architecture)) {
      return family;
    }
    supported += fmt::format("{}{}", supported.empty() ? "" : ", ", family.architecture);
  }
  refuse("{}: model_type \"{}\"{} is not supported; use one of {}", config.file(), type,
         architecture.empty() ? "" : " with architecture " + architecture, supported);
}

ScaleBlock read_scale_block(const Config& config) {
  // MLX writes its settings under the second key.
  std::optional<Config> scheme = config.object("quantization_config");
  if (!scheme) scheme = config.object("quantization");
  if (!scheme) return {};
  const auto unsupported = [&](const std::string& name) {
    refuse(
        "{}: {} quantisation is not supported; use the model's bfloat16 or float16 checkpoint, or "
        "one in FP8 e4m3 with 128x128 blocks",
        config.file(), name);
  };
  const std::string method = scheme->text("quant_method").value_or("this");
  if (method != "fp8") unsupported(method);
  const std::string format = scheme->text("fmt").value_or("e4m3");
  if (format != "e4m3") unsupported("fp8 " + format);
  const std::vector<int64_t> block = scheme->integers("weight_block_size");
  if (block.empty()) unsupported("per-tensor fp8 (no weight_block_size)");
  const auto fits = [](int64_t side) {
    return side <= 128 && std::has_single_bit<uint64_t>(side) && side > 0;
  };
  if (block.size() != 2 || !std::ranges::all_of(block, fits)) {
    unsupported(fmt::format("fp8 weight_block_size [{}]", fmt::join(block, ", ")));
  }
  return {block[0], block[1]};
}

}  // namespace

DType declared_type(const Config& config) {
  const auto name = config.text("dtype").value_or(config.text("torch_dtype").value_or(""));
  for (const DType type : {DType::kFloat32, DType::kFloat16}) {
    if (name == name_of(type)) return type;
  }
  return DType::kBFloat16;
}

ModelSpec read_model_spec(const Config& config) {
  const Family& family = family_of(config);
  const ScaleBlock block = read_scale_block(config);
  ModelSpec spec = family.read(config, std::string(family.model_type));
  spec.shape.scale_block = block;
  return spec;
}

}  // namespace tandem
