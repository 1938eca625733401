#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tandem {

/// Turns an answer's bytes into text that is safe to show: whole characters, and nothing that may
/// yet prove to begin a stop string. Bytes that can never form a character become U+FFFD.
class TextStream {
 public:
  explicit TextStream(std::vector<std::string> stop_strings);

  /// The text that `bytes` release. After a stop string, nothing more is released.
  std::string push(std::string_view bytes);
  bool stopped() const { return stopped_; }
  /// At the end of the answer: what was still held back.
  std::string finish();

 private:
  std::vector<std::string> stop_strings_;
  std::string partial_character_;
  std::string held_;
  bool stopped_ = false;
};

}  // namespace tandem
