#include "text/text_codec.hpp"

#include <limits>

#include "core/error.hpp"
#include "text/chat_template.hpp"
#include "text/tokenizer/load.hpp"
#include "text/user_text.hpp"
#include "util/utf8.hpp"

namespace tandem {
namespace {

bool is_chat(const Request& request) {
  return !request.messages.empty() || !request.messages_json.empty();
}

void require_one_prompt(const Request& request) {
  const int count = int{!request.messages.empty()} + int{!request.messages_json.empty()} +
                    int{!request.prompt.empty()} + int{!request.prompt_token_ids.empty()};
  if (count == 0) refuse("the prompt is empty; give messages, text or token ids");
  if (count > 1) {
    refuse("the request has {} prompts; set only one of {}", count,
           "messages, messages_json, prompt and prompt_token_ids");
  }
  if (!is_chat(request) &&
      !(request.tools_json.empty() && request.chat_template_kwargs_json.empty())) {
    refuse("tools and chat_template_kwargs have no effect on a raw prompt; give messages instead");
  }
  if (!is_chat(request) && request.continue_final_message) {
    refuse("continue_final_message has no effect on a raw prompt; give messages instead");
  }
}

}  // namespace

struct TextCodec::Parts {
  Parts(const std::filesystem::path& folder, const TokenizerConfig& config,
        const std::string& own_template, const std::string& kwargs)
      : tokenizer(load_tokenizer(folder, config)),
        chat_template(folder, config, own_template),
        default_variables(read_variables(kwargs, "--default-chat-template-kwargs")),
        user_text(tokenizer.added_tokens(), chat_template.source()),
        eos_token(tokenizer.added_token_id(config.named_token("eos_token"))) {
    for (const auto& [name, token] : config.named_tokens) special_tokens[name] = token.content;
  }

  Tokenizer tokenizer;
  ChatTemplate chat_template;
  Json default_variables;
  UserText user_text;
  std::optional<TokenId> eos_token;
  std::map<std::string, std::string> special_tokens;
};

bool TextCodec::exists_in(const std::filesystem::path& folder) {
  return has_tokenizer_files(folder);
}

TextCodec::TextCodec(const std::filesystem::path& folder, const std::string& chat_template,
                     const std::string& default_chat_template_kwargs)
    : parts_(std::make_unique<Parts>(folder, TokenizerConfig(folder), chat_template,
                                     default_chat_template_kwargs)) {}

TextCodec::~TextCodec() = default;

bool TextCodec::has_chat_template() const { return parts_->chat_template.exists(); }

std::string TextCodec::chat_template() const { return parts_->chat_template.source(); }

std::optional<TokenId> TextCodec::eos_token() const { return parts_->eos_token; }

const std::map<std::string, std::string>& TextCodec::special_tokens() const {
  return parts_->special_tokens;
}

Prompt TextCodec::prepare(const Request& request) const {
  return *prepare_within(request, std::numeric_limits<size_t>::max());
}

std::optional<Prompt> TextCodec::prepare_within(const Request& request, size_t max_tokens) const {
  require_one_prompt(request);
  for (const std::string& stop : request.stop) utf8::require_valid(stop, "a stop string");
  const Tokenizer& tokenizer = parts_->tokenizer;
  if (const std::vector<TokenId>& given = request.prompt_token_ids; !given.empty()) {
    if (given.size() > max_tokens) return std::nullopt;
    return Prompt{tokenizer.decode(given), given};
  }
  utf8::require_valid(request.prompt, "the prompt");
  const bool chat = is_chat(request);
  std::string text = chat ? parts_->chat_template.render(parts_->user_text.escaped(
                                Conversation(request, parts_->default_variables)))
                          : request.prompt;
  std::optional<std::vector<TokenId>> ids =
      tokenizer.encode(text, max_tokens, chat ? UserText::unescaped : nullptr);
  // A template prints its own BOS.
  if (ids && request.add_special_tokens.value_or(!chat)) ids = tokenizer.framed(std::move(*ids));
  if (!ids || ids->size() > max_tokens) return std::nullopt;
  return Prompt{chat ? UserText::unescaped(text) : std::move(text), std::move(*ids)};
}

std::string_view TextCodec::answer_bytes(TokenId id) const {
  return parts_->tokenizer.is_special(id) ? std::string_view() : parts_->tokenizer.bytes(id);
}

std::string_view TextCodec::bytes(TokenId id) const { return parts_->tokenizer.bytes(id); }

}  // namespace tandem
