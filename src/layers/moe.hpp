#pragma once

#include <optional>
#include <string>

#include "layers/mlp.hpp"

namespace tandem {

struct MoeStyle {
  Router router{};
  bool router_bias = false;
  bool shared_gate = false;  // Qwen's shared expert, and not DeepSeek's
};

/// A mixture of experts, over this rank's experts or its columns of them. Every rank routes every
/// token, and from the same bits, so all choose alike.
class Moe final : public Sublayer {
 public:
  Moe(Weights& weights, const std::string& module, const MoeStyle& style);

  PartialOutput operator()(const Pass& pass, TensorView input) const override;

 private:
  Router router_;
  Linear gate_;
  const Buffer& bias_;
  const Weights::MatrixSlot& gate_up_;
  const Weights::MatrixSlot& down_;
  int32_t first_expert_;
  bool shared_gate_;
  std::optional<Mlp> shared_;
};

}  // namespace tandem
