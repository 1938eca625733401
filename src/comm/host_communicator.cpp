#include "comm/host_communicator.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <tuple>
#include <vector>

#include "comm/wire_format.hpp"

namespace tandem {
namespace {

void grow(std::vector<std::byte>& buffer, size_t bytes) {
  if (buffer.size() < bytes) buffer.resize(bytes);
}

/// One all-reduce as it travels. Each rank adds up a share of its units: in one round, all of them.
struct AllReduce {
  int64_t count = 0;
  size_t width = 0;
  int ranks = 0;
  int self = 0;
  std::vector<std::byte> narrowed;  // this rank's whole term
  std::vector<std::byte> received;  // [ranks, this rank's share]
  Ticket ticket = 0;

  void lay_out(int64_t units, size_t unit_bytes, int members, int member) {
    std::tie(count, width, ranks, self) = std::tie(units, unit_bytes, members, member);
    grow(narrowed, count * width);
    grow(received, slice_of(self).size() * width * ranks);
  }
  bool one_round() const { return reduces_in_one_round(ranks, static_cast<double>(count * width)); }
  Range slice_of(int rank) const {
    return one_round() ? Range{0, count} : Range{count * rank / ranks, count * (rank + 1) / ranks};
  }
  std::span<std::byte> part_for(int rank) {
    return std::span(narrowed).subspan(slice_of(rank).begin * width, slice_of(rank).size() * width);
  }
  std::span<std::byte> term_from(int rank) {
    const std::span<std::byte> own = part_for(self);
    return rank == self ? own : std::span(received).subspan(rank * own.size(), own.size());
  }
};

class HostCommunicator final : public Communicator {
 public:
  HostCommunicator(Control& control, std::vector<int> members, DType wire_type,
                   std::function<bool()> read_ahead)
      : control_(control),
        members_(std::move(members)),
        self_(static_cast<int>(std::ranges::find(members_, control.rank()) - members_.begin())),
        wire_{wire_type},
        read_ahead_(std::move(read_ahead)) {}

  DType reduce_type() const override { return DType::kFloat32; }

  void begin_reduce(TensorView view) override {
    AllReduce& reduce = reduces_[begun_++ % reduces_.size()];
    reduce.lay_out(wire_.units_in(view), wire_.unit_bytes(), size(), self_);
    wire_.pack(view, {0, reduce.count}, reduce.narrowed.data());
    reduce.ticket = begin_swap([&](int rank) { return reduce.part_for(rank); },
                               [&](int rank) { return reduce.term_from(rank); });
  }

  void all_reduce(TensorView view) override {
    if (begun_ == finished_) begin_reduce(view);
    AllReduce& reduce = reduces_[finished_++ % reduces_.size()];
    const std::span values(view.row<float>(0), static_cast<size_t>(view.rows * view.cols));
    if (wire_.type == DType::kFloat16) unrounded_.assign(values.begin(), values.end());
    add_terms(reduce, view);
    if (wire_.type == DType::kFloat16) redo_overflowed(values);
  }

  /// Each message also carries the sender's gaps, from which this rank learns how much of its
  /// time in each exchange it spent waiting for a later arrival. That needs no common clock.
  void all_gather(const void* mine, void* all, size_t bytes) override {
    const size_t length = bytes + gaps_.size() * sizeof(float);
    grow(gathered_, length * size());
    const auto message = [&](int rank) {
      return std::span(gathered_).subspan(rank * length, length);
    };
    std::byte* own = message(self_).data();
    std::memcpy(own, mine, bytes);
    std::ranges::copy(std::as_bytes(std::span(gaps_)), own + bytes);
    const size_t reported = gaps_.size();
    finish_swap(begin_swap([&](int) { return message(self_); }, message));

    for (int rank = 0; rank < size(); ++rank) {
      std::memcpy(static_cast<std::byte*>(all) + rank * bytes, message(rank).data(), bytes);
    }
    for (size_t i = 0; i < reported; ++i) {
      float longest = 0;
      for (int rank = 0; rank < size(); ++rank) {
        float gap = 0;
        std::memcpy(&gap, &message(rank)[bytes + i * sizeof gap], sizeof gap);
        longest = std::max(longest, gap);
      }
      const Seconds waited = std::min(Seconds(longest - gaps_[i]), durations_[i]);
      times_.waiting += waited;
      times_.network += durations_[i] - waited;
    }
    gaps_.erase(gaps_.begin(), gaps_.end() - 1);
    durations_.erase(durations_.begin(), durations_.end() - 1);
  }

  void reduce_scatter(TensorView partial, std::span<const Range> shares) override {
    const Range all{shares.front().begin, shares.back().end};
    if (all.empty()) return;
    const auto part_for = lay_out_rows(partial, shares);
    wire_.pack_rows(partial.slice_rows(all), packed_rows_.data());
    const std::span<std::byte> own = part_for(self_);
    grow(gathered_, own.size() * size());
    const auto term_from = [&](int rank) {
      return rank == self_ ? own : std::span(gathered_).subspan(rank * own.size(), own.size());
    };
    finish_swap(begin_swap(part_for, term_from));
    for (int rank = 0; rank < size(); ++rank) {
      wire_.unpack_rows(term_from(rank).data(), rank > 0, partial.slice_rows(shares[self_]));
    }
  }

