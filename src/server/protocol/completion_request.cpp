#include "server/protocol/completion_request.hpp"

#include <charconv>

#include "core/sampling.hpp"
#include "server/protocol/api_error.hpp"
#include "server/protocol/chat_prompt.hpp"
#include "server/protocol/json.hpp"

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
    {"response_format", R"({"type":"text"})"},
    {"structured_outputs", "{}"},
    {"guided_json"},
    {"guided_regex"},
    {"guided_choice"},
    {"guided_grammar"},
    {"structural_tag"},
    {"json_schema"},
    {"regex"},
    {"ebnf"},
    {"grammar"},
    {"functions", "[]"},
    {"function_call", R"("none")"},
    {"audio"},
    {"modalities", R"(["text"])"},
    {"web_search_options"},
    {"verbosity", R"("medium")"},
    {"suffix", R"("")"},
    {"use_beam_search", "false"},
    {"length_penalty", "1"},
    {"typical_p", "1"},
    {"prompt_logprobs"},
    {"prompt_embeds"},
    {"truncate_prompt_tokens"},
    {"allowed_token_ids"},
    {"bad_words", "[]"},
    {"logits_processors", "[]"},
    {"thinking_token_budget"},
    {"include_stop_str_in_output", "false"},
    {"include_reasoning", "true"},
    {"continue_final_message", "false"},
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
  refuse_field(name, "is {}, which is not supported; leave it out{}{}", shown(*value),
               neutral == "null" ? "" : ", or give ", neutral == "null" ? "" : neutral);
}

void refuse_unsupported(const Fields& body, Endpoint endpoint) {
  for (const Unsupported& field : kUnsupported) require_neutral(body, field.name, field.neutral);
  const bool chat = endpoint == Endpoint::kChat;
  require_neutral(body, "add_special_tokens", chat ? "false" : "true");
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
      .parallel_tool_calls = body.flag("parallel_tool_calls").value_or(true)};
}

ToolFormat read_tool_choice(const Fields& body, const Dialect& dialect) {
  const Json* choice = body.find("tool_choice");
  if (choice != nullptr && *choice == "none") return ToolFormat::kNone;
  if (choice != nullptr && *choice != "auto") {
    refuse_field("tool_choice", R"(is {}, but a call cannot be forced; give "auto" or "none")",
                 shown(*choice));
  }
  if (body.array("tools").empty()) return ToolFormat::kNone;
  if (dialect.tool_format == ToolFormat::kNone) {
    refuse_field("tools",
                 "cannot be used, as this model's chat template writes calls in neither Qwen's "
                 "format nor DeepSeek's; leave them out");
  }
  return dialect.tool_format;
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
  request.response.tool_format = read_tool_choice(body, dialect);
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
  if (request.response.echo && request.response.logprobs) {
    refuse_field("echo",
                 "with logprobs is not supported, as the prompt's log-probabilities are not "
                 "computed; leave one of them out");
  }
}

}  // namespace

CompletionRequest read_completion_request(const Json& json, Endpoint endpoint,
                                          const Dialect& dialect) {
  const Fields body(json);
  refuse_unsupported(body, endpoint);
  CompletionRequest request{.settings = read_settings(body),
                            .n = body.integer("n", 1, kMaxChoices).value_or(1),
                            .response = read_response_options(body, endpoint)};
  if (const auto best_of = body.integer("best_of", 1); best_of && *best_of > request.n) {
    refuse_field("best_of", "is {}, which is not supported; leave it out, and use n", *best_of);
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
    if (const std::optional<int> most = body.integer(name, 1)) {
      request.settings.max_tokens = most;
      request.max_tokens_field = name;
    }
  }
  // Some tokenizers mark the tags around a call as special.
  request.settings.skip_special_tokens = body.flag("skip_special_tokens").value_or(true) &&
                                         request.response.tool_format == ToolFormat::kNone;
  return request;
}

Request read_tokenize_request(const Json& json, const Dialect& dialect) {
  const Fields body(json);
  const bool chat = body.find("messages") != nullptr;
  refuse_unsupported(body, chat ? Endpoint::kChat : Endpoint::kText);
  if (chat) return read_chat_prompt(body, dialect);
  body.require("prompt");
  return {.prompt = *body.text("prompt")};
}

}  // namespace tandem::server
