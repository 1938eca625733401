#pragma once

#include <span>

#include "kernels/common/op_arguments.hpp"

namespace tandem::cpu {

/// Backend::route for one row.
void route(std::span<const float> logits, const Router& router, ExpertChoice* choices);

}  // namespace tandem::cpu
