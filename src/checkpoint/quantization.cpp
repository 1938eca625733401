#include "checkpoint/quantization.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "core/error.hpp"
#include "util/files.hpp"

namespace tandem {
namespace {

using Packing = Quantization::Packing;

constexpr WeightFormat kFloat8ByChannel{DType::kFloat8, 1, WeightFormat::kWholeRow};
constexpr WeightFormat kNvfp4{DType::kFloat4, 1, 16, DType::kFloat8};
// What --quantization makes: 4.75 and 8.19 bits a weight.
constexpr WeightFormat kLoadedInt4{DType::kUInt4, 1, 32, DType::kFloat16};
constexpr WeightFormat kLoadedInt8{DType::kUInt8, 1, 128, DType::kFloat16};

/// Reads one `quantization_config`, in the words of the tool that wrote it.
class SchemeReader {
 public:
  explicit SchemeReader(Config config) : config_(std::move(config)) {}

  Quantization read(const std::string& method) {
    scheme_.method = method;
    for (const char* key :
         {"modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"}) {
      for (const std::string& module : config_.texts(key)) scheme_.ignored.add(module);
    }
    if (method == "fp8" || method == "fbgemm_fp8") {
      read_float8();
    } else if (method == "awq") {
      read_awq();
    } else if (method == "gptq") {
      read_gptq();
    } else if (method == "auto-round") {
      read_auto_round();
    } else if (method == "compressed-tensors") {
      read_compressed_tensors();
    } else if (method == "modelopt") {
      read_modelopt();
    } else {
      unsupported(method);
    }
    return std::move(scheme_);
  }

 private:
  [[noreturn]] void unsupported(const std::string& name) const {
    refuse(
        "{}: {} quantisation is not supported; use the model's 16-bit checkpoint with "
        "--quantization int4, or an AWQ, GPTQ, compressed-tensors, FP8 or NVFP4 release",
        config_.file(), name);
  }

  void allow(const StoredFormat& format) {
    if (std::ranges::count(scheme_.formats, format) == 0) scheme_.formats.push_back(format);
  }

  void override_for(const std::vector<std::string>& modules, const StoredFormat& format) {
    allow(format);
    Quantization::Override& added = scheme_.overrides.emplace_back();
    added.weight = format.weight;
    for (const std::string& module : modules) added.modules.add(module);
  }

  WeightFormat integers(int64_t bits, int64_t group) const {
    if (bits != 4 && (bits != 8 || scheme_.packing == Packing::kAwq)) {
      unsupported(fmt::format("{}-bit {}", bits, scheme_.method));
    }
    if (group == -1) group = WeightFormat::kWholeRow;
    if (group < 1 || group > WeightFormat::kWholeRow) {
      unsupported(fmt::format("{} group_size {}", scheme_.method, group));
    }
    return {bits == 4 ? DType::kUInt4 : DType::kUInt8, 1, group, DType::kFloat16};
  }

  /// From the keys that AWQ, GPTQ and AutoRound share, in `own` or else at the top.
  WeightFormat integers_in(const Config& own) const {
    const auto value = [&](const char* key, int64_t usual) {
      return own.integer(key).value_or(config_.integer(key).value_or(usual));
    };
    const auto flag = [&](const char* key) {
      return own.flag(key).value_or(config_.flag(key).value_or(false));
    };
    const WeightFormat format = integers(value("bits", 4), value("group_size", 128));
    if (flag("desc_act") && !flag("static_groups") && !format.by_channel()) {
      unsupported(scheme_.method + " desc_act (act-order)");
    }
    return format;
  }

  WeightFormat float8_blocks(const Config& own, const char* key) const {
    const std::vector<int64_t> block = own.integers(key);
    const auto fits = [](int64_t side) {
      return side <= 128 && std::has_single_bit<uint64_t>(side) && side > 0;
    };
    if (block.size() != 2 || !std::ranges::all_of(block, fits)) {
      unsupported(fmt::format("fp8 {} [{}]", key, fmt::join(block, ", ")));
    }
    return {DType::kFloat8, block[0], block[1]};
  }

  void read_float8() {
    const std::string format = config_.text("fmt").value_or("e4m3");
    if (format != "e4m3") unsupported("fp8 " + format);
    const bool in_blocks = !config_.integers("weight_block_size").empty();
    allow({in_blocks ? float8_blocks(config_, "weight_block_size") : kFloat8ByChannel});
  }

