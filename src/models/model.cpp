#include "models/model.hpp"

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
                                {"llama", "LlamaForCausalLM", read_qwen_spec}};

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

}  // namespace

ModelSpec read_model_spec(const Config& config) {
  const Family& family = family_of(config);
  if (const std::optional<Config> quantisation = config.object("quantization_config")) {
    refuse("{}: {} quantisation is not supported; use the model's bfloat16 or float16 checkpoint",
           config.file(), quantisation->text("quant_method").value_or("this"));
  }
  return family.read(config, std::string(family.model_type));
}

}  // namespace tandem
