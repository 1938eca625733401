#pragma once

#include <algorithm>
#include <cstdint>

#include "base/range.hpp"

namespace tandem {

/// A pipeline fills and drains for as long as its largest step takes, so prompts go in several
/// chunks for each stage.
inline constexpr int64_t kChunksPerStage = 4;

/// The prompt tokens for a pipeline's next step, of the `left` that wait.
constexpr int64_t prompt_chunk(int64_t left, int64_t stages, int64_t least) {
  return std::max(ceil_div(left, kChunksPerStage * stages), least);
}

}  // namespace tandem
