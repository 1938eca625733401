#pragma once

#include <string>

#include "tandem/request.hpp"

namespace tandem::grammar {

/// All that a request's grammar depends on, as text that serves as its key; empty if it has none.
/// Checks only the size, as even reading a schema may take long.
std::string source_of(const StructuredOutputs& outputs, Reasoning reasoning,
                      const std::string& cache_salt);

/// XGrammar's structural tag for a source, with every schema and regex made enforceable.
std::string structural_tag(const std::string& source);

}  // namespace tandem::grammar
