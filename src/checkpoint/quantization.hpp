#pragma once

// What a model's config, and --quantization, say of how its weights are quantised.

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/config.hpp"
#include "checkpoint/module_patterns.hpp"
#include "core/weight_format.hpp"

namespace tandem {

/// A way in which modules are stored. The tensors give the scales' type.
struct StoredFormat {
  WeightFormat weight;
  bool needs_zeros = false;

  bool operator==(const StoredFormat&) const = default;
};

/// What quantising does to a weight depends on what the weight is for.
enum class WeightRole {
  kProjection,
  kTable,    // the embedding, or the LM head
  kPrecise,  // a router, or the up projection that MLA absorbs
};

struct Quantization {
  /// How codes lie in their tensors.
  enum class Packing { kByRows, kGptq, kAwq };
  struct Override {
    ModulePatterns modules;
    WeightFormat weight;
  };

  std::string method;  // the checkpoint's quant_method; empty if it is not quantised
  Packing packing = Packing::kByRows;
  bool zeros_less_one = false;
  /// Each module is in one of these or is dense, and its tensors show which. The first is the
  /// usual.
  std::vector<StoredFormat> formats;

  // What the config says of each module, which only a run without the weights relies on.
  std::vector<Override> overrides;
  ModulePatterns ignored;
  bool covers_projections = true;  // whether those that nothing names are in the usual format

  /// What the projections of a 16-bit checkpoint are quantised to while they load.
  std::optional<WeightFormat> asked;

  /// Of the quantised projections; dense if there are none.
  WeightFormat usual() const;
  /// Whether it is the block FP8 of DeepSeek and Qwen3.
  bool is_block_float8() const { return method == "fp8" && usual().scale_rows > 1; }
  /// The format that a dense weight is to be quantised to. Random weights follow the config.
  std::optional<WeightFormat> target_for(const std::string& module, WeightRole role,
                                         bool random) const;
};

/// `option` is --quantization, or empty. Refuses other schemes by name.
Quantization read_quantization(const Config& config, const std::string& option = "");

/// As `--quantization int4` has it.
Quantization in_four_bits();

}  // namespace tandem
