#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "text/conversation.hpp"
#include "text/jinja/syntax.hpp"
#include "text/tokenizer_config.hpp"

namespace tandem {

/// A model's chat templates, applied as transformers' apply_chat_template does.
class ChatTemplate {
 public:
  /// A broken template is refused only when it is used, so that raw prompts still work. The
  /// user's `own`, a file or the source itself, replaces the folder's and is checked at once.
  ChatTemplate(const std::filesystem::path& folder, const TokenizerConfig& config,
               const std::string& own = {});

  bool exists() const { return !templates_.empty(); }
  /// Of the template that a conversation with tools gets; empty if there is none.
  std::string source() const;
  std::string render(const Conversation& given) const;

 private:
  struct Template {
    std::string place;
    std::string source;
    jinja::Block program;
    std::string problem;  // why it could not be parsed
  };

  void add_own(const std::string& own);
  void add_file(const std::string& name, const std::filesystem::path& path);
  void add_setting(const std::string& name, const Json& source);
  const Template& choose(bool has_tools) const;
  jinja::Dict variables(const Conversation& conversation, bool keep_nulls) const;

  std::filesystem::path folder_;
  std::map<std::string, Template> templates_;  // by name
  jinja::Dict special_tokens_;
};

}  // namespace tandem
