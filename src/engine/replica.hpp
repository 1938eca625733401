#pragma once

#include <functional>
#include <vector>

#include "engine/constraints.hpp"
#include "engine/messages.hpp"
#include "runtime/rank.hpp"
#include "scheduler/dp_schedulers.hpp"

namespace tandem {

/// One copy of the model, as the frontend sees it.
class Replica {
 public:
  virtual ~Replica() = default;

  virtual void use(UseTokens command) = 0;
  virtual void submit(Submit command) = 0;
  virtual void cancel(const Cancel& command) = 0;
  /// What has happened since the last call. If it waits for that, `interrupted` ends the wait.
  virtual std::vector<SequenceEvent> advance(const std::function<bool()>& interrupted) = 0;
  virtual ReplicaStatus status() const = 0;
  /// Releases its ranks, once the steps in flight have ended.
  virtual void stop() = 0;
};

/// The replica that this rank leads. It plans each step, tells the others, and takes part itself.
class LocalReplica final : public Replica {
 public:
  explicit LocalReplica(Rank& rank);

  void use(UseTokens command) override { constraints_.emplace(std::move(command.tokens)); }
  void submit(Submit command) override;
  void cancel(const Cancel& command) override;
  std::vector<SequenceEvent> advance(const std::function<bool()>& interrupted) override;
  ReplicaStatus status() const override;
  void stop() override;

 private:
  bool start_step();
  std::optional<StepResult> finished_step();
  std::optional<StepResult> await_step(const std::function<bool()>& interrupted);
  void commit(StepResult result);
  void admit_compiled();
  SampleCommand share_masks();
  void cancel_failed();
  void tell(const Command& command, std::span<const int> members);
  void account();

  Rank& rank_;
  DpSchedulers dp_groups_;
  std::vector<int> members_;               // the replica's ranks
  std::vector<int> samplers_;              // those of the last stage
  int last_stage_;                         // the rank whose worker has the results
  size_t depth_;                           // steps in flight
  std::deque<Clock::time_point> started_;  // of each
  std::optional<Constraints> constraints_;
  bool owes_masks_ = false;  // to the newest step
  std::vector<uint32_t> shared_masks_;
  std::vector<SequenceEvent> events_;  // for `advance` to return
  Clock::time_point accounted_ = Clock::now();
  Seconds working_{};
  Seconds stage_waits_{};
  Seconds busy_at_commit_{};
  Seconds last_step_{};
};

/// A replica whose lead is another rank or another thread, and runs `lead_replica`.
class RemoteReplica final : public Replica {
 public:
  RemoteReplica(Control& control, int lead) : control_(control), lead_(lead) {}

  void use(UseTokens command) override { send(std::move(command)); }
  void submit(Submit command) override { send(std::move(command)); }
  void cancel(const Cancel& command) override { send(command); }
  std::vector<SequenceEvent> advance(const std::function<bool()>& interrupted) override;
  ReplicaStatus status() const override;
  void stop() override;

 private:
  void send(const Command& command);

  Control& control_;
  int lead_;
  uint64_t commands_sent_ = 0;
  Report latest_;
};

}  // namespace tandem
