#pragma once

// Anthropic's Messages API, as a translation of a chat.

#include "server/protocol/json.hpp"
#include "server/protocol/response_writer.hpp"

namespace tandem::server {

/// It needs no `max_tokens`, as a request to count tokens has none.
CompletionRequest read_messages_request(const Json& body, const Dialect& dialect);
std::unique_ptr<ResponseWriter> messages_writer(std::string model);

}  // namespace tandem::server
