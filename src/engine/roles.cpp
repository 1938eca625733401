#include "engine/roles.hpp"

#include <pthread.h>

#include <thread>
#include <utility>

#include "engine/desk.hpp"

namespace tandem {
namespace {

std::optional<Order> next_order(Control& control) {
  const std::optional<Letter> letter = control.poll(Channel::kOrders);
  return letter ? std::optional(unpack<Order>(letter->bytes)) : std::nullopt;
}

void send_stats(Rank& rank) { rank.control().post(0, Channel::kStats, pack(rank.stats())); }

/// Runs the plans of this rank's lead. An idle rank gets none.
void follow(Rank& rank) {
  Control& control = rank.control();
  const Seat& seat = rank.seat();
  const bool has_results =
      seat.stage > 0 && seat.member == 0 && seat.stage == rank.layout().parallelism.pipeline - 1;
  const auto busy = [&] { return !seat.idle() && rank.worker().busy(); };
  const auto collect = [&] {
    const StepResult result = rank.worker().collect();
    if (!has_results) return;
    control.post(rank.layout().lead_of(seat.replica), Channel::kResults, pack(result));
  };

  for (;;) {
    std::optional<Order> order;
    control.wait(busy() ? Awaited::device() : Awaited::work(), [&] {
      if (busy() && rank.worker().finished()) return true;
      order = next_order(control);
      return order.has_value();
    });
    if (!order) {
      collect();
    } else if (const auto* plan = std::get_if<StepPlan>(&*order)) {
      if (rank.worker().full()) collect();
      rank.worker().start(*plan);
    } else if (std::holds_alternative<SendStats>(*order)) {
      send_stats(rank);
    } else {
      break;
    }
  }
  while (busy()) collect();
  for (const Channel channel : {Channel::kResults, Channel::kStats}) control.flush(channel);
}

/// Leads this rank's replica for a desk that is elsewhere. No step waits for a word from there,
/// so a replica is as fast behind a slow link as beside the desk.
void lead_replica(Rank& rank) {
  Control& control = rank.control();
  LocalReplica replica(rank);
  std::optional<Order> order;
  const auto has_order = [&] { return order || (order = next_order(control)); };
  uint64_t obeyed = 0;
  for (bool stopped = false; !stopped;) {
    if (replica.status().idle) control.wait(Awaited::work(), has_order);
    const uint64_t reported = obeyed;
    for (; !stopped && has_order(); order.reset()) {
      if (std::holds_alternative<SendStats>(*order)) {
        send_stats(rank);
        continue;
      }
      if (auto* submit = std::get_if<Submit>(&*order)) replica.submit(std::move(*submit));
      if (const auto* cancel = std::get_if<Cancel>(&*order)) replica.cancel(*cancel);
      stopped = std::holds_alternative<Stop>(*order);
      ++obeyed;
    }
    Report report{.orders_obeyed = obeyed};
    if (stopped) {
      replica.stop();
    } else {
      report.events = replica.advance(has_order);
    }
    report.status = replica.status();
    if (obeyed > reported || !report.events.empty() || report.status.idle) {
      control.post(0, Channel::kReports, pack(report));
    }
  }
  for (const Channel channel : {Channel::kReports, Channel::kStats}) control.flush(channel);
}

/// The desk gets a thread of its own, so that rank 0's steps delay no other replica's tokens.
void keep_desk_beside_replica(Rank& rank, Inbox& inbox) {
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
      inbox.close(std::current_exception());
    }
  };
  std::jthread desk([&] {
    pthread_setname_np(pthread_self(), "tandem-desk");
    sharing_failure([&] { keep_desk(rank, inbox, std::move(replicas)); });
  });
  sharing_failure([&] { lead_replica(rank); });
  desk.join();
  control.check();
}

}  // namespace

void play_role(Rank& rank, Inbox& inbox) {
  const Seat& seat = rank.seat();
  if (rank.control().rank() != 0) {
    return !seat.idle() && seat.stage == 0 && seat.member == 0 ? lead_replica(rank) : follow(rank);
  }
  if (rank.layout().parallelism.replicas() > 1) return keep_desk_beside_replica(rank, inbox);
  std::vector<std::unique_ptr<Replica>> only;
  only.push_back(std::make_unique<LocalReplica>(rank));
  keep_desk(rank, inbox, std::move(only));
}

}  // namespace tandem
