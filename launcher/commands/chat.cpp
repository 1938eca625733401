#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "core/error.hpp"
#include "launcher/commands/answer.hpp"
#include "launcher/job.hpp"
#include "launcher/line_editor.hpp"
#include "launcher/log.hpp"
#include "launcher/mpi/launch_context.hpp"
#include "launcher/mpi/supervisor.hpp"
#include "util/strings.hpp"

namespace tandem::cli {
namespace {

/// The layout is chosen before the first turn, and should also suit one that pastes a document.
constexpr size_t kLongTurnTokens = 2048;

constexpr const char* kChatHelp =
    "/clear   start afresh\n"
    "/forget  drop the older half of the conversation, to make room\n"
    "/exit    leave; so does Ctrl-D\n"
    "Ctrl-C ends an answer. The arrow keys edit a turn, and bring back earlier ones.\n";

class TurnReader {
 public:
  TurnReader() {
    if (interactive_ && !started_as_rank()) editor_.emplace();
  }

  bool interactive() const { return interactive_; }

  /// The next turn that is not blank, or nothing at the end of the input.
  std::optional<std::string> next() {
    while (std::optional<std::string> turn = read()) {
      if (turn->starts_with("\xEF\xBB\xBF")) turn->erase(0, 3);
      turn->erase(turn->find_last_not_of(" \t\r\n") + 1);
      if (!turn->empty()) return turn;
    }
    return std::nullopt;
  }

 private:
  std::optional<std::string> read() {
    flush_log();
    if (editor_) return editor_->read();
    const bool edited = interactive_ && supervised();
    if (edited) announce(Sign::kWantsTurn);
    // On stderr, like the statistics before it: mpirun keeps no order between the two streams.
    if (interactive_ && !edited) std::cerr << "> ";
    if (std::string turn; std::getline(std::cin, turn, edited ? '\0' : '\n')) return turn;
    if (interactive_ && !edited) std::cerr << '\n';
    return std::nullopt;
  }

  const bool interactive_ = reaches_terminal(STDIN_FILENO);
  std::optional<LineEditor> editor_;
};

class Chat {
 public:
  Chat(Engine& engine, Request request, Job& job)
      : engine_(engine), request_(std::move(request)), job_(job), console_(job.console()) {}

  void run() {
    if (turns_.interactive())
      console_.log(LogLevel::kInfo, "/help lists the commands; Ctrl-D leaves");
    while (const std::optional<std::string> turn = turns_.next()) {
      if (is_among(*turn, {"/exit", "/quit"})) return;
      if (*turn == "/help") {
        relay_log(kChatHelp);
      } else if (*turn == "/clear") {
        forget(exchanges());
      } else if (*turn == "/forget") {
        forget((exchanges() + 1) / 2);
      } else {
        take(*turn);
      }
    }
  }

 private:
  int64_t exchanges() const { return (std::ssize(request_.messages) - opening_) / 2; }

  void forget(int64_t count) {
    const auto first = request_.messages.begin() + opening_;
    request_.messages.erase(first, first + 2 * count);
  }

  /// Ctrl-C ends only the answer. Under a plain mpirun it ends the job, whatever a rank does.
  std::shared_ptr<void> stoppable(Generation& generation) {
    if (!turns_.interactive()) return nullptr;
    return job_.on_stop_signal([&generation](StopSignal signal) {
      signal.number == SIGTERM ? StopSignals::die_of(SIGTERM) : generation.cancel();
    });
  }

  void take(const std::string& turn) try {
    request_.messages.push_back({"user", turn});
    const auto context = static_cast<size_t>(engine_.info().max_model_len);
    if (!engine_.tokenize_within(request_, context - 1)) {
      refuse("the context of {} tokens has no room for this turn; {}", context,
             exchanges() > 0 ? kWayOn : "shorten it, or raise --max-model-len");
    }
    const Answer answer =
        run_request(engine_, request_, true, [this](Generation& one) { return stoppable(one); });
    if (answer.tokens.empty()) return request_.messages.pop_back();
    request_.messages.push_back({"assistant", answer.text()});
    console_.log(LogLevel::kInfo, answer.statistics());
    if (answer.prompt.size() + answer.tokens.size() >= context) {
      console_.log(LogLevel::kWarning,
                   fmt::format("the context of {} tokens is full; {}", context, kWayOn));
    }
  } catch (const Error& error) {
    // A person can try again, and should not lose the conversation over one turn.
    if (!turns_.interactive() || error.kind() != ErrorKind::kInput) throw;
    console_.log(LogLevel::kError, error.what());
    console_.forget_last_error();
    request_.messages.pop_back();
  }

  static constexpr const char* kWayOn =
      "/forget drops the older half of the conversation, and /clear all of it";

  Engine& engine_;
  Request request_;
  const int64_t opening_ = std::ssize(request_.messages);
  Job& job_;
  Console& console_;
  TurnReader turns_;
};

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
  job.with_engine(options, [&](Engine& engine) {
    if (!engine.info().has_chat_template) {
      refuse("the model has no chat template; use an Instruct model, or tandem generate --raw");
    }
    Chat(engine, request, job).run();
  });
}

}  // namespace tandem::cli