  void all_gather_rows(TensorView rows, std::span<const Range> shares) override {
    const Range all{shares.front().begin, shares.back().end};
    if (all.empty()) return;
    const auto part_of = lay_out_rows(rows, shares);
    wire_.pack_rows(rows.slice_rows(shares[self_]), part_of(self_).data());
    finish_swap(begin_swap([&](int) { return part_of(self_); }, part_of));
    wire_.unpack_rows(packed_rows_.data(), false, rows.slice_rows(all));
  }

  void send(const void* data, size_t bytes, int member) override {
    const Clock::time_point began = Clock::now();
    control_.hand_over({{Outgoing{members_[member], {static_cast<const std::byte*>(data), bytes}}}},
                       {});
    times_.network += Clock::now() - began;
  }

  void receive(void* data, size_t bytes, int member) override {
    control_.hand_over({}, {{Incoming{members_[member], {static_cast<std::byte*>(data), bytes}}}});
  }

  void settle_times() override {
    std::byte nothing{};
    all_gather(&nothing, &nothing, 0);
  }

  CollectiveTimes times() const override { return times_; }

 private:
  int size() const { return static_cast<int>(members_.size()); }

  /// Gives each member's place in `packed_rows_`.
  std::function<std::span<std::byte>(int)> lay_out_rows(TensorView view,
                                                        std::span<const Range> shares) {
    const size_t row_bytes = wire_.row_bytes(view.cols);
    grow(packed_rows_, (shares.back().end - shares.front().begin) * row_bytes);
    return [this, shares, row_bytes](int rank) {
      return std::span(packed_rows_)
          .subspan((shares[rank].begin - shares.front().begin) * row_bytes,
                   shares[rank].size() * row_bytes);
    };
  }

  Ticket begin_swap(const auto& send_to, const auto& receive_from) {
    sends_.clear();
    receives_.clear();
    // Each rank starts with its neighbour, so that no one link is hit by all at once.
    for (int step = 1; step < size(); ++step) {
      const int peer = (self_ + step) % size();
      if (!send_to(peer).empty()) sends_.push_back({members_[peer], send_to(peer)});
      if (!receive_from(peer).empty()) receives_.push_back({members_[peer], receive_from(peer)});
    }
    const Clock::time_point began = Clock::now();
    const Ticket ticket = control_.begin(sends_, receives_);
    times_.network += Clock::now() - began;
    return ticket;
  }

  void finish_swap(Ticket ticket) {
    const Clock::time_point began = Clock::now();
    while (read_ahead_ && !control_.complete(ticket) && read_ahead_()) {
    }
    control_.finish(ticket);
    gaps_.push_back(std::chrono::duration<float>(began - last_exchange_).count());
    last_exchange_ = Clock::now();
    durations_.emplace_back(last_exchange_ - began);
  }

  void add_terms(AllReduce& reduce, TensorView view) {
    finish_swap(reduce.ticket);
    // Every rank adds the same rounded terms in the same order, and so gets the same bits.
    const Range mine = reduce.slice_of(self_);
    for (int rank = 0; rank < size(); ++rank) {
      wire_.unpack(reduce.term_from(rank).data(), mine, rank > 0, view);
    }
    if (size() == 2) return;

    // Rounding the total after one round too keeps a row's result independent of its batch.
    const std::span<std::byte> total = reduce.part_for(self_);
    wire_.pack(view, mine, total.data());
    if (!reduce.one_round()) {
      finish_swap(
          begin_swap([&](int) { return total; }, [&](int rank) { return reduce.part_for(rank); }));
    }
    wire_.unpack(reduce.narrowed.data(), {0, reduce.count}, false, view);
  }

  /// One rank keeps its sums in fp32, so those that float16 cannot hold travel again in that type.
  /// All ranks see the same ones.
  void redo_overflowed(std::span<float> totals) {
    std::vector<float> own;
    for (size_t i = 0; i < totals.size(); ++i) {
      if (!std::isfinite(totals[i])) own.push_back(unrounded_[i]);
    }
    if (own.empty()) return;
    std::vector terms(size(), own);
    finish_swap(
        begin_swap([&](int) { return std::as_bytes(std::span(own)); },
                   [&](int rank) { return std::as_writable_bytes(std::span(terms[rank])); }));
    size_t next = 0;
    for (float& total : totals) {
      if (std::isfinite(total)) continue;
      total = 0;
      for (const std::vector<float>& term : terms) total += term[next];
      ++next;
    }
  }

  Control& control_;
  std::vector<int> members_;  // their ranks in `control_`; elsewhere, a rank is an index here
  int self_;
  WireFormat wire_;
  std::function<bool()> read_ahead_;
  std::array<AllReduce, 2> reduces_;
  uint64_t begun_ = 0;
  uint64_t finished_ = 0;
  std::vector<float> unrounded_;
  std::vector<std::byte> gathered_;
  std::vector<std::byte> packed_rows_;
  std::vector<Outgoing> sends_;
  std::vector<Incoming> receives_;

  // For each exchange not yet in `times_`: the seconds since the one before, and how long it took.
  std::vector<float> gaps_;
  std::vector<Seconds> durations_;
  Clock::time_point last_exchange_ = Clock::now();
  CollectiveTimes times_;
};

}  // namespace

std::unique_ptr<Communicator> make_host_communicator(Control& control, std::vector<int> members,
                                                     DType wire_type,
                                                     std::function<bool()> read_ahead) {
  return std::make_unique<HostCommunicator>(control, std::move(members), wire_type,
                                            std::move(read_ahead));
}

}  // namespace tandem
