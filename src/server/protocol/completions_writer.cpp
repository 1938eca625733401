#include "server/protocol/completions_writer.hpp"

#include <fmt/format.h>

#include <ctime>

#include "server/protocol/json.hpp"
#include "util/utf8.hpp"

namespace tandem::server {
namespace {

/// JSON has no infinity. OpenAI writes this for a token that cannot occur.
constexpr float kLowestLogprob = -9999;

float finite(float logprob) { return logprob > kLowestLogprob ? logprob : kLowestLogprob; }

std::string id_as_token(TokenId id) { return fmt::format("token_id:{}", id); }

/// Text completions key tokens by their text, so parts of characters are spelled as OpenAI does.
std::string spelled(const std::string& bytes) {
  if (utf8::valid_size(bytes) == bytes.size()) return bytes;
  std::string escaped = "bytes:";
  for (const unsigned char byte : bytes) escaped += fmt::format("\\x{:02x}", byte);
  return escaped;
}

}  // namespace

CompletionsWriter::CompletionsWriter(const ResponseOptions& options, std::string model,
                                     TokenBytes token_bytes)
    : options_(options),
      model_(std::move(model)),
      token_bytes_(std::move(token_bytes)),
      id_(random_id(is_chat() ? "chatcmpl-" : "cmpl-")),
      created_(std::time(nullptr)) {}

void CompletionsWriter::open(const Passage& first, const Usage& usage, Events& events) {
  if (!is_chat()) return;
  Json opening = {{"index", first.choice},
                  {"delta", {{"role", "assistant"}, {"content", ""}}},
                  {"logprobs", nullptr},
                  {"finish_reason", nullptr}};
  events.push_back(server_event(
      {}, envelope(Json::array({std::move(opening)}), usage, options_.continuous_usage, &first)));
}

void CompletionsWriter::add(const Passage& passage, const Usage& usage, bool last, Events& events) {
  events.push_back(server_event(
      {}, envelope(Json::array({choice(passage)}), usage, options_.continuous_usage, nullptr)));
  if (!last) return;
  if (options_.include_usage) {
    events.push_back(server_event({}, envelope(Json::array(), usage, true, nullptr)));
  }
  events.push_back(server_event({}, "[DONE]"));
}

void CompletionsWriter::fail(const ApiError& error, const Usage& /*usage*/, Events& events) {
  events.insert(events.end(), {server_event({}, error.body()), server_event({}, "[DONE]")});
}

std::string CompletionsWriter::whole(std::span<const Passage* const> passages, const Usage& usage) {
  // One choice at a time, as JSON takes many times the memory of its text.
  constexpr std::string_view kOpening = R"("choices":[)";
  const std::string frame = envelope(Json::array(), usage, true, is_chat() ? passages[0] : nullptr);
  const size_t inside = frame.find(kOpening) + kOpening.size();
  std::string text = frame.substr(0, inside);
  for (const Passage* passage : passages) {
    if (passage != passages.front()) text += ',';
    text += to_text(choice(*passage));
  }
  text.append(frame, inside);
  return text;
}

std::string CompletionsWriter::envelope(Json choices, const Usage& usage, bool with_usage,
                                        const Passage* first) const {
  const char* chat_kind = options_.stream ? "chat.completion.chunk" : "chat.completion";
  Json body = {{"id", id_},
               {"object", is_chat() ? chat_kind : "text_completion"},
               {"created", created_},
               {"model", model_},
               {"choices", nullptr}};
  if (with_usage) {
    body["usage"] = {{"prompt_tokens", usage.prompt_tokens},
                     {"completion_tokens", usage.completion_tokens},
                     {"total_tokens", usage.prompt_tokens + usage.completion_tokens},
                     {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}}};
  } else if (options_.include_usage) {
    body["usage"] = nullptr;
  }
  if (options_.return_token_ids && first != nullptr) body["prompt_token_ids"] = *first->prompt;
  if (options_.prompt_logprobs && first != nullptr)
    body["prompt_logprobs"] = prompt_logprobs(*first);
  body["choices"] = std::move(choices);  // last, as an object copies its values when it grows
  return to_text(body);
}

