#pragma once

// The spellings of speculation: Tandem's short one, vLLM's and SGLang's. Each replaces what an
// earlier one chose.

#include <string>

#include "tandem/options.hpp"

namespace tandem::cli {

/// none, ngram, mtp, or else a draft model.
void apply_speculate(const std::string& value, EngineOptions& to);
void apply_speculative_config(const std::string& json, EngineOptions& to);
void apply_speculative_algorithm(const std::string& name, EngineOptions& to);

}  // namespace tandem::cli
