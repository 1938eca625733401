#pragma once

#include <cstdint>
#include <functional>

namespace tandem {

/// Calls `task` with every index below `count`, on any threads. Tasks must not throw.
using ParallelFor = std::function<void(int64_t count, const std::function<void(int64_t)>& task)>;

}  // namespace tandem
