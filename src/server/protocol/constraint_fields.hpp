#pragma once

// The fields that constrain an answer: its format, and its tool calls.

#include "server/protocol/json.hpp"
#include "server/protocol/tool_call.hpp"
#include "tandem/request.hpp"

namespace tandem::server {

/// OpenAI's, vLLM's and SGLang's.
constexpr const char* kFormatFields[] = {
    "response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice",
    "guided_grammar",  "structural_tag",     "json_schema", "regex",        "ebnf",
    "grammar"};

StructuredOutputs read_format(const Fields& body);

/// Adds to `outputs` what the tools and the choice of one ask for. A model that knows no form of
/// call can still be forced to write Qwen's.
CallSyntax read_tool_choice(const Fields& body, const Dialect& dialect, StructuredOutputs& outputs);

}  // namespace tandem::server
