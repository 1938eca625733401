#include "comm/host_group.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

namespace tandem {
namespace {

/// Up to this much traffic a rank, one round in which all send everything beats two lean rounds.
constexpr size_t kOneRoundBytes = 32768;

class HostGroup final : public Group {
 public:
  HostGroup(Control& control, DType wire_type) : control_(control), wire_type_(wire_type) {}

  DType sum_type() const override { return DType::kFloat32; }

  void all_reduce(TensorView sum) override {
    const int ranks = control_.size();
    const int64_t count = sum.rows * sum.cols;
    const size_t width = size_of(wire_type_);
    // Between two ranks one round moves no more bytes than two would.
    const bool one_round = ranks == 2 || count * width * (ranks - 1) <= kOneRoundBytes;
    const auto share_of = [&](int rank) {
      return one_round ? Range{0, count} : Range{count * rank / ranks, count * (rank + 1) / ranks};
    };
    const Range mine = share_of(control_.rank());
    grow(narrowed_, count * width);
    grow(received_, mine.size() * width * ranks);
    const auto part_for = [&](int rank) {
      return std::span(narrowed_).subspan(share_of(rank).begin * width,
                                          share_of(rank).size() * width);
    };
    const auto term_from = [&](int rank) {
      if (rank == control_.rank()) return part_for(rank);
      return std::span(received_).subspan(rank * mine.size() * width, mine.size() * width);
    };

    float* values = sum.row<float>(0);
    convert(values, DType::kFloat32, narrowed_.data(), wire_type_, count);
    swap_with_all(part_for, term_from);
    // Every rank adds the same rounded terms in the same order, and so gets the same bits.
    convert(term_from(0).data(), wire_type_, values + mine.begin, DType::kFloat32, mine.size());
    for (int rank = 1; rank < ranks; ++rank) add(term_from(rank), values + mine.begin);
    if (ranks == 2) return;

    // Rounding the total after one round too keeps a row's result independent of its batch.
    const std::span<std::byte> total = part_for(control_.rank());
    convert(values + mine.begin, DType::kFloat32, total.data(), wire_type_, mine.size());
    if (!one_round) swap_with_all([&](int) { return total; }, part_for);
    convert(narrowed_.data(), wire_type_, values, DType::kFloat32, count);
  }

  void all_gather(const void* mine, void* all, size_t bytes) override {
    const auto part = [&](int rank) {
      return std::span(static_cast<std::byte*>(all) + rank * bytes, bytes);
    };
    std::memcpy(part(control_.rank()).data(), mine, bytes);
    swap_with_all([&](int) { return part(control_.rank()); }, part);
  }

 private:
  static void grow(std::vector<std::byte>& buffer, size_t bytes) {
    if (buffer.size() < bytes) buffer.resize(bytes);
  }

  void swap_with_all(const auto& send_to, const auto& receive_from) {
    sends_.clear();
    receives_.clear();
    // Each rank starts with its neighbour, so that no one link is hit by all at once.
    for (int step = 1; step < control_.size(); ++step) {
      const int peer = (control_.rank() + step) % control_.size();
      sends_.push_back({peer, send_to(peer)});
      receives_.push_back({peer, receive_from(peer)});
    }
    control_.exchange(sends_, receives_);
  }

  void add(std::span<const std::byte> term, float* total) const {
    const size_t width = size_of(wire_type_);
    float widened[1024];
    for (size_t done = 0, count = term.size() / width; done < count; done += std::size(widened)) {
      const size_t run = std::min(std::size(widened), count - done);
      convert(term.data() + done * width, wire_type_, widened, DType::kFloat32, run);
      for (size_t i = 0; i < run; ++i) total[done + i] += widened[i];
    }
  }

  Control& control_;
  DType wire_type_;
  std::vector<std::byte> narrowed_;  // this rank's whole term
  std::vector<std::byte> received_;  // [ranks, this rank's share]
  std::vector<Outgoing> sends_;
  std::vector<Incoming> receives_;
};

}  // namespace

std::unique_ptr<Group> make_host_group(Control& control, DType wire_type) {
  return std::make_unique<HostGroup>(control, wire_type);
}

}  // namespace tandem
