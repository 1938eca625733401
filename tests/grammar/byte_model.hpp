#pragma once

// A model with a token for each byte, which draws at random.

#include <optional>
#include <random>
#include <string>
#include <vector>

#include "core/batch.hpp"
#include "grammar/grammar.hpp"

namespace tandem::test {

constexpr int32_t kStopByte = 256;

inline grammar::Tokens byte_tokens() {
  grammar::Tokens tokens{.stop_ids = {kStopByte}};
  for (int byte = 0; byte < kStopByte; ++byte) tokens.add(std::string(1, static_cast<char>(byte)));
  tokens.add("");
  return tokens;
}

inline bool matches(grammar::Matcher matcher, std::string_view text) {
  for (const unsigned char byte : text) {
    if (!matcher.accept(byte)) return false;
  }
  return matcher.accept(kStopByte);
}

/// Nothing, if it has not ended in `most_bytes`. It favours what closes a value, and so mostly
/// does.
inline std::optional<std::string> random_answer(grammar::Matcher matcher, std::mt19937& random,
                                                size_t most_bytes) {
  std::vector<uint32_t> mask(mask_words(kStopByte + 1));
  for (std::string text; text.size() < most_bytes && matcher.fill({}, mask);) {
    std::vector<int32_t> allowed;
    for (int32_t id = 0; id <= kStopByte; ++id) {
      const bool closes =
          id == kStopByte ||
          std::string_view("\"]},<\n").find(static_cast<char>(id)) != std::string::npos;
      if ((mask[id / 32] >> id % 32 & 1) != 0) allowed.insert(allowed.end(), closes ? 12 : 1, id);
    }
    const int32_t id = allowed[random() % allowed.size()];
    if (!matcher.accept(id)) throw std::logic_error("a mask allows what its grammar does not");
    if (id == kStopByte) return text;
    text += static_cast<char>(id);
  }
  return std::nullopt;
}

}  // namespace tandem::test
