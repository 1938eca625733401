#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace tandem {

/// The merges that a word offers: the lowest rank first, and the leftmost among equals.
///
/// A short word's are kept in a binary heap. For a long word that would be n log n and miss the
/// cache, so ranks above the one being served wait in a radix heap. They arrive there from left to
/// right, as a pair is offered in the sweep that makes the later of its two tokens.
class MergeQueue {
 public:
  struct Entry {
    uint32_t rank;  // from 1
    int32_t position;
  };

  /// Prepares the empty queue for a word of this length.
  void start(size_t symbols);

  bool empty() const { return size_ == 0; }
  void push(Entry entry);
  Entry pop();

 private:
  using Key = uint64_t;  // rank << 32 | position

  void postpone(Key key);
  void serve_next_rank();

  size_t size_ = 0;
  uint32_t rank_ = 0;
  std::vector<Key> heap_;   // offered at or below rank_, since that was reached
  std::vector<Key> sweep_;  // of rank_, in order
  size_t swept_ = 0;
  std::array<std::vector<Key>, 32> later_;  // by the highest bit in which a rank differs from rank_
};

}  // namespace tandem
