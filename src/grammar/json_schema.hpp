#pragma once

#include "grammar/regex.hpp"
#include "grammar/schema_keywords.hpp"

namespace tandem::grammar {

/// A schema that XGrammar enforces in full, and whose instances all match `schema`. Refuses, by
/// name, a keyword for which there is none.
///
/// Each subschema of the result has one of `$ref`, `anyOf`, `enum` and a single `type`, or nothing.
/// `outer` is how the strings directly in the outermost object are written.
Json enforceable(const Json& schema, Spelling outer = Spelling::kJsonString);

}  // namespace tandem::grammar
