#pragma once

#include "engine/inbox.hpp"
#include "engine/rank.hpp"

namespace tandem {

/// Does this rank's part in serving requests, until rank 0's `inbox` says to stop.
///
/// Rank 0 has the desk. Each replica's first rank leads it, and its other ranks follow.
void play_role(Rank& rank, Inbox& inbox);

}  // namespace tandem
