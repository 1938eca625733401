#pragma once

#include <functional>
#include <memory>

#include "comm/transport.hpp"

namespace tandem::test {

/// Runs `body` on `size` threads that are each other's ranks, and rethrows the lowest rank's
/// exception. As on a real link at its worst, a send ends only once it has been received.
void run_on_ranks(int size, const std::function<void(std::shared_ptr<Transport>)>& body);

}  // namespace tandem::test
