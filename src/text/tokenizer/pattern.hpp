#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "core/range.hpp"

struct pcre2_real_code_8;
struct pcre2_real_match_context_8;
struct pcre2_real_match_data_8;

namespace tandem {

/// A regular expression from a tokenizer file, which is in Oniguruma's dialect, run by PCRE2.
class Pattern {
 public:
  /// What one thread needs to match any pattern.
  class Workspace {
   public:
    Workspace();

   private:
    friend class Pattern;
    std::shared_ptr<pcre2_real_match_data_8> match_;
    std::shared_ptr<pcre2_real_match_context_8> context_;
  };

  /// Refuses a construct that the two dialects read differently, unless it can be translated.
  static Pattern regex(std::string_view source);
  static Pattern literal(std::string_view text);

  /// Visits the matches in valid UTF-8, in order. `visit` may use the same workspace.
  void for_each_match(std::string_view text, Workspace& workspace,
                      const std::function<void(Range)>& visit) const;

 private:
  Pattern(std::string_view source, uint32_t options);

  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace tandem
