#include "server/protocol/completion.hpp"

#include <algorithm>
#include <utility>

#include "core/request_limits.hpp"
#include "server/protocol/api_error.hpp"
#include "util/utf8.hpp"

namespace tandem::server {
namespace {

constexpr size_t kTokensAtOnce = 256;

/// With no `prompt`, it was too long to count.
void check_fit(const std::optional<Prompt>& prompt, const CompletionRequest& request, int context) {
  const size_t prompt_tokens = prompt ? prompt->token_ids.size() : most_counted_tokens(context);
  const bool asked = !request.max_tokens_field.empty();
  const size_t answer = asked ? *request.settings.max_tokens : 1;
  if (prompt_tokens + answer <= static_cast<size_t>(context)) return;
  // Clients such as LiteLLM know this error by OpenAI's opening words.
  std::string message = fmt::format(
      "This model's maximum context length is {} tokens, but the prompt has {}{} tokens", context,
      prompt ? "" : "over ", prompt_tokens);
  std::string field = request.response.endpoint == Endpoint::kChat ? "messages" : "prompt";
  if (asked && prompt) {
    message += fmt::format(" and {} is {}, {} in all", request.max_tokens_field, answer,
                           prompt_tokens + answer);
  }
  if (prompt_tokens < static_cast<size_t>(context)) {
    field = request.max_tokens_field;
    message += fmt::format("; shorten the prompt, or ask for at most {}", context - prompt_tokens);
  } else {
    message += "; shorten the prompt, to leave room for an answer";
  }
  throw ApiError(400, message, field, "context_length_exceeded");
}

std::optional<Prompt> prepare(Engine& engine, const Request& prompt, bool needs_text) {
  if (prompt.prompt_token_ids.empty()) {
    return engine.tokenize_within(prompt, most_counted_tokens(engine.info().max_model_len));
  }
  return Prompt{needs_text ? engine.detokenize(prompt.prompt_token_ids) : "",
                prompt.prompt_token_ids};
}

}  // namespace

Completion::Completion(Engine& engine, const CompletionRequest& request, const Dialect& dialect,
                       std::string model, Metrics& metrics, Clock::time_point arrived,
                       std::shared_ptr<void> place)
    : engine_(engine),
      metrics_(metrics),
      options_(request.response),
      writer_(options_, std::move(model), [&engine](TokenId id) { return engine.token_bytes(id); }),
      place_(std::move(place)),
      min_tokens_(request.settings.min_tokens) {
  std::vector<Prompt> prompts;
  for (const Request& prompt : request.prompts) {
    std::optional<Prompt> prepared = prepare(engine, prompt, options_.echo);
    check_fit(prepared, request, engine.info().max_model_len);
    prompts.push_back(std::move(*prepared));
  }

  Request submitted = request.settings;
  const std::optional<uint64_t> seed = request.settings.sampling.seed;
  choices_.reserve(prompts.size() * request.n);
  for (Prompt& prompt : prompts) {
    const Reasoning reasoning = options_.endpoint == Endpoint::kChat
                                    ? dialect.reasoning_after(prompt.text)
                                    : Reasoning::kNever;
    // Only the parser knows where the answer begins. A stop string with the tag asks for less.
    std::vector<std::string> answer_stops;
    submitted.stop.clear();
    for (const std::string& stop : request.settings.stop) {
      const bool anywhere =
          reasoning == Reasoning::kNever || stop.find(marker::kThinkEnd) != std::string::npos;
      (anywhere ? submitted.stop : answer_stops).push_back(stop);
    }
    submitted.prompt_token_ids = std::move(prompt.token_ids);
    const auto prompt_tokens = static_cast<int>(submitted.prompt_token_ids.size());
    usage_.prompt_tokens += prompt_tokens;
    for (int i = 0; i < request.n; ++i) {
      if (seed) submitted.sampling.seed = *seed + i;
      choices_.push_back({.generation = engine.generate(submitted),
                          .parser = ReplyParser(reasoning, options_.tool_format, answer_stops),
                          .unsent = {.choice = static_cast<int>(choices_.size())},
                          .counts_prompt = i == 0,
                          .timeline = {.arrived = arrived, .prompt_tokens = prompt_tokens}});
      Choice& choice = choices_.back();
      choice.unsent.prompt = &choice.generation.prompt_token_ids();
      if (options_.echo) choice.unsent.reply.content = prompt.text;
    }
  }
  open_choices_ = choices_.size();
}

Completion::~Completion() {
  for (Choice& choice : choices_) close(choice, Ending::kAbort);
}

void Completion::on_ready(const std::function<void()>& wake) {
  for (Choice& choice : choices_) choice.generation.on_ready(wake);
}

void Completion::open_stream(std::vector<std::string>& chunks) {
  if (std::exchange(opened_, true) || !streams() || options_.endpoint != Endpoint::kChat) return;
  for (const Choice& choice : choices_) {
    chunks.push_back(writer_.opening_chunk(choice.unsent, usage_));
  }
}

bool Completion::advance(std::vector<std::string>& chunks) {
  const size_t share = std::max<size_t>(1, kTokensAtOnce / choices_.size());
  bool more = false;
  for (Choice& choice : choices_) {
    for (size_t taken = 0; choice.open && choice.generation.ready(); ++taken) {
      if (taken == share) {
        more = true;
        break;
      }
      try {
        take(choice, choice.generation.next().value(), chunks);
      } catch (...) {
        for (Choice& any : choices_) close(any, Ending::kError);
        throw;
      }
    }
  }
  return more;
}

void Completion::take(Choice& choice, Token token, std::vector<std::string>& chunks) {
  if (choice.timeline.tokens == 0 && choice.counts_prompt) {
    usage_.cached_tokens += choice.generation.cached_tokens();
  }
  ++usage_.completion_tokens;
  metrics_.count_token(choice.timeline);
  const bool may_stop = choice.timeline.tokens >= min_tokens_;
  choice.parser.push(token.text, choice.unsent.reply, may_stop);
  if (token.skipped) {
    choice.parser.push_hidden(engine_.token_bytes(token.id), choice.unsent.reply, may_stop);
  }
  std::optional<Ending> ending;
  if (choice.parser.stopped()) {
    ending = Ending::kStop;
  } else if (token.finish_reason) {
    ending = token.finish_reason == FinishReason::kStop ? Ending::kStop : Ending::kLength;
  }
  if (options_.logprobs || options_.return_token_ids) {
    choice.unsent.tokens.push_back(std::move(token));
  }
  settle(choice, ending, chunks);
}

void Completion::abort(std::vector<std::string>& chunks) {
  for (Choice& choice : choices_) {
    if (choice.open) settle(choice, Ending::kAbort, chunks);
  }
}

void Completion::settle(Choice& choice, std::optional<Ending> ending,
                        std::vector<std::string>& chunks) {
  Passage& unsent = choice.unsent;
  std::vector<ToolCall>& calls = unsent.reply.calls;
  if (ending) choice.parser.finish(unsent.reply, ending != Ending::kStop);
  if (!options_.parallel_tool_calls && unsent.calls_before + calls.size() > 1) {
    calls.resize(1 - unsent.calls_before);
  }
  const int all_calls = unsent.calls_before + static_cast<int>(calls.size());
  if (ending) {
    close(choice, *ending);
    unsent.ending = ending == Ending::kStop && all_calls > 0 ? Ending::kToolCalls : ending;
  }
  if (!streams()) return;

  // Not before the first token, or a load generator would take the role for one.
  open_stream(chunks);
  const bool is_text = options_.endpoint == Endpoint::kText;
  if (!is_text && !ending && unsent.reply.empty() && unsent.tokens.empty()) return;
  chunks.push_back(writer_.chunk(unsent, usage_));
  if (done() && options_.include_usage) chunks.push_back(writer_.usage_chunk(usage_));

  size_t characters = unsent.characters_before;
  if (is_text && options_.logprobs) {
    for (const Token& token : unsent.tokens) {
      characters += utf8::count_characters(engine_.token_bytes(token.id));
    }
  }
  unsent = {.choice = unsent.choice, .calls_before = all_calls, .characters_before = characters};
}

void Completion::close(Choice& choice, Ending ending) {
  if (!std::exchange(choice.open, false)) return;
  choice.generation.cancel();
  metrics_.count_ending(choice.timeline, name_of(ending));
  if (--open_choices_ == 0) place_.reset();
}

std::string Completion::body() const {
  std::vector<const Passage*> passages;
  passages.reserve(choices_.size());
  for (const Choice& choice : choices_) passages.push_back(&choice.unsent);
  return writer_.whole(passages, usage_);
}

}  // namespace tandem::server
