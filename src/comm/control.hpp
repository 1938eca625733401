#pragma once

#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <string_view>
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
  ProgressTracker& progress() { return progress_; }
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
  /// The `own` value of each of `ranks`, which include this one and all make the call.
  template <typename T>
  std::vector<T> gather_among(const std::vector<int>& ranks, T own) {
    std::vector<T> all(ranks.size(), own);
    std::vector<Outgoing> sends;
    std::vector<Incoming> receives;
    for (size_t i = 0; i < ranks.size(); ++i) {
      if (ranks[i] == rank_) continue;
      sends.push_back({ranks[i], std::as_bytes(std::span(&own, 1))});
      receives.push_back({ranks[i], std::as_writable_bytes(std::span(&all[i], 1))});
    }
    exchange(sends, receives);
    return all;
  }
  /// `exchange` in two parts.
  [[nodiscard]] Ticket begin(std::span<const Outgoing> sends, std::span<const Incoming> receives) {
    return transport_->begin(sends, receives);
  }
  bool complete(Ticket ticket) { return transport_->complete(ticket); }
  void finish(Ticket ticket);
  /// The same between stages, which wait for as long as each other's steps take.
  void hand_over(std::span<const Outgoing> sends, std::span<const Incoming> receives);

  // From any thread.

  void post(int peer, Channel channel, std::string bytes) {
    transport_->post(peer, channel, std::move(bytes));
  }
  std::vector<int> dead_ranks() {
    return transport_ ? transport_->dead_ranks() : std::vector<int>();
  }
  std::optional<RankMessage> poll(Channel channel, int from = kAnyRank) {
    return transport_->poll(channel, from);
  }
  void flush(Channel channel);
  /// Polls until `ready`, sleeping sooner if no work is due.
  void wait(Awaited awaited, const std::function<bool()>& ready);
  /// Makes every wait on this rank throw `fault`, or an earlier one.
  void give_up(const std::exception_ptr& fault);
  /// While the result lives, `give_up` also calls `act`, which must not wait.
  [[nodiscard]] std::shared_ptr<void> on_giving_up(std::function<void()> act);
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
  ProgressTracker progress_{size()};
  std::once_flag first_fault_;
  std::exception_ptr fault_;
  std::atomic<bool> given_up_ = false;
  std::mutex acts_mutex_;
  std::list<std::function<void()>> acts_;
};

struct Setting {
  std::string name;
  std::string value;  // on one line
};

/// Refuses, on every rank, with the first setting that differs between two of them and both of its
/// values. A rank that lacks a setting has no say in it. Collective.
void require_agreement(Control& control, const std::vector<Setting>& settings,
                       std::string_view remedy);

}  // namespace tandem
