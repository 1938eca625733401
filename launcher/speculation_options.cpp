#include "launcher/speculation_options.hpp"

#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "util/strings.hpp"

namespace tandem::cli {
namespace {

std::optional<Speculation> method_named(const std::string& given) {
  const std::string name = lower_case(given);
  if (name == "none") return Speculation::kNone;
  if (is_among(name, {"ngram", "[ngram]"})) return Speculation::kNgram;
  if (is_among(name, {"mtp", "deepseek_mtp", "qwen3_next_mtp", "qwen3_5_mtp", "nextn"}))
    return Speculation::kMtp;
  if (is_among(name, {"draft_model", "standalone"})) return Speculation::kDraftModel;
  return std::nullopt;
}

void choose_method(Speculation method, EngineOptions& to) {
  to.speculate = method;
  to.draft_model = to.draft_revision = to.draft_quantization = "";
}

}  // namespace

void apply_speculate(const std::string& value, EngineOptions& to) {
  const std::optional<Speculation> method = method_named(value);
  choose_method(method.value_or(Speculation::kDraftModel), to);
  if (!method) to.draft_model = value;
}

void apply_speculative_config(const std::string& json, EngineOptions& to) {
  constexpr const char* kExample = R"({"method": "mtp", "num_speculative_tokens": 3})";
  const auto config = nlohmann::json::parse(json, nullptr, false);
  if (!config.is_object()) {
    refuse("--speculative-config is not a JSON object; give one such as '{}'", kExample);
  }
  std::string method;
  EngineOptions asked;
  for (const auto& item : config.items()) {
    const std::string& key = item.key();
    const nlohmann::json& value = item.value();
    const auto expect = [&](bool holds, const char* kind) -> const nlohmann::json& {
      if (!holds) refuse("--speculative-config: {} is of the wrong kind; give {}", key, kind);
      return value;
    };
    std::string* text = key == "method"         ? &method
                        : key == "model"        ? &asked.draft_model
                        : key == "revision"     ? &asked.draft_revision
                        : key == "quantization" ? &asked.draft_quantization
                                                : nullptr;
    if (value.is_null()) continue;
    if (text != nullptr) {
      expect(value.is_string(), "text").get_to(*text);
    } else if (key == "num_speculative_tokens") {
      const bool fits = value.is_number_unsigned() && value <= INT32_MAX;
      asked.num_speculative_tokens = expect(fits, "a whole number from 1").get<int>();
    } else if (key == "adaptive") {
      expect(value.is_boolean(), "true or false").get_to(asked.adaptive_speculation);
    } else if (!is_among(key, {"prompt_lookup_max", "prompt_lookup_min", "max_model_len",
                               "draft_tensor_parallel_size", "disable_by_batch_size"})) {
      refuse(
          "--speculative-config does not take \"{}\"; use method, model, num_speculative_tokens, "
          "revision, quantization or adaptive",
          key);
    }
  }
  if (method.empty() && asked.draft_model.empty()) {
    refuse("--speculative-config names no method and no model; give one such as '{}'", kExample);
  }
  // vLLM also takes a method's name as the model.
  apply_speculate(asked.draft_model.empty() ? "none" : asked.draft_model, to);
  if (!method.empty()) {
    const std::optional<Speculation> named = method_named(method);
    if (!named) {
      refuse("--speculative-config: the method {} is not supported; use ngram, mtp or draft_model",
             method);
    }
    to.speculate = *named;
    if (to.speculate == Speculation::kMtp && to.draft_model == to.model) to.draft_model.clear();
  }
  to.draft_revision = asked.draft_revision;
  to.draft_quantization = asked.draft_quantization;
  to.num_speculative_tokens = asked.num_speculative_tokens;
  to.adaptive_speculation = asked.adaptive_speculation;
}

void apply_speculative_algorithm(const std::string& name, EngineOptions& to) {
  // With no draft model, SGLang's EAGLE runs the MTP layer.
  const auto method = lower_case(name) == "eagle" ? Speculation::kMtp : method_named(name);
  if (!method) {
    refuse("--speculative-algorithm {} is not supported; use NEXTN, STANDALONE or NGRAM", name);
  }
  choose_method(*method, to);
}

}  // namespace tandem::cli
