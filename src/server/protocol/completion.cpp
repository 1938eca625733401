#include "server/protocol/completion.hpp"

#include <algorithm>
#include <atomic>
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
  constexpr const char* kPromptFields[] = {"messages", "prompt", "input", "messages"};
  std::string field = kPromptFields[static_cast<int>(request.response.endpoint)];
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

std::optional<Prompt> prepare(Engine& engine, const Request& given,
                              const CompletionRequest& request) {
  const int context = engine.info().max_model_len;
  const std::optional<int> asked = request.kept_prompt_tokens;
  std::optional<Prompt> prompt = Prompt{.token_ids = given.prompt_token_ids};
  if (given.prompt_token_ids.empty()) {
    prompt = asked ? tokenize_whole(engine, given)
                   : engine.tokenize_within(given, most_counted_tokens(context));
  }
  if (!prompt) return prompt;
  std::vector<TokenId>& ids = prompt->token_ids;
  const int answer = request.max_tokens_field.empty() ? 1 : request.settings.max_tokens.value_or(1);
  const int64_t kept = asked == -1 ? std::max(context - answer, 1) : asked.value_or(ids.size());
  const bool cut = kept < std::ssize(ids);
  if (cut) ids.erase(ids.begin(), ids.end() - kept);
  if (request.response.echo && (cut || prompt->text.empty())) prompt->text = engine.detokenize(ids);
  return prompt;
}

/// Each choice holds its own copy of its prompt, and of all that the response says about it.
void check_copies(size_t prompt_tokens, const CompletionRequest& request) {
  constexpr size_t kMostPlainTokens = size_t{1} << 24;
  const std::optional<int> alternatives = request.settings.prompt_logprobs;
  const bool shown = request.response.echo || request.response.return_token_ids;
  const size_t most = kMostPlainTokens / (alternatives ? 16 * (2 + *alternatives) : shown ? 4 : 1);
  if (prompt_tokens * request.n <= most) return;
  throw ApiError(400, fmt::format("the prompts of all choices hold over {} tokens{}; lower n{}, or "
                                  "split the request",
                                  most, alternatives ? " to score" : "",
                                  alternatives > 0 ? " or the number of log-probabilities" : ""));
}

}  // namespace

Prompt tokenize_whole(const Engine& engine, const Request& request) {
  const size_t most = std::max(1 << 20, engine.info().max_model_len);
  if (std::optional<Prompt> prompt = engine.tokenize_within(request, most))
    return std::move(*prompt);
  throw ApiError(400, fmt::format("the prompt has over {} tokens; send it in parts", most));
}

