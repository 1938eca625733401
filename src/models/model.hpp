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
  /// Enqueues the pass from the batch's tokens to its logits.
  virtual void forward(const Pass& pass) const = 0;
};

/// What config.json says, known before any weight is fetched.
struct ModelSpec {
  std::string family;
  ModelShape shape;
  int64_t context = 0;
  /// Declares the model's weights, which must outlive it.
  std::function<std::unique_ptr<Model>(Weights&)> build;
};

/// Refuses, by name, a family or a feature that Tandem does not run.
ModelSpec read_model_spec(const Config& config);

/// Qwen2, Qwen3 and Llama, which differ only in their biases and per-head norms.
ModelSpec read_qwen_spec(const Config& config, const std::string& family);

}  // namespace tandem
