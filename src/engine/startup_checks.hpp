#pragma once

#include "base/dtype.hpp"
#include "comm/control.hpp"
#include "layout/layout.hpp"
#include "tandem/options.hpp"

namespace tandem {

/// Refuses options that are wrong for any model.
void check_options(const EngineOptions& options);

/// Refuses ranks that would not stay in step, naming the setting and both values. Collective.
void check_ranks_agree(const EngineOptions& options, const ModelShape& shape, int64_t context,
                       DType type, Control& control);

}  // namespace tandem
