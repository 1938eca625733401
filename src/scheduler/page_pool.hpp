#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "core/batch.hpp"
#include "scheduler/id_pool.hpp"

namespace tandem {

/// The pages of the KV cache, shared between sequences that begin with the same tokens. A full
/// page that nobody holds stays findable until its memory is needed, least recently used first.
class PagePool {
 public:
  /// Stands for all the tokens up to the end of one page. It is never reused, and tokens are
  /// compared rather than hashed, so no prompt can be given another's cache.
  using Prefix = uint64_t;
  static constexpr Prefix kEmptyPrefix = 0;
  static Prefix last_of(const std::vector<Prefix>& prefixes) {
    return prefixes.empty() ? kEmptyPrefix : prefixes.back();
  }

  struct Match {
    std::vector<int32_t> pages;
    std::vector<Prefix> prefixes;  // that each of them ends
    int32_t unheld = 0;            // how many of them `available` counts
    int32_t drafted = 0;           // the first so many also hold a draft model's KV
  };

  /// At most `idle_limit` pages are kept only for reuse.
  PagePool(int32_t pages, int32_t idle_limit) : free_(pages), idle_limit_(idle_limit) {}

  /// Pages that no sequence holds.
  int32_t available() const { return free_.available() + static_cast<int32_t>(idle_.size()); }
  /// The most pages that ever had contents at once.
  int32_t peak() const { return free_.peak(); }

  /// An empty page, held once. One must be available.
  int32_t take();
  void hold(int32_t page);
  void release(int32_t page);
  /// A draft model, which may lag behind or never run, has filled its part of the page.
  void mark_drafted(int32_t page) { pages_[page].drafted = true; }

  /// The longest run of known pages with which `tokens` begins, of those published with `salt`.
  Match match(const std::string& salt, std::span<const int32_t> tokens) const;
  /// Makes `page` findable as holding `tokens` after `before`, unless another page already does.
  Prefix publish(int32_t page, const std::string& salt, Prefix before,
                 std::span<const int32_t, kPageTokens> tokens);

 private:
  using Key = std::tuple<Prefix, std::array<int32_t, kPageTokens>, std::string>;
  struct Published {
    int32_t page;
    Prefix prefix;
  };
  struct Page {
    int32_t holders = 0;
    bool drafted = false;
    const Key* key = nullptr;              // in `index_`, if published
    std::list<int32_t>::iterator place{};  // in `idle_`, if published and not held
  };

  static Key key_of(const std::string& salt, Prefix before, std::span<const int32_t> tokens);
  void evict_oldest();

  IdPool free_;
  size_t idle_limit_;
  std::vector<Page> pages_;  // grows as ids are first used
  std::map<Key, Published> index_;
  std::list<int32_t> idle_;  // oldest first
  Prefix last_prefix_ = kEmptyPrefix;
};

}  // namespace tandem
