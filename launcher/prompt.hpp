#pragma once

#include "launcher/invocation.hpp"

namespace tandem::cli {

/// The invocation's request with its tools, but no prompt yet.
Request request_without_prompt(const Invocation& invocation);

/// The same with the prompt, read from whichever option gives it.
Request read_request(const Invocation& invocation);

}  // namespace tandem::cli
