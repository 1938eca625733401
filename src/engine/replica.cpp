#include "engine/replica.hpp"

#include <thread>
#include <utility>

namespace tandem {
namespace {

/// Between looks at a grammar that is being compiled, when there is no other work.
constexpr Seconds kCompilePause{0.002};

}  // namespace

LocalReplica::LocalReplica(Rank& rank) : rank_(rank), dp_groups_(rank.limits()) {
  const Layout& layout = rank.layout();
  const int replica = rank.coords().replica;
  const int stages = layout.parallelism.pipeline;
  for (const int active : layout.active) {
    if (layout.coords[active].replica == replica) members_.push_back(active);
  }
  last_stage_ = layout.rank_at(replica, stages - 1, 0);
  samplers_ = layout.group_of(last_stage_);
  depth_ = stages > 1 ? stages : rank.worker().capacity();
}

void LocalReplica::submit(Submit command) {
  if (!command.grammar.empty()) return constraints_.value().add(std::move(command));
  dp_groups_.submit(command.dp_group, std::move(command.submission));
}

void LocalReplica::cancel(const Cancel& command) {
  dp_groups_.cancel(command.id);
  if (constraints_) constraints_->forget(command.id);
}

void LocalReplica::admit_compiled() {
  if (!constraints_) return;
  for (Submit& command : constraints_->release(events_)) {
    dp_groups_.submit(command.dp_group, std::move(command.submission));
  }
}

void LocalReplica::cancel_failed() {
  for (const SequenceEvent& event : events_) {
    if (event.ending == Ending::kFailed) dp_groups_.cancel(event.id);
  }
}

void LocalReplica::tell(const Command& command, std::span<const int> members) {
  if (members_.size() == 1) return;
  const std::string bytes = pack(command);
  Control& control = rank_.control();
  for (const int member : members) {
    if (member != control.rank()) control.post(member, Channel::kCommands, bytes);
  }
  // NCCL may hold this thread until the others join in, and MPI sends only while it is called.
  if (rank_.worker().capacity() > 1) control.flush(Channel::kCommands);
}

SampleCommand LocalReplica::share_masks() {
  owes_masks_ = false;
  SampleCommand command = constraints_.value().masks(dp_groups_.masked_rows(), events_);
  cancel_failed();
  if (members_.size() > 1) {
    tell(MaskChanges::between(shared_masks_, command.masks), samplers_);
    shared_masks_ = command.masks;
  }
  return command;
}

bool LocalReplica::start_step() {
  if (dp_groups_.plans_in_flight() == depth_ || rank_.worker().full()) return false;
  account();
  dp_groups_.set_time(Clock::now());
  std::optional<StepPlan> plan = dp_groups_.plan();
  if (!plan) return false;
  started_.push_back(Clock::now());
  const Command command(std::move(*plan));
  tell(command, members_);
  const StepPlan& step = std::get<StepPlan>(command);
  owes_masks_ = std::ranges::any_of(step.sequences, &SequenceStep::masked);
  // A step that is queued behind another gets its masks once that one's tokens are known.
  const bool known =
      owes_masks_ && (dp_groups_.plans_in_flight() == 1 || samplers_.size() < members_.size());
  Worker& worker = rank_.worker();
  std::optional<SampleCommand> masks;
  // On the CPU this thread runs the forward pass itself, so the masks travel meanwhile.
  if (known && worker.capacity() == 1) masks = share_masks();
  worker.start(step);
  if (known) worker.sample(masks ? *masks : share_masks());
  return true;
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
  const std::optional<RankMessage> message = control.poll(Channel::kResults, last_stage_);
  if (!message) return std::nullopt;
  // The last stage has ended this step, so the first has too.
  if (worker.in_flight() == dp_groups_.plans_in_flight()) worker.collect();
  return unpack<StepResult>(message->bytes);
}

std::optional<StepResult> LocalReplica::await_step(const std::function<bool()>& interrupted) {
  std::optional<StepResult> result;
  const bool was_full = rank_.worker().full();
  const bool local = last_stage_ == rank_.control().rank();
  rank_.control().wait(local ? Awaited::device() : Awaited::stage(last_stage_), [&] {
    result = finished_step();
    const bool can_start = dp_groups_.plans_in_flight() < depth_ && !rank_.worker().full();
    return result || (can_start && (was_full || interrupted()));
  });
  return result;
}

std::vector<SequenceEvent> LocalReplica::advance(const std::function<bool()>& interrupted) {
  admit_compiled();
  // A result that is already here comes first, so that its sequences join the next step.
  std::optional<StepResult> result;
  if (dp_groups_.plans_in_flight() > 0) result = finished_step();
  if (!result && start_step()) {
    result = finished_step();
  } else if (!result && dp_groups_.plans_in_flight() > 0) {
    result = await_step(interrupted);
  } else if (!result && constraints_ && constraints_->held() > 0) {
    const auto waiting = rank_.control().progress().waiting(Awaited::work());
    std::this_thread::sleep_for(kCompilePause);
  }
  if (result) commit(std::move(*result));
  return std::exchange(events_, {});
}

void LocalReplica::commit(StepResult result) {
  const Seconds busy = working_ + stage_waits_;
  last_step_ = busy - std::exchange(busy_at_commit_, busy);
  // A worker times only its own stage.
  if (last_stage_ != rank_.control().rank() && result.seconds > 0) {
    result.seconds = Seconds(Clock::now() - started_.front()).count();
  }
  started_.pop_front();
  dp_groups_.set_time(Clock::now());
  std::vector<SequenceEvent> events = dp_groups_.commit(std::move(result));
  if (constraints_) constraints_->follow(events);
  events_.insert(events_.end(), events.begin(), events.end());
  cancel_failed();
  if (owes_masks_) rank_.worker().sample(share_masks());
}

/// Books the time since the last call to whatever the replica has been doing.
void LocalReplica::account() {
  const Clock::time_point now = Clock::now();
  const Seconds passed = now - std::exchange(accounted_, now);
  if (rank_.worker().busy()) {
    working_ += passed;
  } else if (dp_groups_.plans_in_flight() > 0) {
    stage_waits_ += passed;
  }
}

ReplicaStatus LocalReplica::status() const {
  CollectiveTimes times = rank_.collective_times();
  Seconds computing = working_ - times.network - times.waiting;
  if (const DeviceTimes* device = rank_.worker().device_times()) {
    computing = device->computing();
    times = device->collectives();
  }
  times.waiting += stage_waits_;
  const bool idle = dp_groups_.idle() && (!constraints_ || constraints_->held() == 0);
  return {dp_groups_.counts(), idle, rank_.worker().graph_replays(), last_step_, computing, times};
}

void LocalReplica::stop() {
  while (dp_groups_.plans_in_flight() > 0) {
    if (auto result = await_step([] { return false; })) commit(std::move(*result));
  }
  tell(Stop{}, members_);
  rank_.control().flush(Channel::kCommands);
  rank_.worker().finish();
}

void RemoteReplica::send(const Command& command) {
  control_.post(lead_, Channel::kCommands, pack(command));
  ++commands_sent_;
}

std::vector<SequenceEvent> RemoteReplica::advance(const std::function<bool()>& /*interrupted*/) {
  std::vector<SequenceEvent> events;
  while (const std::optional<RankMessage> message = control_.poll(Channel::kReports, lead_)) {
    latest_ = unpack<Report>(message->bytes);
    events.insert(events.end(), latest_.events.begin(), latest_.events.end());
  }
  return events;
}

ReplicaStatus RemoteReplica::status() const {
  ReplicaStatus status = latest_.status;
  status.idle &= latest_.commands_done == commands_sent_;
  return status;
}

void RemoteReplica::stop() {
  send(Stop{});
  control_.wait(Awaited::work(), [&] {
    advance({});
    return latest_.commands_done == commands_sent_;
  });
}

}  // namespace tandem
