#include "engine/replica.hpp"

#include <algorithm>
#include <utility>

namespace tandem {

LocalReplica::LocalReplica(Rank& rank) : rank_(rank), lanes_(rank.limits()) {
  const Layout& layout = rank.layout();
  const int replica = rank.seat().replica;
  const int stages = layout.parallelism.pipeline;
  for (const int seated : layout.seated) {
    if (layout.seats[seated].replica == replica) members_.push_back(seated);
  }
  last_stage_ = layout.rank_at(replica, stages - 1, 0);
  // A draft needs the last step's tokens, so none can be queued behind it.
  depth_ = stages > 1 || rank.limits().draft_tokens > 0 ? stages : rank.worker().capacity();
}

/// `ranks` include this one.
void LocalReplica::tell(const std::vector<int>& ranks, const Order& order) {
  if (ranks.size() == 1) return;
  const std::string bytes = pack(order);
  Control& control = rank_.control();
  for (const int member : ranks) {
    if (member != control.rank()) control.post(member, Channel::kOrders, bytes);
  }
}

bool LocalReplica::start_step() {
  if (lanes_.plans_in_flight() == depth_ || rank_.worker().full()) return false;
  account();
  std::optional<StepPlan> plan = lanes_.plan();
  if (!plan) return false;
  if (is_our_turn_at_head(*plan)) {
    plan->leg = Leg::kLayers;
    awaiting_head_ = plan;
  }
  launch(std::move(*plan), members_);
  return true;
}

/// Of two steps that follow each other around the stages, each then keeps to one stage's
/// head. The stages run their heads at the same time, and neither waits.
bool LocalReplica::is_our_turn_at_head(const StepPlan& plan) const {
  const auto samples = [](const SequenceStep& one) { return one.logit_rows > 0; };
  return rank_.layout().shares_head && lanes_.plans_in_flight() > 1 && !awaiting_head_ &&
         std::ranges::any_of(plan.sequences, samples);
}

void LocalReplica::launch(StepPlan plan, const std::vector<int>& ranks) {
  Worker& worker = rank_.worker();
  const Order order(std::move(plan));
  tell(ranks, order);
  // NCCL may hold this thread until the others join in, and MPI sends only while it is called.
  if (worker.capacity() > 1) rank_.control().flush(Channel::kOrders);
  worker.start(std::get<StepPlan>(order));
}

std::optional<StepResult> LocalReplica::finished_step() {
  Control& control = rank_.control();
  Worker& worker = rank_.worker();
  const bool finished = worker.finished();
  if (last_stage_ == control.rank()) {
    if (!finished) return std::nullopt;
    account();
    return worker.collect();
  }
  account();
  if (finished) worker.collect();
  const std::optional<Letter> letter = control.poll(Channel::kResults, last_stage_);
  if (!letter) return std::nullopt;
  // The last stage has ended this step, so the first has too.
  if (worker.in_flight() == lanes_.plans_in_flight()) worker.collect();
  return unpack<StepResult>(letter->bytes);
}

std::optional<StepResult> LocalReplica::await_step(const std::function<bool()>& interrupted) {
  std::optional<StepResult> result;
  const bool was_full = rank_.worker().full();
  const bool local = last_stage_ == rank_.control().rank();
  rank_.control().wait(local ? Awaited::device() : Awaited::stage(last_stage_), [&] {
    result = finished_step();
    const bool can_start = lanes_.plans_in_flight() < depth_ && !rank_.worker().full();
    return result || (can_start && (was_full || interrupted()));
  });
  return result;
}

std::vector<SequenceEvent> LocalReplica::advance(const std::function<bool()>& interrupted) {
  // A result that is already here comes first, so that its sequences join the next step.
  std::optional<StepResult> result;
  if (lanes_.plans_in_flight() > 0) result = finished_step();
  if (!result && start_step()) {
    result = finished_step();
  } else if (!result && lanes_.plans_in_flight() > 0) {
    result = await_step(interrupted);
  }
  return result ? commit(std::move(*result)) : std::vector<SequenceEvent>();
}

std::vector<SequenceEvent> LocalReplica::commit(StepResult result) {
  if (!result.head_input.empty()) result = run_head(std::move(result.head_input));
  const Seconds busy = working_ + stage_waits_;
  last_step_ = busy - std::exchange(busy_at_commit_, busy);
  return lanes_.commit(std::move(result));
}

StepResult LocalReplica::run_head(std::string head_input) {
  Worker& worker = rank_.worker();
  StepPlan plan = std::exchange(awaiting_head_, std::nullopt).value();
  plan.leg = Leg::kHead;
  plan.head_input = std::move(head_input);
  if (worker.full()) worker.collect();
  account();
  launch(std::move(plan), rank_.layout().group_of(rank_.control().rank()));
  while (worker.in_flight() > 1) worker.collect();
  StepResult result = worker.collect();
  working_ += take_time();
  return result;
}

Seconds LocalReplica::take_time() {
  const Clock::time_point now = Clock::now();
  return now - std::exchange(accounted_, now);
}

/// Books the time since the last call to whatever the replica has been doing.
void LocalReplica::account() {
  const Seconds passed = take_time();
  if (rank_.worker().busy()) {
    working_ += passed;
  } else if (lanes_.plans_in_flight() > 0) {
    stage_waits_ += passed;
  }
}

ReplicaStatus LocalReplica::status() const {
  CollectiveTimes times = rank_.collective_times();
  const Seconds computing = working_ - times.network - times.waiting;
  times.waiting += stage_waits_;
  return {lanes_.counts(), lanes_.idle(), rank_.worker().graph_replays(),
          last_step_,      computing,     times};
}

void LocalReplica::stop() {
  while (lanes_.plans_in_flight() > 0) {
    if (auto result = await_step([] { return false; })) commit(std::move(*result));
  }
  tell(members_, Stop{});
  rank_.control().flush(Channel::kOrders);
}

void RemoteReplica::send(const Order& order) {
  control_.post(lead_, Channel::kOrders, pack(order));
  ++orders_sent_;
}

std::vector<SequenceEvent> RemoteReplica::advance(const std::function<bool()>& /*interrupted*/) {
  std::vector<SequenceEvent> events;
  while (const std::optional<Letter> letter = control_.poll(Channel::kReports, lead_)) {
    latest_ = unpack<Report>(letter->bytes);
    events.insert(events.end(), latest_.events.begin(), latest_.events.end());
  }
  return events;
}

ReplicaStatus RemoteReplica::status() const {
  ReplicaStatus status = latest_.status;
  status.idle &= latest_.orders_obeyed == orders_sent_;
  return status;
}

void RemoteReplica::stop() {
  send(Stop{});
  control_.wait(Awaited::work(), [&] {
    advance({});
    return latest_.orders_obeyed == orders_sent_;
  });
}

}  // namespace tandem
