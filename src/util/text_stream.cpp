#include "util/text_stream.hpp"

#include <algorithm>
#include <utility>

#include "util/utf8.hpp"

namespace tandem {

TextStream::StopMatcher::StopMatcher(std::string stop)
    : stop_(std::move(stop)), fallback_(stop_.size() + 1) {
  for (size_t i = 1; i < stop_.size(); ++i) {
    advance(stop_[i]);
    fallback_[i + 1] = matched_;
  }
  matched_ = 0;
}

void TextStream::StopMatcher::advance(char byte) {
  while (matched_ > 0 && stop_[matched_] != byte) matched_ = fallback_[matched_];
  if (stop_[matched_] == byte) ++matched_;
}

TextStream::TextStream(std::vector<std::string> stop_strings) {
  for (std::string& stop : stop_strings) {
    // Part of a character is in no text, and must not cut one.
    if (!stop.empty() && utf8::valid_size(stop) == stop.size())
      matchers_.emplace_back(std::move(stop));
  }
}

std::string TextStream::push(std::string_view bytes, bool may_stop) {
  if (stopped_) return {};
  partial_character_ += bytes;
  std::string text;
  const size_t unfinished = utf8::append_repaired(text, partial_character_);
  partial_character_.erase(0, partial_character_.size() - unfinished);
  return release(text, may_stop);
}

std::string TextStream::push_hidden(std::string_view text, bool may_stop) {
  return stopped_ ? "" : release(text, may_stop, true);
}

std::string_view TextStream::stop_string() const {
  std::string_view longest;
  for (const StopMatcher& matcher : matchers_) {
    if (matcher.complete() && matcher.stop().size() > longest.size()) longest = matcher.stop();
  }
  return longest;
}

std::string TextStream::finish() {
  if (stopped_) return {};
  std::string text = partial_character_.empty() ? "" : release(utf8::kReplacement);
  partial_character_.clear();
  return stopped_ ? text : text + take_held(held_.size());
}

// The stop string that is completed first wins, so the cut does not depend on where tokens end.
std::string TextStream::release(std::string_view text, bool may_stop, bool hidden) {
  for (const char byte : text) {
    held_ += byte;
    hidden_.push_back(hidden);
    size_t stop_size = 0;
    for (StopMatcher& matcher : matchers_) {
      matcher.advance(byte);
      if (matcher.complete() && !may_stop) matcher.resume();
      if (matcher.complete()) stop_size = std::max(stop_size, matcher.matched());
    }
    if (stop_size > 0) {
      stopped_ = true;
      return take_held(held_.size() - stop_size);
    }
  }
  size_t possible_stop = 0;
  for (const StopMatcher& matcher : matchers_) {
    possible_stop = std::max(possible_stop, matcher.matched());
  }
  return take_held(held_.size() - std::min(possible_stop, held_.size()));
}

std::string TextStream::take_held(size_t count) {
  std::string shown;
  for (size_t i = 0; i < count; ++i) {
    if (!hidden_[i]) shown += held_[i];
  }
  held_.erase(0, count);
  hidden_.erase(hidden_.begin(), hidden_.begin() + static_cast<ptrdiff_t>(count));
  return shown;
}

}  // namespace tandem