Json CompletionsWriter::choice(const Passage& passage) const {
  Json result = {{"index", passage.choice}};
  if (is_chat()) {
    result[options_.stream ? "delta" : "message"] = message(passage);
  } else {
    result["text"] = passage.reply.content;
  }
  result["logprobs"] = nullptr;
  result["finish_reason"] = passage.ending ? Json(name_of(*passage.ending)) : Json();
  if (options_.return_token_ids) {
    if (!is_chat() && passage.prompt != nullptr) result["prompt_token_ids"] = *passage.prompt;
    Json& ids = result["token_ids"] = Json::array();
    for (const Token& token : passage.tokens) ids.push_back(token.id);
  }
  if (options_.prompt_logprobs && !is_chat()) result["prompt_logprobs"] = prompt_logprobs(passage);
  if (options_.logprobs) {
    result["logprobs"] = is_chat() ? chat_logprobs(passage) : text_logprobs(passage);
  }
  return result;
}

Json CompletionsWriter::message(const Passage& passage) const {
  const Reply& reply = passage.reply;
  Json result = Json::object();
  if (!options_.stream) {
    result = {{"role", "assistant"},
              {"content", reply.empty() ? Json("") : Json()},
              {"refusal", nullptr},
              {"reasoning_content", nullptr},
              {"reasoning", nullptr}};
  }
  if (!reply.content.empty()) result["content"] = reply.content;
  if (!reply.reasoning.empty()) {
    result["reasoning_content"] = reply.reasoning;
    result["reasoning"] = reply.reasoning;
  }
  int index = passage.calls_before;
  for (const ToolCall& call : reply.calls) {
    if (call.name.empty()) {
      result["tool_calls"].push_back(
          {{"index", index - 1}, {"function", {{"arguments", call.arguments}}}});
      continue;
    }
    Json entry = {{"id", random_id("call_")},
                  {"type", "function"},
                  {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
    if (options_.stream) entry["index"] = index++;
    result["tool_calls"].push_back(std::move(entry));
  }
  return result;
}

Json CompletionsWriter::chat_logprobs(const Passage& passage) const {
  const auto describe = [&](TokenId id, float logprob) -> Json {
    const std::string bytes = token_bytes_(id);
    return {{"token", options_.tokens_as_ids ? id_as_token(id) : bytes},
            {"logprob", finite(logprob)},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  };
  Json content = Json::array();
  for (const Token& token : passage.tokens) {
    Json entry = describe(token.id, token.logprob);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const TokenLogprob& other : token.top) top.push_back(describe(other.id, other.logprob));
    content.push_back(std::move(entry));
  }
  return {{"content", std::move(content)}, {"refusal", nullptr}};
}

/// A token's rank is known only among the alternatives.
Json CompletionsWriter::prompt_logprobs(const Passage& passage) const {
  Json entries = Json::array({nullptr});
  for (const Token& token : passage.scored) {
    Json& entry = entries.emplace_back();
    const auto add = [&](TokenId id, float logprob, const Json& rank) {
      entry[std::to_string(id)] = {
          {"logprob", finite(logprob)}, {"rank", rank}, {"decoded_token", token_bytes_(id)}};
    };
    add(token.id, token.logprob, nullptr);
    for (size_t i = 0; i < token.top.size(); ++i) add(token.top[i].id, token.top[i].logprob, i + 1);
  }
  return entries;
}

Json CompletionsWriter::text_logprobs(const Passage& passage) const {
  const auto name = [&](TokenId id) {
    const std::string bytes = options_.tokens_as_ids ? "" : token_bytes_(id);
    return bytes.empty() ? id_as_token(id) : spelled(bytes);
  };
  Json tokens = Json::array();
  Json logprobs = Json::array();
  Json tops = Json::array();
  Json offsets = Json::array();
  size_t offset = passage.characters_before;
  const auto add = [&](const Token& token) {
    Json top = Json::object();
    for (const TokenLogprob& other : token.top) top.emplace(name(other.id), finite(other.logprob));
    top[name(token.id)] = finite(token.logprob);  // always listed, even if unlikely
    tokens.push_back(name(token.id));
    logprobs.push_back(finite(token.logprob));
    tops.push_back(std::move(top));
    offsets.push_back(offset);
    offset += utf8::count_characters(token_bytes_(token.id));
  };
  if (options_.echo && passage.prompt != nullptr) {
    add({.id = passage.prompt->front()});
    logprobs[0] = tops[0] = nullptr;  // nothing precedes it
    for (const Token& token : passage.scored) add(token);
  }
  for (const Token& token : passage.tokens) add(token);
  return {{"tokens", std::move(tokens)},
          {"token_logprobs", std::move(logprobs)},
          {"top_logprobs", std::move(tops)},
          {"text_offset", std::move(offsets)}};
}

}  // namespace tandem::server
