#include "server/protocol/api.hpp"

#include <algorithm>
#include <ctime>

#include "server/protocol/api_error.hpp"
#include "server/protocol/json.hpp"

namespace tandem::server {

Api::Api(Engine& engine, ApiOptions options)
    : engine_(engine),
      options_(std::move(options)),
      dialect_(Dialect::of(engine.info().chat_template, options_.parsers)),
      created_(std::time(nullptr)),
      metrics_(options_.model_names.at(0), options_.metrics_prefix) {}

void Api::check_model(const std::optional<std::string>& name) const {
  if (!name || name->empty() || std::ranges::count(options_.model_names, *name) > 0) return;
  throw ApiError(
      404,
      fmt::format("the model {} does not exist; use \"{}\"", shown(*name), options_.model_names[0]),
      "model", "model_not_found");
}

std::shared_ptr<void> Api::join_queue(int64_t choices) {
  int64_t open = open_choices_;
  do {
    // An idle server takes any request, or one with many choices could never run.
    if (open > 0 && choices > options_.max_open_choices - open) {
      throw ApiError(429,
                     fmt::format("the queue is full, with {} requests open; try again later", open),
                     "", "queue_full");
    }
  } while (!open_choices_.compare_exchange_weak(open, open + choices));
  return {nullptr, [this, choices](void* /*nothing*/) { open_choices_ -= choices; }};
}

std::unique_ptr<Completion> Api::complete(Endpoint endpoint, std::string_view body,
                                          Clock::time_point arrived, size_t caller) {
  const Json json = parse_body(body);
  check_model(Fields(json).text("model"));
  CompletionRequest request = read_completion_request(json, endpoint, dialect_);
  request.settings.cache_salt.insert(0, fmt::format("{}:", caller));
  return std::make_unique<Completion>(
      engine_, request, dialect_, options_.model_names[0], metrics_, arrived,
      join_queue(static_cast<int64_t>(request.prompts.size()) * request.n));
}

std::string Api::tokenize(std::string_view body) const {
  const Json json = parse_body(body);
  const Fields fields(json);
  check_model(fields.text("model"));
  const Request request = read_tokenize_request(json, dialect_);
  const bool empty = request.prompt.empty() && request.messages_json.empty();
  const std::vector<TokenId> ids =
      empty ? Prompt().token_ids : tokenize_whole(engine_, request).token_ids;
  Json texts;
  if (fields.flag("return_token_strs").value_or(false)) {
    texts = Json::array();
    for (const TokenId id : ids) texts.push_back(engine_.token_bytes(id));
  }
  return to_text({{"count", ids.size()},
                  {"max_model_len", engine_.info().max_model_len},
                  {"tokens", ids},
                  {"token_strs", std::move(texts)}});
}

std::string Api::count_tokens(std::string_view body) const {
  const Json json = parse_body(body);
  check_model(Fields(json).text("model"));
  const CompletionRequest request = read_completion_request(json, Endpoint::kMessages, dialect_);
  return to_text({{"input_tokens", tokenize_whole(engine_, request.prompts[0]).token_ids.size()}});
}

std::string Api::detokenize(std::string_view body) const {
  const Json json = parse_body(body);
  const Fields fields(json);
  check_model(fields.text("model"));
  const std::vector<TokenId> ids = read_token_ids(fields.require("tokens"), "tokens");
  const int vocab_size = engine_.info().vocab_size;
  constexpr size_t kMaxTextBytes = size_t{16} << 20;
  size_t bytes = 0;
  for (const TokenId id : ids) {
    if (id >= vocab_size) refuse_field("tokens", "holds {}; use ids below {}", id, vocab_size);
    bytes += engine_.token_bytes(id).size();
    if (bytes > kMaxTextBytes) {
      refuse_field("tokens", "make over {} bytes of text; send them in parts", kMaxTextBytes);
    }
  }
  return to_text({{"prompt", engine_.detokenize(ids)}});
}

std::string Api::tokenizer_info() const {
  const EngineInfo& info = engine_.info();
  if (!info.has_tokenizer) throw ApiError(404, "the model has no tokenizer.json; add one");
  Json body = {{"tokenizer_class", "PreTrainedTokenizerFast"},
               {"model_max_length", info.max_model_len}};
  for (const auto& [name, token] : info.special_tokens) body[name] = token;
  if (info.has_chat_template) body["chat_template"] = info.chat_template;
  return to_text(body);
}

Json Api::describe_model(const std::string& name) const {
  return {{"id", name},
          {"object", "model"},
          {"created", created_},
          {"owned_by", "tandem"},
          {"root", options_.model_source},
          {"parent", nullptr},
          {"max_model_len", engine_.info().max_model_len}};
}

std::string Api::models() const {
  Json list = Json::array();
  for (const std::string& name : options_.model_names) list.push_back(describe_model(name));
  return to_text({{"object", "list"}, {"data", std::move(list)}});
}

std::string Api::model(const std::string& name) const {
  check_model(name);
  return to_text(describe_model(name));
}

std::string quoted_text(std::string_view text) { return shown(text); }

}  // namespace tandem::server
