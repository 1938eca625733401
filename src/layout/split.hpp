#pragma once

#include <cstdint>
#include <span>

#include "base/range.hpp"

namespace tandem {

/// Part `index` of `count` things dealt out in order, in whole `unit`s, as evenly as can be.
Range split(int64_t count, int64_t parts, int64_t index, int64_t unit = 1);
/// The same, in proportion to each part's positive share.
Range split(int64_t count, std::span<const double> shares, int64_t index, int64_t unit = 1);

bool all_equal(std::span<const double> shares);

}  // namespace tandem
