#pragma once

#include <span>
#include <vector>

#include "core/range.hpp"
#include "parallel/shape.hpp"

namespace tandem {

/// The fewest prompt tokens that are worth a step. With fewer, reading the weights is most of its
/// cost, and sooner so on a GPU, or where each expert sees only some of the rows.
int32_t least_chunk_of(const ModelShape& shape, bool gpu, int64_t step_tokens);

// Both cut the layers into a pipeline's stages, of at least one layer each.

/// Stages that take equally long, so the last, which runs the LM head, has fewer layers.
std::vector<Range> stages_by_work(const ModelShape& shape, int stages);
/// Stages whose weights are in proportion to their `free_memory`.
std::vector<Range> stages_by_memory(const ModelShape& shape, std::span<const double> free_memory);

}  // namespace tandem
