#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace tandem {

using TokenId = std::int32_t;

struct Message {
  std::string role{};
  std::string content{};
};

/// How tokens are drawn. An unset value comes from the model's generation_config.json.
struct Sampling {
  std::optional<float> temperature{};  ///< 0 is greedy.
  std::optional<float> top_p{};
  std::optional<int> top_k{};  ///< 0 or -1 keeps every token.
  std::optional<float> min_p{};
  std::optional<float> repetition_penalty{};  ///< Counts the prompt and the answer.
  float presence_penalty = 0;                 ///< Counts the answer only.
  float frequency_penalty = 0;                ///< Counts the answer only.
  std::optional<std::uint64_t> seed{};        ///< Unset: a random one.
  /// Added to these tokens' logits before the penalties: at most 1024 values, from -100 to 100.
  std::map<TokenId, float> logit_bias{};
};

/// Where an answer stands to a <think> block when it begins.
enum class Reasoning {
  kNever,
  kMayOpen,  ///< If its first words are <think>.
  kOpen,     ///< The prompt has opened the block.
};

/// Holds an answer to a form. Set at most one of the first four fields.
struct StructuredOutputs {
  std::string json{};  ///< A JSON Schema.
  std::string regex{};
  std::vector<std::string> choice{};
  std::string grammar{};  ///< In EBNF, as llama.cpp's GBNF, or in Lark.
  /// XGrammar's JSON for free text with constrained parts, such as tool calls. Beside one of the
  /// above, the answer follows either.
  std::string structural_tag{};
  /// The form applies after the reasoning. Unset: as a chat's template and prompt show.
  std::optional<Reasoning> reasoning{};

  bool empty() const {
    return json.empty() && regex.empty() && choice.empty() && grammar.empty() &&
           structural_tag.empty();
  }
};

/// One prompt and how to answer it. Set exactly one of the first four fields.
struct Request {
  /// A conversation, rendered with the model's chat template.
  std::vector<Message> messages{};
  /// The same as a JSON array, for tool calls and anything else that a template reads.
  std::string messages_json{};
  /// Text to continue, with no chat template.
  std::string prompt{};
  std::vector<TokenId> prompt_token_ids{};

  /// A JSON array of tool definitions for the chat template.
  std::string tools_json{};
  /// A JSON object of further template variables, such as {"enable_thinking": false}.
  std::string chat_template_kwargs_json{};

  Sampling sampling{};
  /// Unset: the model's default, else until the context is full.
  std::optional<int> max_tokens{};
  /// The answer ends before the first of these strings.
  std::vector<std::string> stop{};
  bool ignore_eos = false;
  /// How many of the likeliest alternatives to report with each token, at most 20.
  int top_logprobs = 0;

  /// No end-of-sequence token, stop token or stop string ends the answer before this length.
  int min_tokens = 0;
  /// These end the answer as an end-of-sequence token does, even under `ignore_eos`. At most 256.
  std::vector<TokenId> stop_token_ids{};
  /// Whether special tokens, such as <|im_start|>, are left out of the text.
  bool skip_special_tokens = true;

  /// Whether to sample if generation_config.json has no `do_sample`. If not, the answer is greedy.
  bool sample_by_default = false;
  /// Only requests with the same salt share cached prefixes.
  std::string cache_salt{};

  /// It is compiled while other requests run, so `Generation::next` throws what is wrong with it.
  StructuredOutputs structured_outputs{};
  /// Scores the prompt, with so many alternatives for each token: see Generation::prompt_logprobs.
  std::optional<int> prompt_logprobs{};
  /// The answer goes on from the last message, in place of beginning a turn.
  bool continue_final_message = false;
  /// Whether the tokenizer adds its own tokens, such as BOS. Unset: to `prompt`, but not to a chat.
  std::optional<bool> add_special_tokens{};
  bool include_stop_str_in_output = false;
  /// Requests with the same group, other than 0, take their turn as one, as do a client's choices.
  std::uint64_t group = 0;
};

/// A request's prompt as the model sees it.
struct Prompt {
  std::string text{};
  std::vector<TokenId> token_ids{};
};

}  // namespace tandem
