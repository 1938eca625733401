#pragma once

#include <functional>
#include <memory>
#include <string>

#include "checkpoint/config.hpp"
#include "layers/pass.hpp"
#include "layers/weights.hpp"

namespace tandem {

/// A family's network, written once for every backend and layout.
class Model {
 public:
  virtual ~Model() = default;

  virtual int64_t scratch_cols() const = 0;
  /// Enqueues this rank's layers, which add to `residual` and leave its final norm in `normed`.
  /// `parts` are one pass or its two halves, which take turns at each sublayer.
  virtual void forward(std::span<const Pass> parts) const = 0;
  /// Enqueues this rank's part of the head, from `head_input` to `logits`.
  virtual void predict(const Pass& pass) const = 0;
};

/// Declares a model's weights, which must outlive it.
using ModelBuilder = std::function<std::unique_ptr<Model>(Weights&)>;

/// What config.json says, known before any weight is fetched.
struct ModelSpec {
  std::string family;
  ModelShape shape;
  int64_t context = 0;
  ModelBuilder build;
};

/// The type that the checkpoint keeps its embedding in, which no quantisation narrows.
DType stored_type(const Checkpoint& checkpoint, const ModelShape& shape);

/// The type that config.json gives its weights; bfloat16 if it gives none.
DType declared_type(const Config& config);

/// Refuses, by name, a family or a feature that Tandem does not run.
ModelSpec read_model_spec(const Config& config);

/// Qwen2, Qwen3, Qwen3-MoE and Llama, which differ in their biases, per-head norms and experts.
ModelSpec read_qwen_spec(const Config& config, const std::string& family);
/// DeepSeek V2 and V3, and so R1.
ModelSpec read_deepseek_spec(const Config& config, const std::string& family);

}  // namespace tandem
