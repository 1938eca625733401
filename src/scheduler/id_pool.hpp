#pragma once

#include <cstdint>
#include <vector>

namespace tandem {

/// Lends the ids below `count`, of pages or slots. Returned ids go out again before new ones, so
/// that memory which was never needed is never touched.
class IdPool {
 public:
  explicit IdPool(int32_t count) : count_(count) {}

  int32_t available() const { return count_ - next_ + static_cast<int32_t>(returned_.size()); }
  /// The most that were ever out at once.
  int32_t peak() const { return next_; }

  /// One must be available.
  int32_t take() {
    if (returned_.empty()) return next_++;
    const int32_t id = returned_.back();
    returned_.pop_back();
    return id;
  }

  void give_back(int32_t id) { returned_.push_back(id); }

 private:
  int32_t count_;
  int32_t next_ = 0;
  std::vector<int32_t> returned_;
};

}  // namespace tandem
