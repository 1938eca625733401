#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "comm/transport.hpp"

namespace tandem {

/// Host messages between the ranks of one engine.
class Control {
 public:
  /// A null `transport` means one rank. `stall_timeout` bounds the wait for the others to make
  /// theirs, and each wait within a step.
  Control(std::shared_ptr<Transport> transport, Seconds stall_timeout);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(hosts_.size()); }
  const std::string& host(int rank) const { return hosts_[rank]; }
  const std::vector<std::string>& hosts() const { return hosts_; }
  /// A rank's index among the ranks on its host.
  int local_rank(int rank) const;
  int local_rank() const { return local_rank(rank_); }
  /// Such as "rank 1 on gpu2".
  std::string describe(int rank) const;
  std::string library() const { return transport_ ? transport_->library() : ""; }
  Seconds stall_timeout() const { return stall_timeout_; }
  /// Lifts the deadline in steps, as heartbeats tell a slow rank from a lost one.
  void rely_on_heartbeats() { step_deadline_ = Seconds::max(); }

  // Collective.

  /// Gives every rank the `message` of rank 0. The others wait for as long as it takes.
  void broadcast(std::string& message);
  /// Every rank's message, in rank order. Waits for as long as the slowest takes.
  std::vector<std::string> all_gather(const std::string& mine);
  /// Runs `work`, which must not communicate. If it throws on any rank, all throw one Error.
  void together(const std::function<void()>& work);

  // Between some ranks.

  /// Transfers within a step. Throws, naming the peer, if one is silent past the stall time-out.
  void exchange(std::span<const Outgoing> sends, std::span<const Incoming> receives);
  /// The same in two parts. `meanwhile` is called again and again while `finish` waits.
  [[nodiscard]] Ticket begin(std::span<const Outgoing> sends, std::span<const Incoming> receives) {
    return transport_->begin(sends, receives);
  }
  void finish(Ticket ticket, const std::function<void()>& meanwhile);
  /// The same between stages, which wait for as long as each other's steps take.
  void hand_over(std::span<const Outgoing> sends, std::span<const Incoming> receives);

  // From any thread.

  void post(int peer, Channel channel, std::string bytes) {
    transport_->post(peer, channel, std::move(bytes));
  }
  std::vector<int> dead_ranks() {
    return transport_ ? transport_->dead_ranks() : std::vector<int>();
  }
  std::optional<Letter> poll(Channel channel, int from = kAnyRank) {
    return transport_->poll(channel, from);
  }
  void flush(Channel channel);
  /// Polls until `ready`, sleeping sooner if no work is due.
  void wait(Awaited awaited, const std::function<bool()>& ready);
  /// Makes every wait on this rank throw `fault`, or an earlier one.
  void give_up(const std::exception_ptr& fault);
  /// Throws that fault, if there is one.
  void check() const;

 private:
  std::vector<std::string> all_gather(const std::string& mine, const Patience& patience);
  void transfer(std::span<const Outgoing> sends, std::span<const Incoming> receives,
                const Patience& patience);
  void await(Ticket ticket, Patience patience);

  std::shared_ptr<Transport> transport_;
  Seconds stall_timeout_;
  Seconds step_deadline_;
  int rank_ = 0;
  std::vector<std::string> hosts_;
  std::once_flag first_fault_;
  std::exception_ptr fault_;
  std::atomic<bool> given_up_ = false;
};

}  // namespace tandem
