#include "server/protocol/completion_request.hpp"

#include <charconv>

#include "core/sampling.hpp"
#include "server/protocol/api_error.hpp"
#include "server/protocol/chat_prompt.hpp"
#include "server/protocol/constraint_fields.hpp"
#include "server/protocol/json.hpp"
#include "server/protocol/messages.hpp"
#include "server/protocol/responses.hpp"

namespace tandem::server {
namespace {

constexpr int kDefaultTextTokens = 16;
constexpr size_t kMaxSaltBytes = 1024;

/// A field of OpenAI's, vLLM's or SGLang's that would change the answer, and is not implemented.
struct Unsupported {
  const char* name;
  const char* neutral = "null";  ///< JSON for the value that asks for nothing.
};

constexpr Unsupported kUnsupported[] = {
    {"functions", "[]"},
    {"audio"},
    {"modalities", R"(["text"])"},
    {"web_search_options"},
    {"verbosity", R"("medium")"},
    {"suffix", R"("")"},
    {"use_beam_search", "false"},
    {"length_penalty", "1"},
    {"typical_p", "1"},
    {"prompt_embeds"},
    {"allowed_token_ids"},
    {"bad_words", "[]"},
    {"logits_processors", "[]"},
    {"thinking_token_budget", "-1"},
    {"include_reasoning", "true"},
    {"chat_template"},
    {"documents", "[]"},
    {"stop_regex", "[]"},
    {"repetition_detection"},
    {"logprob_token_ids", "[]"},
    {"lora_path"},
};

void require_neutral(const Fields& body, const char* name, std::string_view neutral) {
  const Json* value = body.find(name);
  if (value == nullptr || *value == Json::parse(neutral)) return;
  if (neutral != "true" && asks_nothing(*value)) return;
  refuse_field(name, "is {}, which is not supported; leave it out{}{}", shown(*value),
               neutral == "null" ? "" : ", or give ", neutral == "null" ? "" : neutral);
}

void refuse_unsupported(const Fields& body, Endpoint endpoint) {
  for (const Unsupported& field : kUnsupported) require_neutral(body, field.name, field.neutral);
  // With no functions, the model has nothing to choose.
  if (body.find("function_call") == nullptr || body.require("function_call") != "auto") {
    require_neutral(body, "function_call", R"("none")");
  }
  const bool chat = endpoint == Endpoint::kChat;
  require_neutral(body, chat ? "echo" : "tools", chat ? "false" : "[]");
}

std::optional<uint64_t> read_seed(const Fields& body) {
  const Json* seed = body.find("seed");
  if (seed == nullptr) return std::nullopt;
  if (!seed->is_number_integer()) refuse_field("seed", "is {}; give a whole number", shown(*seed));
  if (!seed->is_number_unsigned() && *seed == -1) return std::nullopt;  // as in vLLM
  return seed->get<uint64_t>();
}

std::map<TokenId, float> read_logit_bias(const Fields& body) {
  const Fields biases = body.object("logit_bias");
  std::map<TokenId, float> result;
  const Json* given = body.find("logit_bias");
  if (given == nullptr) return result;
  for (const auto& entry : given->items()) {
    const std::string& key = entry.key();
    TokenId id = -1;
    if (std::from_chars(key.data(), key.data() + key.size(), id).ptr != key.data() + key.size() ||
        id < 0) {
      refuse_field("logit_bias", "has the key {}; give token ids as keys", shown(key));
    }
    result[id] = biases.number(key.c_str()).value_or(0);
  }
  return result;
}

std::vector<std::string> read_stop(const Fields& body) {
  const Json* given = body.find("stop");
  if (given == nullptr) return {};
  const Json list = given->is_array() ? *given : Json::array({*given});
  if (list.size() > kMaxStopStrings) {
    refuse_field("stop", "holds {} strings; give at most {}", list.size(), kMaxStopStrings);
  }
  std::vector<std::string> stop;
  for (const Json& entry : list) {
    if (!entry.is_string() || entry.get_ref<const std::string&>().size() > kMaxStopBytes) {
      refuse_field("stop", "holds {}; give strings of at most {} bytes", shown(entry),
                   kMaxStopBytes);
    }
    if (!is_empty_string(entry)) stop.push_back(entry.get<std::string>());
  }
  return stop;
}

/// The engine checks the ranges of the sampling values.
Request read_settings(const Fields& body) {
  Request settings;
  settings.sampling = {.temperature = body.number("temperature"),
                       .top_p = body.number("top_p"),
                       .top_k = body.integer("top_k", -1),
                       .min_p = body.number("min_p"),
                       .repetition_penalty = body.number("repetition_penalty"),
                       .presence_penalty = body.number("presence_penalty").value_or(0),
                       .frequency_penalty = body.number("frequency_penalty").value_or(0),
                       .seed = read_seed(body),
                       .logit_bias = read_logit_bias(body)};
  settings.stop = read_stop(body);
  settings.ignore_eos = body.flag("ignore_eos").value_or(false);
  settings.min_tokens = body.integer("min_tokens", 0).value_or(0);
  settings.stop_token_ids = read_token_ids(body.array("stop_token_ids"), "stop_token_ids");
  settings.include_stop_str_in_output = body.flag("include_stop_str_in_output").value_or(false);
  settings.prompt_logprobs = body.integer("prompt_logprobs", 0, kMaxTopLogprobs);
  settings.structured_outputs = read_format(body);
  settings.sample_by_default = true;
  settings.cache_salt = body.text("cache_salt").value_or("");
  if (settings.cache_salt.size() > kMaxSaltBytes) {
    refuse_field("cache_salt", "is over {} bytes; shorten it", kMaxSaltBytes);
  }
  return settings;
}

ResponseOptions read_response_options(const Fields& body, Endpoint endpoint) {
  const Fields stream_options = body.object("stream_options");
  const bool usage = stream_options.flag("include_usage").value_or(false);
  return {
      .endpoint = endpoint,
      .stream = body.flag("stream").value_or(false),
      .include_usage = usage,
      .continuous_usage = usage && stream_options.flag("continuous_usage_stats").value_or(false),
      .echo = body.flag("echo").value_or(false),
      .return_token_ids = body.flag("return_token_ids").value_or(false),
      .tokens_as_ids = body.flag("return_tokens_as_token_ids").value_or(false),
      .prompt_logprobs = body.find("prompt_logprobs") != nullptr,
      .parallel_tool_calls = body.flag("parallel_tool_calls").value_or(true)};
}

Request read_text_prompt(const Json& prompt) {
  if (!prompt.is_string() && !prompt.is_array()) {
    refuse_field("prompt", "holds {}; give text, token ids, or a list of either", shown(prompt));
  }
  if (prompt.empty() || is_empty_string(prompt)) {
    refuse_field("prompt", "is empty; give text or token ids");
  }
  if (prompt.is_string()) return {.prompt = prompt.get<std::string>()};
  return {.prompt_token_ids = read_token_ids(prompt, "prompt")};
}

void read_chat_fields(const Fields& body, const Dialect& dialect, CompletionRequest& request) {
  request.response.calls = read_tool_choice(body, dialect, request.settings.structured_outputs);
  request.response.calls.in_parts = request.response.stream;
  request.prompts = {read_chat_prompt(body, dialect)};
  request.response.logprobs = body.flag("logprobs").value_or(false);
  request.settings.top_logprobs = body.integer("top_logprobs", 0, kMaxTopLogprobs).value_or(0);
  if (request.settings.top_logprobs > 0 && !request.response.logprobs) {
    refuse_field("top_logprobs", "needs logprobs; set logprobs to true");
  }
}

void read_text_fields(const Fields& body, CompletionRequest& request) {
  const Json& prompt = body.require("prompt");
  const bool several = prompt.is_array() && !prompt.empty() && !prompt.front().is_number();
  if (several && prompt.size() * request.n > kMaxChoices) {
    refuse_field("prompt", "holds {} prompts and n is {}; ask for at most {} choices in all",
                 prompt.size(), request.n, kMaxChoices);
  }
  if (several) {
    for (const Json& one : prompt) request.prompts.push_back(read_text_prompt(one));
  } else {
    request.prompts = {read_text_prompt(prompt)};
  }
  // Some clients send chat's boolean here.
  const Json* given = body.find("logprobs");
  if (given != nullptr && given->is_boolean()) {
    request.response.logprobs = given->get<bool>();
  } else if (const std::optional<int> top = body.integer("logprobs", 0, kMaxTopLogprobs)) {
    request.response.logprobs = true;
    request.settings.top_logprobs = *top;
  }
  if (request.response.echo && request.response.logprobs && !request.response.prompt_logprobs) {
    request.settings.prompt_logprobs = request.settings.top_logprobs;
  }
  for (Request& one : request.prompts) one.add_special_tokens = body.flag("add_special_tokens");
}

}  // namespace

CompletionRequest read_completion_request(const Json& json, Endpoint endpoint,
                                          const Dialect& dialect) {
  if (endpoint == Endpoint::kResponses) return read_responses_request(json, dialect);
  if (endpoint == Endpoint::kMessages) return read_messages_request(json, dialect);
  const Fields body(json);
  refuse_unsupported(body, endpoint);
  CompletionRequest request{.settings = read_settings(body),
                            .n = body.integer("n", 1, kMaxChoices).value_or(1),
                            .response = read_response_options(body, endpoint)};
  if (const auto best_of = body.integer("best_of", 1); best_of && *best_of > request.n) {
    refuse_field("best_of", "is {}, which is not supported; leave it out, and use n", *best_of);
  }
  if (const auto kept = body.integer("truncate_prompt_tokens", -1); kept != 0)
    request.kept_prompt_tokens = kept;
  if (request.response.stream && request.response.prompt_logprobs) {
    refuse_field("prompt_logprobs",
                 "cannot be streamed; leave out stream, or use echo with logprobs");
  }
  if (endpoint == Endpoint::kChat) {
    read_chat_fields(body, dialect, request);
  } else {
    read_text_fields(body, request);
    // An explicit null lifts OpenAI's default.
    if (!json.contains("max_tokens")) {
      request.settings.max_tokens = std::max(kDefaultTextTokens, request.settings.min_tokens);
    }
  }
  for (const char* name : {"max_tokens", "max_completion_tokens"}) {
    if (const std::optional<int> most = body.integer(name, request.response.echo ? 0 : 1)) {
      request.response.prompt_only = *most == 0;
      request.settings.max_tokens = std::max(*most, 1);
      request.max_tokens_field = name;
    }
  }
  // Some tokenizers mark the tags around a call as special.
  request.settings.skip_special_tokens = body.flag("skip_special_tokens").value_or(true) &&
                                         request.response.calls.format == ToolFormat::kNone;
  return request;
}

void copy_shared_fields(const Fields& body, Json& chat) {
  for (const char* name :
       {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty",
        "frequency_penalty", "logit_bias", "seed", "min_tokens", "ignore_eos", "stop_token_ids",
        "cache_salt", "chat_template_kwargs", "truncate_prompt_tokens",
        "include_stop_str_in_output"}) {
    body.copy(name, chat);
  }
  for (const char* name : kFormatFields) body.copy(name, chat);
  // So that they are refused as in a chat.
  for (const Unsupported& field : kUnsupported) body.copy(field.name, chat);
}

Request read_tokenize_request(const Json& json, const Dialect& dialect) {
  const Fields body(json);
  const bool chat = body.find("messages") != nullptr;
  refuse_unsupported(body, chat ? Endpoint::kChat : Endpoint::kText);
  if (chat) return read_chat_prompt(body, dialect);
  body.require("prompt");
  return {.prompt = *body.text("prompt"), .add_special_tokens = body.flag("add_special_tokens")};
}

}  // namespace tandem::server
