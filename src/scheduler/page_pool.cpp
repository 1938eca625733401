#include "scheduler/page_pool.hpp"

#include <algorithm>

namespace tandem {

PagePool::Key PagePool::key_of(const std::string& salt, Prefix before,
                               std::span<const int32_t> tokens) {
  // Any other prefix stands for its salt too.
  Key key{before, {}, before == kEmptyPrefix ? salt : ""};
  std::copy_n(tokens.begin(), kPageTokens, std::get<1>(key).begin());
  return key;
}

int32_t PagePool::take() {
  if (free_.available() == 0) evict_oldest();
  const int32_t page = free_.take();
  pages_.resize(free_.peak());
  pages_[page] = {.holders = 1};
  return page;
}

void PagePool::hold(int32_t page) {
  if (pages_[page].holders++ == 0) idle_.erase(pages_[page].place);
}

void PagePool::release(int32_t page) {
  if (--pages_[page].holders > 0) return;
  if (pages_[page].key == nullptr) return free_.give_back(page);
  pages_[page].place = idle_.insert(idle_.end(), page);
  if (idle_.size() > idle_limit_) evict_oldest();
}

void PagePool::evict_oldest() {
  const int32_t page = idle_.front();
  idle_.pop_front();
  index_.erase(index_.find(*pages_[page].key));
  pages_[page].key = nullptr;
  free_.give_back(page);
}

PagePool::Match PagePool::match(const std::string& salt, std::span<const int32_t> tokens) const {
  Match match;
  for (; tokens.size() >= kPageTokens; tokens = tokens.subspan(kPageTokens)) {
    const auto found = index_.find(key_of(salt, last_of(match.prefixes), tokens));
    if (found == index_.end()) break;
    const Page& page = pages_[found->second.page];
    if (page.drafted && match.drafted == std::ssize(match.pages)) ++match.drafted;
    match.pages.push_back(found->second.page);
    match.prefixes.push_back(found->second.prefix);
    if (page.holders == 0) ++match.unheld;
  }
  return match;
}

PagePool::Prefix PagePool::publish(int32_t page, const std::string& salt, Prefix before,
                                   std::span<const int32_t, kPageTokens> tokens) {
  const auto [entry, added] =
      index_.emplace(key_of(salt, before, tokens), Published{page, ++last_prefix_});
  if (added) pages_[page].key = &entry->first;
  return entry->second.prefix;
}

}  // namespace tandem
