#pragma once

#include <span>
#include <vector>

#include "base/range.hpp"
#include "layout/shape.hpp"

namespace tandem {

/// Whether two stages should take turns at the head. Prompts hardly use it, so no cut of the layers
/// evens out a large one for both them and decoding. If tied, both stages hold it anyway.
bool should_share_head(const ModelShape& shape, int stages);

/// The fewest prompt tokens that are worth a step. With fewer, reading the weights is most of its
/// cost, and sooner so on a GPU, or where each expert sees only some of the rows.
int32_t least_chunk_of(const ModelShape& shape, bool gpu, int64_t step_tokens);

// Both cut the layers into a pipeline's stages, of at least one layer each.

/// Stages that take equally long, so a last one that alone runs the head has fewer layers.
std::vector<Range> stages_by_work(const ModelShape& shape, int stages);
/// Stages whose weights are in proportion to their `room`.
std::vector<Range> stages_by_room(const ModelShape& shape, std::span<const double> room);

}  // namespace tandem
