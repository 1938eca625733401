#pragma once

#include <span>
#include <vector>

#include "comm/communicator.hpp"
#include "parallel/axis.hpp"

namespace tandem {

/// A rank's place under DP attention.
struct DpMember {
  Communicator* dp_group = nullptr;
  int member = 0;  // of the whole group
  int members = 1;
};

/// Under DP attention, each rank keeps the residual of only its share of its DP group's rows. A
/// sublayer's ranks gather their shares as its input, and reduce-scatter its output. As attention's
/// ranks are one DP group, that moves about half the bytes of two all-reduces.
class RowShares {
 public:
  enum class Among { kDpGroup, kAll };

  RowShares() = default;
  /// `dp_rows` are those of each DP group. With only one, the shares are off.
  RowShares(Communicator& group, const DpMember& self, std::span<const Range> dp_rows)
      : group_(&group), self_(self), dp_size_(self.members / std::ssize(dp_rows)) {
    for (int member = 0; dp_rows.size() > 1 && member < self.members; ++member) {
      const Range rows = dp_rows[member / dp_size_];
      const Range part = split(rows.size(), dp_size_, member % dp_size_);
      shares_.push_back({rows.begin + part.begin, rows.begin + part.end});
    }
  }

  bool on() const { return !shares_.empty(); }
  Range own() const { return shares_[self_.member]; }

  void reduce_scatter(Among ranks, TensorView partial) const {
    communicator_of(ranks).reduce_scatter(partial, shares_of(ranks));
  }
  void gather(Among ranks, TensorView rows) const {
    communicator_of(ranks).all_gather_rows(rows, shares_of(ranks));
  }

 private:
  Communicator& communicator_of(Among ranks) const {
    return ranks == Among::kAll ? *group_ : *self_.dp_group;
  }
  std::span<const Range> shares_of(Among ranks) const {
    const std::span all(shares_);
    return ranks == Among::kAll ? all : all.subspan(self_.member / dp_size_ * dp_size_, dp_size_);
  }

  Communicator* group_ = nullptr;
  DpMember self_;
  int64_t dp_size_ = 1;
  std::vector<Range> shares_;  // by member
};

}  // namespace tandem
