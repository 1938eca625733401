#include "scheduler/request_router.hpp"

#include <algorithm>
#include <functional>
#include <string_view>
#include <utility>

namespace tandem {
namespace {

constexpr int64_t kBlockTokens = 64;
/// What an open request's answer is taken to cost, in prompt tokens.
constexpr int64_t kAnswerLoad = 256;

/// One for each whole block, covering all before it too.
std::vector<uint64_t> prefix_hashes(std::span<const int32_t> prompt) {
  std::vector<uint64_t> hashes;
  uint64_t hash = 0;
  for (; std::ssize(prompt) >= kBlockTokens; prompt = prompt.subspan(kBlockTokens)) {
    const std::string_view block(reinterpret_cast<const char*>(prompt.data()),
                                 kBlockTokens * sizeof(int32_t));
    hash = hash * 0x9e37'79b9'7f4a'7c15 + std::hash<std::string_view>()(block);
    hashes.push_back(hash);
  }
  return hashes;
}

}  // namespace

RequestRouter::RequestRouter(int targets, int64_t remembered_tokens)
    : targets_(targets), remembered_blocks_(targets > 1 ? remembered_tokens / kBlockTokens : 0) {}

int RequestRouter::assign(RequestId id, std::span<const int32_t> prompt) {
  std::vector<uint64_t> hashes;
  if (remembered_blocks_ > 0) hashes = prefix_hashes(prompt);
  Open best{};
  for (int index = 0; index < std::ssize(targets_); ++index) {
    const Target& target = targets_[index];
    const auto unknown = std::ranges::find_if(hashes, [&](uint64_t h) { return !target.knows(h); });
    const int64_t fresh = std::ssize(prompt) - (unknown - hashes.begin()) * kBlockTokens;
    if (index == 0 || target.load + fresh < targets_[best.target].load + best.prompt_load) {
      best = {index, fresh};
    }
  }
  Target& chosen = targets_[best.target];
  chosen.load += kAnswerLoad + best.prompt_load;
  if (chosen.recent.size() > remembered_blocks_ / 2)
    chosen.older = std::exchange(chosen.recent, {});
  chosen.recent.insert(hashes.begin(), hashes.end());
  open_.emplace(id, best);
  return best.target;
}

void RequestRouter::started(RequestId id) {
  Open& open = open_.at(id);
  targets_[open.target].load -= std::exchange(open.prompt_load, 0);
}

void RequestRouter::ended(RequestId id) {
  started(id);
  targets_[target_of(id)].load -= kAnswerLoad;
  open_.erase(id);
}

}  // namespace tandem
