#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace tandem {

/// A step's masks, as they differ from the last that were sent. A mask has more bytes than a row's
/// all-reduce, and within a string it stays the same from token to token.
struct MaskChanges {
  uint32_t words = 0;
  std::vector<uint32_t> runs;  // for each: its first word's index, its length, and its words

  static MaskChanges between(const std::vector<uint32_t>& before,
                             const std::vector<uint32_t>& now) {
    MaskChanges changes{static_cast<uint32_t>(now.size())};
    const auto differs = [&](size_t at) {
      return at < now.size() && now[at] != (at < before.size() ? before[at] : 0);
    };
    for (uint32_t begin = 0; begin < now.size(); ++begin) {
      if (!differs(begin)) continue;
      uint32_t end = begin + 1;
      // A short gap costs less than another run.
      while (differs(end) || differs(end + 1) || differs(end + 2)) ++end;
      changes.runs.insert(changes.runs.end(), {begin, end - begin});
      changes.runs.insert(changes.runs.end(), now.begin() + begin, now.begin() + end);
      begin = end;
    }
    return changes;
  }

  void apply(std::vector<uint32_t>& masks) const {
    masks.resize(words);
    for (auto run = runs.begin(); run != runs.end(); run += 2 + run[1]) {
      std::copy_n(run + 2, run[1], masks.begin() + run[0]);
    }
  }
};

}  // namespace tandem
