#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/conversation.hpp"
#include "text/tokenizer/added_tokens.hpp"

namespace tandem {

/// Keeps what a conversation holds from becoming turn and role tokens. Each such token in it gets
/// a noncharacter inside, which passes through the template and hides it from the tokenizer.
class UserText {
 public:
  UserText(const std::vector<AddedToken>& tokens, std::string_view chat_template);

  Conversation escaped(Conversation conversation) const;
  /// The text as it was written.
  static std::string unescaped(std::string_view text);

 private:
  Json escaped(const Json& value, const AddedTokenFinder& finder) const;

  std::vector<std::string> contents_;  // by the ids that the finders give
  AddedTokenFinder in_own_turns_;      // the assistant's and the system's
  AddedTokenFinder in_user_text_;
  AddedTokenFinder in_tool_output_;
};

}  // namespace tandem
