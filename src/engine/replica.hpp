#pragma once

#include <functional>
#include <vector>

#include "engine/messages.hpp"
#include "engine/rank.hpp"
#include "scheduler/lanes.hpp"

namespace tandem {

/// One copy of the model, as the desk sees it.
class Replica {
 public:
  virtual ~Replica() = default;

  virtual void submit(Submit order) = 0;
  virtual void cancel(const Cancel& order) = 0;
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

  void submit(Submit order) override { lanes_.submit(order.lane, std::move(order.submission)); }
  void cancel(const Cancel& order) override { lanes_.cancel(order.lane, order.id); }
  std::vector<SequenceEvent> advance(const std::function<bool()>& interrupted) override;
  ReplicaStatus status() const override;
  void stop() override;

 private:
  bool start_step();
  bool is_our_turn_at_head(const StepPlan& plan) const;
  void launch(StepPlan plan, const std::vector<int>& ranks);
  std::optional<StepResult> finished_step();
  std::optional<StepResult> await_step(const std::function<bool()>& interrupted);
  std::vector<SequenceEvent> commit(StepResult result);
  StepResult run_head(std::string head_input);
  void tell(const std::vector<int>& ranks, const Order& order);
  Seconds take_time();
  void account();

  Rank& rank_;
  Lanes lanes_;
  std::vector<int> members_;               // the replica's ranks
  int last_stage_;                         // the rank whose worker has the results
  size_t depth_;                           // steps in flight
  std::optional<StepPlan> awaiting_head_;  // the one in flight whose head the first stage will run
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

  void submit(Submit order) override { send(std::move(order)); }
  void cancel(const Cancel& order) override { send(order); }
  std::vector<SequenceEvent> advance(const std::function<bool()>& interrupted) override;
  ReplicaStatus status() const override;
  void stop() override;

 private:
  void send(const Order& order);

  Control& control_;
  int lead_;
  uint64_t orders_sent_ = 0;
  Report latest_;
};

}  // namespace tandem
