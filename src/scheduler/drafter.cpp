#include "scheduler/drafter.hpp"

#include <algorithm>
#include <utility>

namespace tandem {
namespace {

constexpr int32_t kMostDoubt = 16;
// These bound a draft's time, whatever the text.
constexpr int kMostPlaces = 32;
constexpr int32_t kLongestMatch = 32;

/// How many tokens up to position `end` equal the last ones.
int32_t match_at(std::span<const int32_t> tokens, int32_t end) {
  const int32_t longest = std::min(end + 1, kLongestMatch);
  int32_t length = 0;
  while (length < longest && tokens[end - length] == tokens[tokens.size() - 1 - length]) ++length;
  return length;
}

}  // namespace

std::vector<int32_t> Drafter::draft(std::span<const int32_t> tokens, int32_t most) {
  if (earlier_end_.empty()) earlier_end_.push_back(0);
  for (size_t end = earlier_end_.size(); end < tokens.size(); ++end) {
    const uint64_t pair = static_cast<uint64_t>(tokens[end - 1]) << 32 | tokens[end];
    earlier_end_.push_back(std::exchange(last_end_[pair], static_cast<int32_t>(end)));
  }

  int32_t best_end = 0;
  int32_t best_match = 0;
  int32_t end = earlier_end_.back();
  for (int place = 0; end > 0 && place < kMostPlaces; ++place, end = earlier_end_[end]) {
    if (const int32_t match = match_at(tokens, end); match > best_match) {
      best_match = match;
      best_end = end;
    }
  }

  // A match near the end shows a cycle, which the draft goes round again.
  const std::span<const int32_t> sequel = tokens.subspan(best_end + 1);
  std::vector<int32_t> drafts(std::clamp(best_match - doubt_, 0, most));
  for (size_t i = 0; i < drafts.size(); ++i) drafts[i] = sequel[i % sequel.size()];
  return drafts;
}

void Drafter::learn(int32_t drafted, int32_t accepted) {
  if (accepted == 0) doubt_ = std::min(doubt_ + 1, kMostDoubt);
  if (accepted == drafted) doubt_ = std::max(doubt_ - 1, kLeastDoubt);
}

}  // namespace tandem
