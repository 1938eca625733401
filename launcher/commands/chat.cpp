#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "core/error.hpp"
#include "launcher/commands/answer.hpp"
#include "launcher/job.hpp"
#include "launcher/log.hpp"
#include "launcher/mpi/launch_context.hpp"

namespace tandem::cli {
namespace {

/// The layout is chosen before the first turn, and should also suit one that pastes a document.
constexpr size_t kLongTurnTokens = 2048;

/// The next line that is not blank, or nothing at the end of the input.
std::optional<std::string> read_turn(bool interactive) {
  for (std::string line;;) {
    flush_log();
    // On stderr, like the statistics before it: mpirun keeps no order between the two streams.
    if (interactive) std::cerr << "> ";
    if (!std::getline(std::cin, line)) {
      if (interactive) std::cerr << '\n';
      return std::nullopt;
    }
    if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
    line.erase(line.find_last_not_of(" \t\r") + 1);
    if (!line.empty()) return line;
  }
}

void converse(Engine& engine, Request request, Console& console) {
  if (!engine.info().has_chat_template) {
    refuse("the model has no chat template; use an Instruct model, or tandem generate --raw");
  }
  const bool interactive = reaches_terminal(STDIN_FILENO);
  if (interactive) console.log(LogLevel::kInfo, "/clear starts afresh; /exit or Ctrl-D leaves");
  const size_t opening = request.messages.size();
  while (const std::optional<std::string> turn = read_turn(interactive)) {
    if (*turn == "/exit" || *turn == "/quit") return;
    if (*turn == "/clear") {
      request.messages.resize(opening);
      continue;
    }
    request.messages.push_back({"user", *turn});
    try {
      const Answer answer = run_request(engine, request, true);
      request.messages.push_back({"assistant", answer.text()});
      console.log(LogLevel::kInfo, answer.statistics());
    } catch (const Error& error) {
      // A person can try again, and should not lose the conversation over one turn.
      if (!interactive || error.kind() != ErrorKind::kInput) throw;
      console.log(LogLevel::kError, error.what());
      request.messages.pop_back();
    }
  }
}

}  // namespace

void chat(const Invocation& invocation, Job& job) {
  Request request;
  job.on_leader([&] { request = request_without_prompt(invocation); });
  if (invocation.prompt.system) request.messages.push_back({"system", *invocation.prompt.system});
  job.warn_if_output_is_held();
  EngineOptions options = invocation.engine;
  options.max_num_seqs = std::min(options.max_num_seqs, 1);
  options.typical_request = Request{.prompt_token_ids = std::vector<TokenId>(kLongTurnTokens),
                                    .max_tokens = request.max_tokens};
  job.with_engine(options, [&](Engine& engine) { converse(engine, request, job.console()); });
}

}  // namespace tandem::cli
