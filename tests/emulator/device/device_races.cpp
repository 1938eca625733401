#include "tests/emulator/device/device_races.hpp"

#include "tests/emulator/device/block.hpp"

namespace tandem::emulator {

void DeviceRaces::end_launch() {
  for (const Allocation* allocation : watched_) allocation->watched = false;
  watched_.clear();
  reads_.clear();
  pages_ = {};
  recent_ = {};
}

DeviceRaces::Word& DeviceRaces::word_at(size_t index) {
  const size_t number = index / kPageWords;
  auto& [known, page] = recent_[number % recent_.size()];
  if (known != number) {
    Page*& found = pages_[number];
    if (found == nullptr) {
      if (pool_.size() < pages_.size()) pool_.push_back(std::make_unique<Page>());
      found = pool_[pages_.size() - 1].get();
      *found = {};
    }
    known = number;
    page = found;
  }
  Word& word = (*page)[index % kPageWords];
  if (word.block_time != barriers_.block_time()) {
    word.block_time = barriers_.block_time();
    for (size_t kind = 0; kind < word.of_this_block.size(); ++kind) {
      word.of_other_blocks[kind] |= std::exchange(word.of_this_block[kind], 0);
    }
  }
  return word;
}

void DeviceRaces::watch(const Allocation& allocation) {
  allocation.watched = true;
  watched_.push_back(&allocation);
  constexpr auto kRead = static_cast<size_t>(AccessKind::kRead);
  std::erase_if(reads_, [&](const Read& read) {
    if (!allocation.holds(read.address, 1)) return false;
    for_words(reinterpret_cast<uintptr_t>(read.address), read.bytes, [&](size_t at, uint8_t mask) {
      Word& word = word_at(at);
      if (read.time < barriers_.block_time()) {
        word.of_other_blocks[kRead] |= mask;
      } else {
        word.of_this_block[kRead] |= mask;
        barriers_.add_read(word.history, {read.time, read.thread, mask});
      }
    });
    return true;
  });
}

[[gnu::flatten]] void DeviceRaces::check_words(const Allocation& allocation, const void* address,
                                               size_t bytes, AccessKind kind, unsigned thread) {
  if (!allocation.watched) watch(allocation);
  for_words(reinterpret_cast<uintptr_t>(address), bytes, [&](size_t at, uint8_t mask) {
    Word& word = word_at(at);
    for (const AccessKind other : {AccessKind::kRead, AccessKind::kWrite, AccessKind::kAtomic}) {
      const bool conflicts = other != kind || kind == AccessKind::kWrite;
      if (conflicts && (word.of_other_blocks[static_cast<size_t>(other)] & mask) != 0) {
        kernel_fault("{} device memory that another block {} in the same launch", verb(kind),
                     verb(other));
      }
    }
    word.of_this_block[static_cast<size_t>(kind)] |= mask;
    barriers_.check(word.history, {barriers_.now(), static_cast<uint16_t>(thread), mask, kind},
                    "device");
  });
}

}  // namespace tandem::emulator
