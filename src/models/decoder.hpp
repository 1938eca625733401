#pragma once

#include <functional>
#include <memory>
#include <string>

#include "models/model.hpp"

namespace tandem {

/// Declares a sublayer whose tensors' names begin with `module`.
using SublayerMaker =
    std::function<std::unique_ptr<Sublayer>(Weights&, const std::string& module, int64_t layer)>;

/// What all families share: an embedding, layers of attention and feed-forward with an RMSNorm
/// before each, a last norm and an LM head. It reads from `config` what they spell alike.
ModelBuilder decoder_of(const Config& config, SublayerMaker attention, SublayerMaker feed_forward);

float norm_epsilon(const Config& config);
/// All but the size of the heads, and the experts.
ModelShape read_common_shape(const Config& config);
/// Reads the experts' number from the first of `count_keys` that is there, and leaves
/// `shared_width` at 0.
ExpertShape read_experts(const Config& config, std::initializer_list<std::string_view> count_keys,
                         const std::function<bool(int64_t layer)>& is_sparse);

}  // namespace tandem
