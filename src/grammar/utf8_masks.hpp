#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tandem::grammar {

/// Which tokens keep an answer valid UTF-8. XGrammar also allows overlong forms and surrogates,
/// which would reach the reader as other characters, and more of them, than the grammar saw.
class Utf8Masks {
 public:
  /// What an unfinished character still needs.
  struct State {
    uint8_t bytes = 0;
    uint8_t lowest = 0x80;  // of the next
    uint8_t highest = 0xBF;

    auto operator<=>(const State&) const = default;  // NOLINT(modernize-use-nullptr)
    /// False if `text` cannot follow.
    bool advance(std::string_view text);
  };

  explicit Utf8Masks(const std::vector<std::string>& tokens);

  /// Clears the tokens that cannot follow. False if none is left.
  bool apply(State state, std::span<uint32_t> mask) const;

 private:
  std::map<State, std::vector<uint32_t>> masks_;
};

}  // namespace tandem::grammar
