#pragma once

// What the ranks tell each other while the engine runs.

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "comm/communicator.hpp"
#include "engine/mask_changes.hpp"
#include "grammar/grammar.hpp"
#include "scheduler/scheduler.hpp"
#include "tandem/engine.hpp"

namespace tandem {

/// From the frontend to a replica's lead.
struct Submit {
  int32_t dp_group = 0;
  Submission submission;
  std::string grammar;  // its source, if the answer is constrained
};
/// From the frontend to a lead, before the first grammar. Only rank 0 has read the tokenizer.
struct UseTokens {
  grammar::Tokens tokens;
};
struct Cancel {
  RequestId id = 0;
};
/// From the frontend to any rank, which answers with its RankStats.
struct SendStats {};
/// From the frontend to leads and idle ranks, and from a lead to its replica.
struct Stop {};
/// A StepPlan goes from a lead to its replica, and MaskChanges to the last stage.
using Command = std::variant<Submit, UseTokens, Cancel, SendStats, Stop, StepPlan, MaskChanges>;

/// A replica's state after its latest step or command.
struct ReplicaStatus {
  SchedulerCounts counts;
  bool idle = true;
  uint64_t graph_replays = 0;
  Seconds last_step{};
  Seconds computing{};
  CollectiveTimes collectives;
};

/// From a lead to the frontend.
struct Report {
  std::vector<SequenceEvent> events;
  ReplicaStatus status;
  uint64_t commands_done = 0;
};

/// For Order, Report, StepResult and RankStats.
template <typename Message>
std::string pack(const Message& message);
template <typename Message>
Message unpack(std::string_view bytes);

}  // namespace tandem
