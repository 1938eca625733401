#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace tandem {

/// Guesses how one sequence goes on, from what followed its last tokens earlier in it. The longer
/// that match, the longer the draft.
class Drafter {
 public:
  /// Up to `most` of the sequence's own tokens. `tokens` only ever grows from call to call.
  std::vector<int32_t> draft(std::span<const int32_t> tokens, int32_t most);
  /// After a miss the next draft needs a longer match, and after a hit a shorter one again.
  void learn(int32_t drafted, int32_t accepted);

 private:
  static constexpr int32_t kLeastDoubt = 2;

  /// By a pair of tokens, where it last ended; and by that position, where it ended before, or 0.
  std::unordered_map<uint64_t, int32_t> last_end_;
  std::vector<int32_t> earlier_end_;
  int32_t doubt_ = kLeastDoubt;  // matched tokens that earn no draft
};

}  // namespace tandem