  void read_awq() {
    scheme_.packing = Packing::kAwq;
    const std::string version =
        config_.text("version").value_or(config_.text("format").value_or("gemm"));
    if (version != "gemm" && version != "GEMM") unsupported("awq " + version);
    allow({integers_in(config_)});
  }

  void read_gptq() {
    scheme_.packing = Packing::kGptq;
    const std::string format =
        config_.text("checkpoint_format").value_or(config_.text("format").value_or("gptq"));
    if (config_.flag("is_marlin_format").value_or(false)) unsupported("marlin");
    if (format != "gptq" && format != "gptq_v2") unsupported("gptq " + format);
    scheme_.zeros_less_one = format == "gptq";
    allow({integers_in(config_)});
    if (config_.flag("lm_head").value_or(false)) override_for({"lm_head"}, scheme_.formats[0]);
    const std::optional<Config> dynamic = config_.object("dynamic");
    for (const std::string& key : dynamic ? dynamic->keys() : std::vector<std::string>()) {
      if (key.starts_with("-:")) {
        scheme_.ignored.add("re:" + key.substr(2));
      } else if (const std::optional<Config> own = dynamic->object(key)) {
        override_for({"re:" + key.substr(key.starts_with("+:") ? 2 : 0)}, {integers_in(*own)});
      }
    }
  }

  void read_auto_round() {
    const std::string packing =
        config_.text("packing_format")
            .value_or(config_.text("backend").value_or("auto_round:auto_gptq"));
    const std::string type = config_.text("data_type").value_or("int");
    if (!packing.starts_with("auto_round") || !type.starts_with("int")) {
      unsupported(fmt::format("auto-round {} as {}", type, packing));
    }
    const auto names = [&](const char* part) { return packing.find(part) != std::string::npos; };
    scheme_.packing = names("awq") ? Packing::kAwq : Packing::kGptq;
    scheme_.zeros_less_one = names("gptq") && !names("gptqmodel");
    allow({integers_in(config_)});
    const std::optional<Config> extra = config_.object("extra_config");
    for (const std::string& key : extra ? extra->keys() : std::vector<std::string>()) {
      const std::string pattern = key.find_first_of("*\\[(") == key.npos ? key : "re:.*" + key;
      const Config own = extra->object(key).value_or(config_);
      if (own.integer("bits").value_or(0) >= 16) {
        scheme_.ignored.add(pattern);
      } else {
        override_for({pattern}, {integers_in(own)});
      }
    }
  }

  StoredFormat compressed_format(const Config& weights) const {
    const int64_t bits = weights.integer("num_bits").value_or(8);
    const std::optional<int64_t> group = weights.integer("group_size");
    const std::string strategy = weights.text("strategy").value_or(group ? "group" : "tensor");
    const bool whole_rows = strategy == "channel" || strategy == "tensor";
    const std::string order = weights.json("actorder");
    if (!whole_rows && (order == R"("group")" || order == R"("dynamic")" || order == "true")) {
      unsupported("actorder " + order);
    }
    const std::string type = weights.text("type").value_or("int");
    if (type == "int" && (whole_rows || strategy == "group")) {
      return {integers(bits, whole_rows ? -1 : weights.integer("group_size").value_or(0)),
              !weights.flag("symmetric").value_or(true)};
    }
    if (type == "float" && weights.flag("symmetric").value_or(true)) {
      if (bits == 8 && whole_rows) return {kFloat8ByChannel};
      if (bits == 8 && strategy == "block") return {float8_blocks(weights, "block_structure")};
      if (bits == 4 && group == kNvfp4.scale_cols) return {kNvfp4};
      if (group == 32) unsupported(fmt::format("MXFP{}", bits));
    }
    unsupported(fmt::format("{}-bit {} by {}", bits, type, strategy));
  }

  void read_compressed_tensors() {
    if (config_.object("transform_config")) unsupported("rotated (transform_config)");
    const std::optional<Config> sparsity = config_.object("sparsity_config");
    if (sparsity && sparsity->text("format") != "dense") unsupported("sparse (sparsity_config)");
    if (config_.text("format") == "marlin-24") unsupported("marlin-24");
    scheme_.covers_projections = false;
    const std::optional<Config> groups = config_.object("config_groups");
    for (const std::string& key : groups ? groups->keys() : std::vector<std::string>()) {
      const std::optional<Config> group = groups->object(key);
      const std::optional<Config> weights = group ? group->object("weights") : std::nullopt;
      if (!weights) continue;
      const StoredFormat format = compressed_format(*weights);
      const std::vector<std::string> targets = group->texts("targets");
      if (std::ranges::count(targets, "Linear") == 0) {
        override_for(targets, format);
        continue;
      }
      scheme_.covers_projections = true;
      std::erase(scheme_.formats, format);
      scheme_.formats.insert(scheme_.formats.begin(), format);
    }
  }

