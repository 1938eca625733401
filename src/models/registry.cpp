#include "models/model.hpp"

#include "core/error.hpp"

namespace tandem {

/// Each is in the file of its family, and is given the model type.
using SpecReader = ModelSpec(const Config&, const std::string&);
SpecReader read_qwen_spec, read_qwen3_5_spec, read_deepseek_spec;

namespace {

struct Family {
  std::string_view model_type;
  std::string_view architecture;
  SpecReader* read;
};

constexpr Family kFamilies[] = {
    {"qwen2", "Qwen2ForCausalLM", read_qwen_spec},
    {"qwen3", "Qwen3ForCausalLM", read_qwen_spec},
    {"qwen3_moe", "Qwen3MoeForCausalLM", read_qwen_spec},
    {"qwen3_next", "Qwen3NextForCausalLM", read_qwen3_5_spec},
    {"qwen3_5", "Qwen3_5ForConditionalGeneration", read_qwen3_5_spec},
    {"qwen3_5_text", "Qwen3_5ForCausalLM", read_qwen3_5_spec},
    {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", read_qwen3_5_spec},
    {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", read_qwen3_5_spec},
    {"llama", "LlamaForCausalLM", read_qwen_spec},
    {"deepseek_v2", "DeepseekV2ForCausalLM", read_deepseek_spec},
    {"deepseek_v3", "DeepseekV3ForCausalLM", read_deepseek_spec},
    {"deepseek_v32", "DeepseekV32ForCausalLM", read_deepseek_spec},
    {"kimi_k2", "DeepseekV3ForCausalLM", read_deepseek_spec}};

/// A model that is saved without its vision tower may keep either name of its type.
bool same_type(std::string_view one, std::string_view other) {
  const auto plain = [](std::string_view type) {
    return type.substr(0, type.starts_with("qwen3_5") ? type.rfind("_text") : type.npos);
  };
  return plain(one) == plain(other);
}

const Family& family_of(const Config& config) {
  const std::string type = config.text("model_type").value_or("");
  const std::vector<std::string> architectures = config.texts("architectures");
  std::string architecture = architectures.empty() ? "" : architectures.front();
  if (architecture.starts_with("FSDP")) architecture.erase(0, 4);  // PyTorch's wrapper in training
  std::string supported;
  for (const Family& family : kFamilies) {
    if ((type.empty() || same_type(type, family.model_type)) &&
        (architecture.empty() ? !type.empty() : architecture == family.architecture)) {
      return family;
    }
    supported += fmt::format("{}{}", supported.empty() ? "" : ", ", family.architecture);
  }
  refuse("{}: model_type \"{}\"{} is not supported; use one of {}", config.file(), type,
         architecture.empty() ? "" : " with architecture " + architecture, supported);
}

}  // namespace

DType declared_type(const Config& config) {
  const auto name = config.text("dtype").value_or(config.text("torch_dtype").value_or(""));
  for (const DType type : {DType::kFloat32, DType::kFloat16}) {
    if (name == name_of(type)) return type;
  }
  return DType::kBFloat16;
}

ModelSpec read_model_spec(const Config& config, const std::string& quantization) {
  const Family& family = family_of(config);
  Quantization scheme = read_quantization(config, quantization);
  return quantized_as(family.read(config, std::string(family.model_type)), std::move(scheme));
}

ModelSpec quantized_as(ModelSpec spec, Quantization scheme) {
  spec.shape.quantization = scheme.usual();
  spec.shape.scheme = std::make_shared<Quantization>(std::move(scheme));
  return spec;
}

ModelSpec with_mtp(ModelSpec spec) {
  if (!spec.has_mtp) {
    refuse(
        "--speculate mtp needs a multi-token prediction layer, as DeepSeek-V3 and Qwen3.5 have, "
        "and this {} model's config.json names none; use --speculate ngram or a draft model",
        spec.family);
  }
  spec.shape.mtp = true;
  spec.shape.drafts = kMaxDraftTokens;
  return spec;
}

}  // namespace tandem
