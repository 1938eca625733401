#pragma once

#include "engine/inbox.hpp"
#include "engine/rank.hpp"

namespace tandem {

/// Rank 0's loop: turns the inbox's requests into steps, and tells the other ranks what to do.
/// Returns once asked to stop. However it ends, every request and later post gets an answer.
void lead(Rank& rank, Inbox& inbox);

/// The other ranks' loop: does as rank 0 says, until it says to stop.
void follow(Rank& rank);

}  // namespace tandem
