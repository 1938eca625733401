#include "engine/roles.hpp"

#include <pthread.h>

#include <thread>
#include <utility>

namespace tandem {
namespace {

std::optional<Command> next_command(Control& control) {
  const std::optional<RankMessage> message = control.poll(Channel::kCommands);
  return message ? std::optional(unpack<Command>(message->bytes)) : std::nullopt;
}

void send_stats(Rank& rank) { rank.control().post(0, Channel::kStats, pack(rank.stats())); }

/// Runs the plans of this rank's lead. An idle rank gets none.
void follow(Rank& rank) {
  Control& control = rank.control();
  const RankCoords& coords = rank.coords();
  const bool has_results = coords.stage > 0 && coords.member == 0 &&
                           coords.stage == rank.layout().parallelism.pipeline - 1;
  const auto busy = [&] { return !coords.idle() && rank.worker().busy(); };
  const auto collect = [&] {
    const StepResult result = rank.worker().collect();
    if (!has_results) return;
    control.post(rank.layout().lead_of(coords.replica), Channel::kResults, pack(result));
  };

  SampleCommand masks;
  for (;;) {
    std::optional<Command> command;
    control.wait(busy() ? Awaited::device() : Awaited::work(), [&] {
      if (busy() && rank.worker().finished()) return true;
      command = next_command(control);
      return command.has_value();
    });
    if (!command) {
      collect();
    } else if (const auto* plan = std::get_if<StepPlan>(&*command)) {
      if (rank.worker().full()) collect();
      rank.worker().start(*plan);
    } else if (const auto* changes = std::get_if<MaskChanges>(&*command)) {
      changes->apply(masks.masks);
      rank.worker().sample(masks);
    } else if (std::holds_alternative<SendStats>(*command)) {
      send_stats(rank);
    } else {
      break;
    }
  }
  while (busy()) collect();
  if (!coords.idle()) rank.worker().finish();
  for (const Channel channel : {Channel::kResults, Channel::kStats}) control.flush(channel);
}

/// Leads this rank's replica for a frontend that is elsewhere. No step waits for a word from there,
/// so a replica is as fast behind a slow link as beside the frontend.
void lead_replica(Rank& rank) {
  Control& control = rank.control();
  LocalReplica replica(rank);
  std::optional<Command> command;
  const auto has_command = [&] { return command || (command = next_command(control)); };
  uint64_t obeyed = 0;
  for (bool stopped = false; !stopped;) {
    if (replica.status().idle) control.wait(Awaited::work(), has_command);
    const uint64_t reported = obeyed;
    for (; !stopped && has_command(); command.reset()) {
      if (std::holds_alternative<SendStats>(*command)) {
        send_stats(rank);
        continue;
      }
      if (auto* tokens = std::get_if<UseTokens>(&*command)) replica.use(std::move(*tokens));
      if (auto* submit = std::get_if<Submit>(&*command)) replica.submit(std::move(*submit));
      if (const auto* cancel = std::get_if<Cancel>(&*command)) replica.cancel(*cancel);
      stopped = std::holds_alternative<Stop>(*command);
      ++obeyed;
    }
    Report report{.commands_done = obeyed};
    if (stopped) {
      replica.stop();
    } else {
      report.events = replica.advance(has_command);
    }
    report.status = replica.status();
    if (obeyed > reported || !report.events.empty() || report.status.idle) {
      control.post(0, Channel::kReports, pack(report));
    }
  }
  for (const Channel channel : {Channel::kReports, Channel::kStats}) control.flush(channel);
}

/// The frontend gets a thread of its own, so that rank 0's steps delay no other replica's tokens.
void run_frontend_beside_replica(Rank& rank, RequestQueue& requests, const InputProcessor* input) {
  Control& control = rank.control();
  std::vector<std::unique_ptr<Replica>> replicas;
  replicas.reserve(rank.layout().parallelism.replicas());
  for (int replica = 0; replica < rank.layout().parallelism.replicas(); ++replica) {
    replicas.push_back(std::make_unique<RemoteReplica>(control, rank.layout().lead_of(replica)));
  }
  const auto sharing_failure = [&](const auto& work) {
    try {
      work();
    } catch (...) {
      control.give_up(std::current_exception());
      requests.close(std::current_exception());
    }
  };
  std::jthread frontend([&] {
    pthread_setname_np(pthread_self(), "tandem-frontend");
    sharing_failure([&] { run_frontend(rank, requests, input, std::move(replicas)); });
  });
  sharing_failure([&] { lead_replica(rank); });
  frontend.join();
  control.check();
}

}  // namespace

void play_role(Rank& rank, RequestQueue& requests, const InputProcessor* input) {
  const RankCoords& coords = rank.coords();
  if (rank.control().rank() != 0) {
    return !coords.idle() && coords.stage == 0 && coords.member == 0 ? lead_replica(rank)
                                                                     : follow(rank);
  }
  if (rank.layout().parallelism.replicas() > 1)
    return run_frontend_beside_replica(rank, requests, input);
  std::vector<std::unique_ptr<Replica>> only;
  only.push_back(std::make_unique<LocalReplica>(rank));
  run_frontend(rank, requests, input, std::move(only));
}

}  // namespace tandem
