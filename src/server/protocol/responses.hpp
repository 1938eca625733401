#pragma once

// OpenAI's Responses API, stateless, as a translation of a chat.

#include "server/protocol/json.hpp"
#include "server/protocol/response_writer.hpp"

namespace tandem::server {

/// One of a request's tools, which the model knows as a plain function.
struct ResponsesTool {
  const Fields& fields;
  std::string space;  ///< Its namespace, or nothing.
  bool custom;        ///< Whether it takes one string, which the model gives as `input`.

  std::string function_name() const;
};

/// Leaves out the tools that OpenAI hosts, which clients list unasked.
void for_each_tool(const Fields& body, const std::function<void(const ResponsesTool&)>& visit);

CompletionRequest read_responses_request(const Json& body, const Dialect& dialect);
std::unique_ptr<ResponseWriter> responses_writer(const ResponseOptions& options, std::string model);

}  // namespace tandem::server
