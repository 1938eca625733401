#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "text/json.hpp"
#include "text/tokenizer/pattern.hpp"

namespace tandem {

/// Cuts text into the words within which BPE merges.
class PreTokenizer {
 public:
  using Visit = std::function<void(std::string_view word)>;

  /// From the "pre_tokenizer" of a tokenizer.json, whose last step must be ByteLevel.
  explicit PreTokenizer(const Json& description);
  /// What transformers' GPT2Tokenizer and Qwen2Tokenizer classes build.
  static PreTokenizer gpt2(bool add_prefix_space);
  /// From Qwen3.5 on, combining marks stay in their words.
  static PreTokenizer qwen2(bool add_prefix_space, bool marks_in_words);

  void for_each_word(std::string_view text, Pattern::Workspace& workspace,
                     const Visit& visit) const;

 private:
  /// What becomes of the matches.
  enum class Behavior : uint8_t {
    kIsolated,
    kRemoved,
    kContiguous,
    kMergedWithPrevious,
    kMergedWithNext,
  };
  struct Step {
    std::optional<Pattern> pattern;
    Behavior behavior = Behavior::kIsolated;
    bool invert = false;
    bool add_prefix_space = false;
  };
  /// A piece of text, and the same as patterns see it.
  struct Piece {
    std::string_view text;
    std::string_view seen;
  };

  PreTokenizer() = default;
  void add_steps(const Json& description);
  void add_byte_level(bool add_prefix_space, bool use_regex);
  static Behavior behavior_of(const std::string& name);
  static bool joins(Behavior behavior, bool previous_matched, bool matched);
  void split(size_t step, Piece piece, Pattern::Workspace& workspace, const Visit& visit) const;

  std::vector<Step> steps_;
  bool byte_level_ = false;
};

}  // namespace tandem
