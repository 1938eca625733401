#pragma once

#include "server/protocol/dialect.hpp"
#include "server/protocol/json.hpp"
#include "tandem/request.hpp"

namespace tandem::server {

/// A body's messages, tools and template variables, in the shapes that the model's template reads.
Request read_chat_prompt(const Fields& body, const Dialect& dialect);

}  // namespace tandem::server
