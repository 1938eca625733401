#include "server/protocol/response_writer.hpp"

#include <random>

#include "server/protocol/completions_writer.hpp"
#include "server/protocol/messages.hpp"
#include "server/protocol/responses.hpp"

namespace tandem::server {

const char* name_of(Ending ending) {
  constexpr const char* kNames[] = {"stop", "length", "tool_calls", "abort", "error"};
  return kNames[static_cast<int>(ending)];
}

std::unique_ptr<ResponseWriter> ResponseWriter::make(const ResponseOptions& options,
                                                     std::string model, TokenBytes token_bytes) {
  if (options.endpoint == Endpoint::kResponses) return responses_writer(options, std::move(model));
  if (options.endpoint == Endpoint::kMessages) return messages_writer(std::move(model));
  return std::make_unique<CompletionsWriter>(options, std::move(model), std::move(token_bytes));
}

std::string server_event(std::string_view name, std::string_view data) {
  return name.empty() ? fmt::format("data: {}\n\n", data)
                      : fmt::format("event: {}\ndata: {}\n\n", name, data);
}

std::string random_id(const char* prefix) {
  std::random_device entropy;
  return fmt::format("{}{:08x}{:08x}{:08x}", prefix, entropy(), entropy(), entropy());
}

ApiError shutdown_error() {
  return {503, "the server is shutting down; send the request again later"};
}

}  // namespace tandem::server
