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

  /// Enqueues this rank's layers, which add to `residual` and leave its final norm in `normed`.
  /// `parts` are one pass or its two micro-batches, which take turns at each sublayer.
  virtual void forward(std::span<const Pass> parts) const = 0;
  /// The same for the MTP layer, if the shard has it. Row i follows the state `hidden[rows[i]]`,
  /// which an earlier pass of either kind left in `normed`.
  virtual void forward_mtp(const Pass& pass, TensorView hidden, const int32_t* rows) const = 0;
  /// Enqueues this rank's part of the LM head, from activations to fp32 logits.
  virtual void compute_logits(Backend& backend, TensorView input, TensorView logits) const = 0;
};

/// Declares a model's weights, which must outlive it.
using ModelBuilder = std::function<std::unique_ptr<Model>(Weights&)>;

/// What config.json says, known before any weight is fetched.
struct ModelSpec {
  std::string family;
  ModelShape shape;
  int64_t context = 0;
  ModelBuilder build;
  bool has_mtp = false;  // which runs only if `shape` says so
};

/// The type of the checkpoint's weights that are not quantised.
DType stored_type(const Checkpoint& checkpoint, const ModelShape& shape);

/// Unties an LM head that is stored and differs from the embedding, as a fine-tune may leave it,
/// and refuses weights with more layers than `shape`, or without its MTP layer.
void match_to_weights(ModelShape& shape, const Checkpoint& checkpoint);

/// The type that config.json gives its weights; bfloat16 if it gives none.
DType declared_type(const Config& config);

/// Refuses, by name, a family or a feature that Tandem does not run. `quantization` is the option.
ModelSpec read_model_spec(const Config& config, const std::string& quantization = "");

ModelSpec quantized_as(ModelSpec spec, Quantization scheme);
/// With its MTP layer running. Refuses a model that has none.
ModelSpec with_mtp(ModelSpec spec);

}  // namespace tandem
