#pragma once

#include <string_view>

#include "text/conversation.hpp"

namespace tandem {

/// Qwen3.5's templates and their successors raise on things that clients commonly send. This gives
/// a conversation the nearest form that the template with this `source` takes.
Conversation within_rules_of(std::string_view source, Conversation conversation);

}  // namespace tandem