  StoredFormat modelopt_format(const std::string& algorithm) const {
    if (algorithm == "FP8" || algorithm == "FP8_PER_CHANNEL_PER_TOKEN") return {kFloat8ByChannel};
    if (algorithm == "NVFP4" || algorithm == "W4A16_NVFP4") return {kNvfp4};
    unsupported("ModelOpt " + algorithm);
  }

  void read_modelopt() {
    const std::optional<std::string> algorithm = config_.text("quant_algo");
    if (!algorithm) return;  // only its KV cache is quantised
    if (*algorithm != "MIXED_PRECISION") return allow(modelopt_format(*algorithm));
    scheme_.covers_projections = false;
    const std::optional<Config> layers = config_.object("quantized_layers");
    for (const std::string& key : layers ? layers->keys() : std::vector<std::string>()) {
      const Config own = layers->object(key).value_or(config_);
      override_for({key}, modelopt_format(own.text("quant_algo").value_or("")));
    }
  }

  Config config_;
  Quantization scheme_;
};

Quantization read_stored_scheme(const Config& config) {
  // MLX writes its settings under the second key.
  std::optional<Config> own = config.object("quantization_config");
  if (!own) own = config.object("quantization");
  if (own) {
    const char* otherwise = own->has("quant_algo") ? "modelopt" : "this";
    return SchemeReader(*own).read(own->text("quant_method").value_or(otherwise));
  }
  // Older releases of ModelOpt leave config.json as it was.
  const auto file = std::filesystem::path(config.file()).replace_filename("hf_quant_config.json");
  if (is_present(file)) own = Config::load(file).object("quantization");
  return own ? SchemeReader(*own).read("modelopt") : Quantization();
}

std::optional<WeightFormat> loaded_format(const std::string& option) {
  if (option == "int4") return kLoadedInt4;
  if (option == "int8") return kLoadedInt8;
  return option == "fp8" ? std::optional(kFloat8ByChannel) : std::nullopt;
}

/// Whether `option` is one of vLLM's names for the scheme, or ours for its usual type.
bool agrees(const std::string& option, const Quantization& scheme) {
  if (const auto format = loaded_format(option)) return format->type == scheme.usual().type;
  if (option == "awq" || option == "awq_marlin") return scheme.packing == Packing::kAwq;
  if (option == "gptq" || option == "gptq_marlin") return scheme.packing == Packing::kGptq;
  if (option == "moe_wna16") return scheme.packing != Packing::kByRows;
  if (option == "modelopt_fp4" || option == "modelopt_mixed") return scheme.method == "modelopt";
  return (option == "inc" ? "auto-round" : option) == scheme.method;
}

}  // namespace

WeightFormat Quantization::usual() const {
  return formats.empty() ? asked.value_or(WeightFormat()) : formats.front().weight;
}

std::optional<WeightFormat> Quantization::target_for(const std::string& module, WeightRole role,
                                                     bool random) const {
  if (role == WeightRole::kPrecise) return std::nullopt;
  if (asked && role == WeightRole::kProjection) return asked;
  // Every logit passes through the LM head once, with no later layer to average its errors out.
  if (asked) return asked->grouped() ? std::optional(kLoadedInt8) : std::nullopt;
  if (!random || formats.empty() || ignored.match(module)) return std::nullopt;
  for (const Override& one : overrides) {
    if (one.modules.match(module)) return one.weight;
  }
  return role == WeightRole::kProjection && covers_projections ? std::optional(usual())
                                                               : std::nullopt;
}

Quantization read_quantization(const Config& config, const std::string& option) {
  Quantization scheme = read_stored_scheme(config);
  if (option.empty()) return scheme;
  if (scheme.formats.empty()) {
    scheme.asked = loaded_format(option);
    if (scheme.asked) return scheme;
    refuse(
        "--quantization is {}, but the model of {} is not quantised; give int4, int8 or fp8 to "
        "quantise it while it loads",
        option, config.file());
  }
  if (agrees(option, scheme)) return scheme;
  refuse(
      "--quantization is {}, but {} says that the model is already quantised, as {} in {}; leave "
      "the option out, or use the model's 16-bit checkpoint",
      option, config.file(), scheme.method, name_of(scheme.usual().type));
}

Quantization in_four_bits() { return {.asked = kLoadedInt4}; }

}  // namespace tandem
