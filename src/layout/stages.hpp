#pragma once

#include <span>
#include <vector>

#include "base/range.hpp"
#include "layout/shape.hpp"

namespace tandem {

// Both cut the layers into a pipeline's stages, of at least one layer each.

/// Stages that take equally long, so the last, which also runs the head, has fewer layers.
std::vector<Range> stages_by_work(const ModelShape& shape, int stages);
/// Stages whose weights are in proportion to their `room`.
std::vector<Range> stages_by_room(const ModelShape& shape, std::span<const double> room);

}  // namespace tandem
