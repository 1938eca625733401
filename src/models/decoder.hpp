#pragma once

#include <functional>
#include <memory>
#include <string>

#include "models/model.hpp"

namespace tandem {

/// Declares a sublayer of the layer whose tensors' names begin with `prefix`, which ends in a dot.
/// The MTP layer comes after the last.
using SublayerMaker =
    std::function<std::unique_ptr<Sublayer>(Weights&, const std::string& prefix, int64_t layer)>;

/// What all families share: an embedding, layers of attention and feed-forward with an RMSNorm
/// before each, a last norm and an LM head. It reads from `config` what they spell alike.
ModelBuilder decoder_of(const Config& config, SublayerMaker attention, SublayerMaker feed_forward);

float norm_epsilon(const Config& config);
/// All but the size of the heads, and the experts. With no `default_ffn`, the config must give it.
ModelShape read_common_shape(const Config& config, int64_t default_ffn = 0);
/// Those of grouped-query attention.
void read_heads(const Config& config, int64_t default_head_dim, ModelShape& shape);
/// Reads the experts' number from the first of `count_keys` that is there, and leaves
/// `shared_width` at 0.
ExpertShape read_experts(const Config& config, std::initializer_list<std::string_view> count_keys,
                         const std::function<bool(int64_t layer)>& is_sparse);
/// As every Qwen spells them.
ExpertShape read_qwen_experts(const Config& config);

}  // namespace tandem
