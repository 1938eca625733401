#pragma once

#include <atomic>
#include <functional>
#include <string>

namespace tandem::grammar {

/// Runs `compile` in a forked child, as XGrammar takes no deadline and can crash. Refuses with what
/// that throws, or if it takes too much time or memory, or once `abandoned` is set.
std::string compile_in_child(const std::function<std::string()>& compile,
                             const std::atomic<bool>& abandoned);

}  // namespace tandem::grammar
