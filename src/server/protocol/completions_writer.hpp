#pragma once

#include <nlohmann/json_fwd.hpp>

#include "server/protocol/response_writer.hpp"

namespace tandem::server {

/// For chat and text completions.
class CompletionsWriter final : public ResponseWriter {
 public:
  CompletionsWriter(const ResponseOptions& options, std::string model, TokenBytes token_bytes);

  void open(const Passage& first, const Usage& usage, Events& events) override;
  void add(const Passage& passage, const Usage& usage, bool last, Events& events) override;
  void fail(const ApiError& error, const Usage& usage, Events& events) override;
  std::string whole(std::span<const Passage* const> passages, const Usage& usage) override;

 private:
  using Json = nlohmann::ordered_json;

  bool is_chat() const { return options_.endpoint == Endpoint::kChat; }
  std::string envelope(Json choices, const Usage& usage, bool with_usage,
                       const Passage* first) const;
  Json choice(const Passage& passage) const;
  Json message(const Passage& passage) const;
  Json chat_logprobs(const Passage& passage) const;
  Json prompt_logprobs(const Passage& passage) const;
  Json text_logprobs(const Passage& passage) const;

  ResponseOptions options_;
  std::string model_;
  TokenBytes token_bytes_;
  std::string id_;
  int64_t created_;
};

}  // namespace tandem::server
