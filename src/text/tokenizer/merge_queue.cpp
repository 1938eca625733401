#include "text/tokenizer/merge_queue.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>

namespace tandem {
namespace {

constexpr size_t kLongWord = 256;

uint32_t rank_of(uint64_t key) { return key >> 32; }

}  // namespace

void MergeQueue::start(size_t symbols) {
  rank_ = symbols < kLongWord ? std::numeric_limits<uint32_t>::max() : 0;
}

void MergeQueue::push(Entry entry) {
  ++size_;
  const Key key = Key{entry.rank} << 32 | static_cast<uint32_t>(entry.position);
  if (entry.rank > rank_) return postpone(key);
  heap_.push_back(key);
  std::push_heap(heap_.begin(), heap_.end(), std::greater());
}

MergeQueue::Entry MergeQueue::pop() {
  --size_;
  if (heap_.empty() && swept_ == sweep_.size()) serve_next_rank();
  Key key = 0;
  if (swept_ < sweep_.size() && (heap_.empty() || sweep_[swept_] < heap_.front())) {
    key = sweep_[swept_++];
  } else {
    std::pop_heap(heap_.begin(), heap_.end(), std::greater());
    key = heap_.back();
    heap_.pop_back();
  }
  return {rank_of(key), static_cast<int32_t>(key)};
}

void MergeQueue::postpone(Key key) {
  later_[std::bit_width(rank_of(key) ^ rank_) - 1].push_back(key);
}

void MergeQueue::serve_next_rank() {
  std::vector<Key>& nearest = *std::find_if(later_.begin(), later_.end(),
                                            [](const auto& bucket) { return !bucket.empty(); });
  rank_ = rank_of(*std::min_element(nearest.begin(), nearest.end()));
  sweep_.clear();
  swept_ = 0;
  // The others share the bucket's bit with the new rank, and so move to lower buckets.
  for (const Key key : nearest) rank_of(key) == rank_ ? sweep_.push_back(key) : postpone(key);
  nearest.clear();
  // Only a token that several merges can make upsets the order.
  if (!std::is_sorted(sweep_.begin(), sweep_.end())) std::sort(sweep_.begin(), sweep_.end());
}

}  // namespace tandem
