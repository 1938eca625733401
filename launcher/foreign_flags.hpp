#pragma once

// Flags of vLLM and SGLang that Tandem does not have.

#include <string>
#include <vector>

namespace tandem::cli {

/// Takes out those that could not change an answer, with their values, and returns their names.
std::vector<std::string> take_ignored_flags(std::vector<std::string>& words);

/// Names all the `words` that `command` has left over, each with the nearest thing that it has.
[[noreturn]] void refuse_unknown_flags(const std::string& command,
                                       const std::vector<std::string>& words);

}  // namespace tandem::cli
