#include "engine/input_processor.hpp"

#include <algorithm>
#include <limits>
#include <random>

#include "core/markers.hpp"
#include "core/request_limits.hpp"
#include "grammar/structural_tag.hpp"
#include "util/files.hpp"
#include "util/strings.hpp"
#include "util/utf8.hpp"

namespace tandem {
namespace {

/// Below this, dividing by the temperature could overflow, and the draw is greedy anyway.
constexpr float kColdest = 1e-5F;

int clamp_to_int(int64_t value) {
  return static_cast<int>(std::clamp<int64_t>(value, -1, std::numeric_limits<int>::max()));
}

bool has_only_ids(const Request& request) {
  return request.messages.empty() && request.messages_json.empty() && request.prompt.empty() &&
         request.tools_json.empty() && request.chat_template_kwargs_json.empty();
}

}  // namespace

InputProcessor::InputProcessor(const std::filesystem::path& folder, const Config& config,
                               int64_t vocab_size, const EngineOptions& options)
    : folder_(folder), vocab_size_(vocab_size), seed_(options.seed) {
  // The files disagree about which tokens end an answer, so any of them does.
  const auto add_eos = [&](const Config& from) {
    for (const int64_t id : from.integers("eos_token_id")) eos_tokens_.push_back(clamp_to_int(id));
  };
  add_eos(config);
  if (const auto file = folder / "generation_config.json"; std::filesystem::exists(file)) {
    const Config generation = Config::load(file);
    add_eos(generation);
    if (options.generation_config == "auto") read_defaults(generation);
  }
  apply_generation_options(options);
  if (!options.tokenizer.empty() || !options.chat_template.empty() ||
      TextCodec::exists_in(folder)) {
    codec_.emplace(options.tokenizer.empty() ? folder.string() : options.tokenizer,
                   options.chat_template, options.default_chat_template_kwargs);
    if (const std::optional<TokenId> eos = codec_->eos_token()) eos_tokens_.push_back(*eos);
  }
  require_within<size_t>("the number of eos_token_id values", eos_tokens_.size(), 0,
                         kMaxStopTokens / 2);
}

void InputProcessor::read_defaults(const Config& generation) {
  const auto replace = [](auto& setting, const auto& given) {
    if (given) setting = *given;
  };
  replace(samples_by_default_, generation.flag("do_sample"));
  replace(defaults_.temperature, generation.number("temperature"));
  replace(defaults_.top_p, generation.number("top_p"));
  replace(defaults_.min_p, generation.number("min_p"));
  replace(defaults_.repetition_penalty, generation.number("repetition_penalty"));
  if (const auto top_k = generation.integer("top_k")) defaults_.top_k = clamp_to_int(*top_k);
  if (const auto most = generation.integer("max_new_tokens")) {
    default_max_tokens_ = clamp_to_int(*most);
  }
  try {
    check_settings({.sampling = defaults_, .max_tokens = default_max_tokens_});
  } catch (const Error& error) {
    refuse("{}: {}", generation.file(), error.what());
  }
}

void InputProcessor::apply_generation_options(const EngineOptions& options) {
  if (const std::string& source = options.generation_config; source != "auto" && source != "vllm") {
    const auto file = std::filesystem::path(source) / "generation_config.json";
    if (!is_present(file)) {
      refuse(
          "--generation-config is {}; give auto, vllm, or a folder with a generation_config.json",
          source);
    }
    read_defaults(Config::load(file));
  }
  if (options.override_generation_config.empty()) return;
  const Config given =
      Config::parse(options.override_generation_config, "--override-generation-config");
  for (const std::string& key : given.keys()) {
    if (is_among(key, {"temperature", "top_p", "top_k", "min_p"})) {
      samples_by_default_ = true;
    } else if (!is_among(key, {"do_sample", "repetition_penalty", "max_new_tokens"})) {
      refuse(
          "--override-generation-config does not take \"{}\"; use temperature, top_p, top_k, "
          "min_p, repetition_penalty, max_new_tokens or do_sample",
          key);
    }
  }
  read_defaults(given);
}

uint64_t InputProcessor::next_seed() const {
  // The stride keeps clear of the small seeds that requests give, and of their choices'.
  if (seed_) return *seed_ + ++seeds_drawn_ * 0x9e37'79b9'7f4a'7c15;
  std::random_device entropy;
  return uint64_t{entropy()} << 32 | entropy();
}

const TextCodec& InputProcessor::codec_for(const char* purpose) const {
  if (codec_) return *codec_;
  refuse("{} has no tokenizer.json, which {} needs; add it, or use token ids alone (--prompt-ids)",
         folder_.string(), purpose);
}

void InputProcessor::check_id(TokenId id, const char* place) const {
  if (is_in_vocabulary(id)) return;
  refuse("{} holds token id {}, outside the model's vocabulary; use ids from 0 to {}", place, id,
         vocab_size_ - 1);
}

Prompt InputProcessor::tokenize(const Request& request) const {
  return *tokenize_within(request, std::numeric_limits<size_t>::max());
}

std::optional<Prompt> InputProcessor::tokenize_within(const Request& request,
                                                      size_t max_tokens) const {
  if (codec_ || !has_only_ids(request))
    return codec_for("text").prepare_within(request, max_tokens);
  if (request.prompt_token_ids.size() > max_tokens) return std::nullopt;
  return Prompt{.token_ids = request.prompt_token_ids};
}

Prompt InputProcessor::encode(const Request& request, int context) const {
  const size_t most = most_counted_tokens(context);
  std::optional<Prompt> prompt = has_only_ids(request)
                                     ? Prompt{.token_ids = request.prompt_token_ids}
                                     : tokenize_within(request, most);
  if (!prompt) {
    refuse(
        "the prompt has over {} tokens, and the context holds {} including the answer; shorten the "
        "prompt, or raise --max-model-len if the model and the memory allow",
        most, context);
  }
  for (const TokenId id : prompt->token_ids) check_id(id, "the prompt");
  return std::move(*prompt);
}

std::vector<TokenId> InputProcessor::stop_tokens(const Request& request) const {
  std::vector<TokenId> ids = request.stop_token_ids;
  for (const TokenId id : ids) check_id(id, "stop_token_ids");
  // Nothing can follow the end of a grammar.
  if (!request.ignore_eos || !request.structured_outputs.empty()) {
    ids.insert(ids.end(), eos_tokens_.begin(), eos_tokens_.end());
  }
  return ids;
}

std::vector<RankedToken> InputProcessor::biases(const Request& request) const {
  std::vector<RankedToken> biases;
  for (const auto& [id, bias] : request.sampling.logit_bias) {
    check_id(id, "logit_bias");
    biases.push_back({id, bias});
  }
  return biases;
}

SamplingSettings InputProcessor::settle(const Request& request) const {
  const Sampling& asked = request.sampling;
  const auto pick = [&]<typename T>(std::optional<T> Sampling::*field, T neutral) {
    return (asked.*field).value_or((defaults_.*field).value_or(neutral));
  };
  // Asking for a filter means asking to sample, even of a model that is greedy by default.
  const bool samples = samples_by_default_.value_or(request.sample_by_default) ||
                       asked.temperature || asked.top_p || asked.top_k || asked.min_p;
  const float temperature = pick(&Sampling::temperature, 1.F);
  const int top_k = pick(&Sampling::top_k, 0);
  return {.seed = asked.seed ? *asked.seed : next_seed(),
          .temperature = samples && temperature >= kColdest ? temperature : 0,
          .top_p = pick(&Sampling::top_p, 1.F),
          .min_p = pick(&Sampling::min_p, 0.F),
          .top_k = top_k > 0 && top_k < vocab_size_ ? top_k : 0,
          .repetition_penalty = pick(&Sampling::repetition_penalty, 1.F),
          .presence_penalty = asked.presence_penalty,
          .frequency_penalty = asked.frequency_penalty,
          .top_logprobs = std::max(request.top_logprobs, request.prompt_logprobs.value_or(0))};
}

grammar::Tokens InputProcessor::grammar_tokens() const {
  const TextCodec& codec = codec_for("constrained output");
  grammar::Tokens tokens;
  for (TokenId id = 0; id < vocab_size_; ++id) {
    const std::string_view bytes = codec.bytes(id);
    const bool stops = std::ranges::count(eos_tokens_, id) > 0;
    if (stops) tokens.stop_ids.push_back(id);
    tokens.add(stops ? "" : marker::is_marker(bytes) ? bytes : codec.answer_bytes(id));
  }
  return tokens;
}

std::string InputProcessor::grammar_source(const Request& request, const Prompt& prompt) const {
  const StructuredOutputs& outputs = request.structured_outputs;
  if (outputs.empty()) return {};
  const TextCodec& codec = codec_for("constrained output");
  if (std::ranges::none_of(eos_tokens_, [&](TokenId id) { return is_in_vocabulary(id); })) {
    refuse(
        "{} names no eos_token_id, which constrained output needs; add it to "
        "generation_config.json",
        folder_.string());
  }
  const bool chat = !request.messages.empty() || !request.messages_json.empty();
  const Reasoning shown = chat && shows_reasoning(codec.chat_template())
                              ? reasoning_after(prompt.text)
                              : Reasoning::kNever;
  return grammar::source_of(outputs, outputs.reasoning.value_or(shown), request.cache_salt);
}

Submit InputProcessor::accept(const Request& request, int context) const {
  check_settings(request);
  for (const std::string& stop : request.stop) {
    codec_for("a stop string");
    utf8::require_valid(stop, "a stop string");
  }
  const int usual = default_max_tokens_.value_or(std::numeric_limits<int>::max());
  Prompt prompt = encode(request, context);
  Submit command{.grammar = grammar_source(request, prompt)};
  command.submission = {
      .prompt = std::move(prompt.token_ids),
      .max_tokens = request.max_tokens.value_or(std::max(usual, request.min_tokens)),
      .stop_tokens = stop_tokens(request),
      .sampling = settle(request),
      .biases = biases(request),
      .min_tokens = request.min_tokens,
      .cache_salt = request.cache_salt,
      .masked = !command.grammar.empty(),
      .scores_prompt = request.prompt_logprobs.has_value(),
      .group = request.group};
  return command;
}

}  // namespace tandem
