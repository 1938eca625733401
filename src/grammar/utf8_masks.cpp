#include "grammar/utf8_masks.hpp"

#include "core/batch.hpp"

namespace tandem::grammar {

bool Utf8Masks::State::advance(std::string_view text) {
  for (const uint8_t byte : text) {
    if (bytes > 0) {
      if (byte < lowest || byte > highest) return false;
      *this = {static_cast<uint8_t>(bytes - 1)};
    } else if (byte >= 0x80) {
      if (byte < 0xC2 || byte > 0xF4) return false;
      bytes = byte < 0xE0 ? 1 : byte < 0xF0 ? 2 : 3;
      lowest = byte == 0xE0 ? 0xA0 : byte == 0xF0 ? 0x90 : 0x80;
      highest = byte == 0xED ? 0x9F : byte == 0xF4 ? 0x8F : 0xBF;
    }
  }
  return true;
}

Utf8Masks::Utf8Masks(const std::vector<std::string>& tokens) {
  for (const char* lead : {"", "\xC2", "\xE0", "\xE1", "\xED", "\xF0", "\xF1", "\xF4"}) {
    State state;
    state.advance(lead);
    std::vector<uint32_t>& mask = masks_[state];
    mask.resize(mask_words(std::ssize(tokens)));
    for (size_t id = 0; id < tokens.size(); ++id) {
      const bool allowed = tokens[id].empty() ? state.bytes == 0 : State(state).advance(tokens[id]);
      mask[id / 32] |= uint32_t{allowed} << id % 32;
    }
  }
}

bool Utf8Masks::apply(State state, std::span<uint32_t> mask) const {
  const uint32_t* allowed = masks_.at(state).data();
  uint32_t any = 0;
  for (uint32_t& word : mask) any |= word &= *allowed++;
  return any != 0;
}

}  // namespace tandem::grammar
