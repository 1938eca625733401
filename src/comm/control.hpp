#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/transport.hpp"

namespace tandem {

/// Host messages between the ranks of one engine. All but the accessors are collective.
class Control {
 public:
  /// A null `transport` means one rank. `stall_timeout` bounds the waits within a step.
  Control(std::shared_ptr<Transport> transport, Seconds stall_timeout);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(hosts_.size()); }
  const std::string& host(int rank) const { return hosts_[rank]; }
  /// A rank's index among the ranks on its host.
  int local_rank(int rank) const;
  int local_rank() const { return local_rank(rank_); }
  /// Such as "rank 1 on gpu2".
  std::string describe(int rank) const;
  Seconds stall_timeout() const { return stall_timeout_; }

  /// Gives every rank the `message` of rank 0. The others wait for as long as it takes.
  void broadcast(std::string& message);
  /// Every rank's message, in rank order. Waits for as long as the slowest takes.
  std::vector<std::string> all_gather(const std::string& mine);
  /// Runs `work`, which must not communicate. If it throws on any rank, all throw one Error.
  void together(const std::function<void()>& work);
  /// Transfers within a step. Throws, naming the peer, if one is silent past the stall time-out.
  void exchange(std::span<const Outgoing> sends, std::span<const Incoming> receives);

 private:
  void transfer(std::span<const Outgoing> sends, std::span<const Incoming> receives,
                const Patience& patience);

  std::shared_ptr<Transport> transport_;
  Seconds stall_timeout_;
  int rank_ = 0;
  std::vector<std::string> hosts_;
};

}  // namespace tandem