Completion::Completion(Engine& engine, const CompletionRequest& request, const Dialect& dialect,
                       std::string model, Metrics& metrics, Clock::time_point arrived,
                       std::shared_ptr<void> place)
    : engine_(engine),
      metrics_(metrics),
      options_(request.response),
      writer_(ResponseWriter::make(options_, std::move(model),
                                   [&engine](TokenId id) { return engine.token_bytes(id); })),
      place_(std::move(place)),
      min_tokens_(request.settings.min_tokens),
      include_stop_(request.settings.include_stop_str_in_output),
      constrained_(!request.settings.structured_outputs.empty()) {
  std::vector<Prompt> prompts;
  size_t all_tokens = 0;
  for (const Request& prompt : request.prompts) {
    std::optional<Prompt> prepared = prepare(engine, prompt, request);
    check_fit(prepared, request, engine.info().max_model_len);
    check_copies(all_tokens += prepared->token_ids.size(), request);
    prompts.push_back(std::move(*prepared));
  }

  static std::atomic<uint64_t> groups = 0;
  Request submitted = request.settings;
  if (prompts.size() * request.n > 1) submitted.group = ++groups;
  const std::optional<uint64_t> seed = request.settings.sampling.seed;
  choices_.reserve(prompts.size() * request.n);
  for (Prompt& prompt : prompts) {
    const Reasoning reasoning = options_.endpoint != Endpoint::kText
                                    ? dialect.reasoning_after(prompt.text)
                                    : Reasoning::kNever;
    submitted.structured_outputs.reasoning = reasoning;
    // Only the parser knows where the answer begins. A stop string with the tag asks for less.
    std::vector<std::string> answer_stops;
    submitted.stop.clear();
    for (const std::string& stop : request.settings.stop) {
      const bool anywhere =
          reasoning == Reasoning::kNever || stop.find(marker::kThinkEnd) != std::string::npos;
      // Anthropic's response names the string, which only the parser tells.
      (anywhere && options_.endpoint != Endpoint::kMessages ? submitted.stop : answer_stops)
          .push_back(stop);
    }
    submitted.prompt_token_ids = std::move(prompt.token_ids);
    const auto prompt_tokens = static_cast<int>(submitted.prompt_token_ids.size());
    usage_.prompt_tokens += prompt_tokens;
    for (int i = 0; i < request.n; ++i) {
      if (seed) submitted.sampling.seed = *seed + i;
      choices_.push_back({.generation = engine.generate(submitted),
                          .parser = ReplyParser(reasoning, options_.calls, answer_stops),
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

void Completion::open_stream(Events& events) {
  if (std::exchange(opened_, true)) return;
  for (const Choice& choice : choices_) writer_->open(choice.unsent, usage_, events);
}

bool Completion::advance(Events& events) {
  const size_t share = std::max<size_t>(1, kTokensAtOnce / choices_.size());
  bool more = false;
  for (Choice& choice : choices_) {
    for (size_t taken = 0; choice.open && choice.generation.ready(); ++taken) {
      if (taken == share) {
        more = true;
        break;
      }
      try {
        take(choice, choice.generation.next().value(), events);
      } catch (...) {
        for (Choice& any : choices_) close(any, Ending::kError);
        throw;
      }
    }
  }
  return more;
}

void Completion::take(Choice& choice, Token token, Events& events) {
  if (choice.timeline.tokens == 0) {
    if (choice.counts_prompt) usage_.cached_tokens += choice.generation.cached_tokens();
    choice.timeline.prefill_seconds = choice.generation.prefill_seconds();
    choice.unsent.scored = choice.generation.prompt_logprobs();
  }
  if (options_.prompt_only) return settle(choice, Ending::kLength, events);
  ++usage_.completion_tokens;
  metrics_.count_token(choice.timeline);
  const bool may_stop = choice.timeline.tokens >= min_tokens_;
  const size_t reasoned = choice.unsent.reply.reasoning.size();
  choice.parser.push(token.text, choice.unsent.reply, may_stop);
  if (token.skipped) {
    choice.parser.push_hidden(engine_.token_bytes(token.id), choice.unsent.reply, may_stop);
  }
  if (choice.unsent.reply.reasoning.size() > reasoned) ++usage_.reasoning_tokens;
  std::optional<Ending> ending;
  if (choice.parser.stopped()) {
    choice.unsent.stop_string = choice.parser.stop_string();
    if (include_stop_) choice.unsent.reply.content += choice.unsent.stop_string;
    ending = Ending::kStop;
  } else if (token.finish_reason) {
    ending = token.finish_reason == FinishReason::kStop ? Ending::kStop : Ending::kLength;
  }
  if (options_.logprobs || options_.return_token_ids) {
    choice.unsent.tokens.push_back(std::move(token));
  }
  settle(choice, ending, events);
}

void Completion::abort(Events& events) {
  for (Choice& choice : choices_) {
    if (choice.open) settle(choice, Ending::kAbort, events);
  }
}

void Completion::settle(Choice& choice, std::optional<Ending> ending, Events& events) {
  Passage& unsent = choice.unsent;
  std::vector<ToolCall>& calls = unsent.reply.calls;
  if (ending) choice.parser.finish(unsent.reply, ending != Ending::kStop);
  // Unstreamed calls pile up, and are counted anew each time.
  if (!streams()) choice.calls = 0;
  std::erase_if(calls, [&](const ToolCall& call) {
    if (!call.name.empty()) ++choice.calls;
    return !options_.parallel_tool_calls && choice.calls > 1;
  });
  const int all_calls = options_.parallel_tool_calls ? choice.calls : std::min(choice.calls, 1);
  if (ending) {
    close(choice, *ending);
    unsent.ending = ending == Ending::kStop && all_calls > 0 ? Ending::kToolCalls : ending;
  }
  if (!streams()) return;

  // Not before the first token, or a load generator would take the role for one.
  open_stream(events);
  const bool is_text = options_.endpoint == Endpoint::kText;
  if (!is_text && !ending && unsent.reply.empty() && unsent.tokens.empty()) return;
  writer_->add(unsent, usage_, done(), events);

  size_t characters = unsent.characters_before;
  if (is_text && options_.logprobs) {
    for (size_t i = 0; options_.echo && unsent.prompt != nullptr && i < unsent.prompt->size();
         ++i) {
      characters += utf8::count_characters(engine_.token_bytes((*unsent.prompt)[i]));
    }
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
  if (--open_choices_ > 0) return;
  place_.reset();
  const auto tokens = [](const Choice& one) { return one.timeline.tokens; };
  metrics_.count_request(tokens(*std::ranges::max_element(choices_, {}, tokens)));
}

std::string Completion::body() {
  std::vector<const Passage*> passages;
  passages.reserve(choices_.size());
  for (const Choice& choice : choices_) passages.push_back(&choice.unsent);
  return writer_->whole(passages, usage_);
}

}  // namespace tandem::server
