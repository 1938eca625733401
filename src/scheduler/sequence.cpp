#include "scheduler/sequence.hpp"

namespace tandem {

int32_t Sequence::pages_short(int32_t more_tokens) const {
  return static_cast<int32_t>(ceil_div(scheduled + more_tokens, kPageTokens) - std::ssize(pages));
}

std::vector<RankedToken> Sequence::next_biases() const {
  std::vector<RankedToken> next = biases;
  if (length() >= min_length) return next;
  for (const int32_t stop : stop_tokens) {
    std::erase_if(next, [&](RankedToken bias) { return bias.id == stop; });
    next.push_back({stop, kBanned});
  }
  return next;
}

void Sequence::take_pages(PagePool& pool, int32_t more_tokens, SequenceStep& step) {
  while (pages_short(more_tokens) > 0) pages.push_back(pool.take());
  step.pages.insert(step.pages.end(), pages.begin() + sent_pages, pages.end());
  sent_pages = static_cast<int32_t>(pages.size());
}

}  // namespace tandem
