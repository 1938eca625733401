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
  /// Without `may_stop`, a stop string that these bytes complete is ordinary text.
  std::string push(std::string_view bytes, bool may_stop = true);
  /// The same for a special token that is left out of the text, but that stop strings see.
  std::string push_hidden(std::string_view text, bool may_stop = true);
  bool stopped() const { return stopped_; }
  /// The one that has stopped it, or nothing.
  std::string_view stop_string() const;
  /// At the end of the answer: what was still held back.
  std::string finish();

 private:
  /// Finds one stop string a byte at a time (Knuth, Morris and Pratt), however long it is.
  class StopMatcher {
   public:
    explicit StopMatcher(std::string stop);
    void advance(char byte);
    /// Goes on after a complete match that is not to count.
    void resume() { matched_ = fallback_[matched_]; }
    /// How many of the latest bytes begin the stop string.
    size_t matched() const { return matched_; }
    std::string_view stop() const { return stop_; }
    bool complete() const { return matched_ == stop_.size(); }

   private:
    std::string stop_;
    std::vector<size_t> fallback_;  // [n]: the longest proper border of the first n bytes
    size_t matched_ = 0;
  };

  std::string release(std::string_view text, bool may_stop = true, bool hidden = false);
  std::string take_held(size_t count);

  std::vector<StopMatcher> matchers_;
  std::string partial_character_;
  std::string held_;
  std::vector<bool> hidden_;  // for each held byte
  bool stopped_ = false;
};

}  // namespace tandem
