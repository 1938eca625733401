#pragma once

#include <memory>
#include <vector>
#include "engine/input_processor.hpp"
#include "engine/replica.hpp"
#include "engine/request_queue.hpp"
#include "runtime/rank.hpp"

namespace tandem {

/// Does this rank's part in serving requests, until rank 0's `requests` says to stop.
///
/// Rank 0 has the frontend. Each replica's first rank leads it, and its other ranks follow.
void play_role(Rank& rank, RequestQueue& requests, const InputProcessor* input);

/// Hands the request queue's requests to `replicas` and their tokens, as text, to the callers,
/// until the request queue says to stop.
void run_frontend(Rank& rank, RequestQueue& requests, const InputProcessor* input,
                  std::vector<std::unique_ptr<Replica>> replicas);

}  // namespace tandem
