#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "launcher/invocation.hpp"
#include "tandem/engine.hpp"
#include "util/poll.hpp"

namespace tandem::cli {

/// The invocation's request with its tools, but no prompt yet.
Request request_without_prompt(const Invocation& invocation);

/// The same with the prompt, read from whichever option gives it.
Request read_request(const Invocation& invocation);

/// A finished request, and how long it took.
struct Answer {
  std::vector<TokenId> prompt;
  std::vector<Token> tokens;
  Seconds first_token_after{};
  Seconds last_token_after{};

  std::string text() const;
  double prefill_rate() const;
  /// Of the tokens after the first; 0 if there were none.
  double decode_rate() const;
  /// One line for people.
  std::string statistics() const;
};

/// With `show`, prints each token as it is made, and ends the line. What `watch` returns is kept
/// until the answer has ended; it may cancel it.
Answer run_request(Engine& engine, const Request& request, bool show,
                   const std::function<std::shared_ptr<void>(Generation&)>& watch = {});

}  // namespace tandem::cli
