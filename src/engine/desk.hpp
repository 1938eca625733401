#pragma once

#include <memory>
#include <vector>

#include "engine/inbox.hpp"
#include "engine/replica.hpp"

namespace tandem {

/// Hands the inbox's requests to `replicas` and their tokens, as text, to the callers, until the
/// inbox says to stop.
void keep_desk(Rank& rank, Inbox& inbox, std::vector<std::unique_ptr<Replica>> replicas);

}  // namespace tandem
