#include <algorithm>

#include "launcher/commands/answer.hpp"
#include "launcher/commands/report.hpp"
#include "launcher/job.hpp"

namespace tandem::cli {
namespace {

Json answer_json(const Answer& answer, Engine& engine, Seconds load_time) {
  Json ids = Json::array();
  Json logprobs = Json::array();
  for (const Token& token : answer.tokens) {
    Json top = Json::array();
    for (const TokenLogprob& other : token.top) {
      top.push_back({{"id", other.id}, {"logprob", other.logprob}});
    }
    ids.push_back(token.id);
    logprobs.push_back({{"id", token.id}, {"logprob", token.logprob}, {"top", std::move(top)}});
  }
  const EngineMetrics metrics = engine.metrics();
  const bool stopped = answer.tokens.back().finish_reason == FinishReason::kStop;
  return {{"text", answer.text()},
          {"prompt_token_ids", answer.prompt},
          {"token_ids", std::move(ids)},
          {"finish_reason", stopped ? "stop" : "length"},
          {"logprobs", std::move(logprobs)},
          {"layout", layout_json(engine.info())},
          {"graph_replays", metrics.graph_replays},
          {"draft_tokens", metrics.draft_tokens},
          {"accepted_draft_tokens", metrics.accepted_draft_tokens},
          {"timings",
           {{"load_s", load_time.count()},
            {"ttft_s", answer.first_token_after.count()},
            {"prefill_tok_s", answer.prefill_rate()},
            {"decode_tok_s", answer.decode_rate()}}},
          {"ranks", ranks_json(engine)}};
}

void print_logprobs(const Answer& answer) {
  for (const Token& token : answer.tokens) {
    std::string line =
        fmt::format("{:>7} {:9.4f} {:<16}", token.id, token.logprob, Json(token.text).dump());
    for (const TokenLogprob& other : token.top) {
      line += fmt::format(" {}:{:.4f}", other.id, other.logprob);
    }
    emit(line + "\n");
  }
}

}  // namespace

void generate(const Invocation& invocation, Job& job) {
  Request request;
  job.on_leader([&] { request = read_request(invocation); });
  if (!invocation.json) job.warn_if_output_is_held();
  EngineOptions options = invocation.engine;
  options.max_num_seqs = std::min(options.max_num_seqs, 1);
  options.typical_request = request;
  job.with_engine(options, [&](Engine& engine) {
    const Answer answer = run_request(engine, request, !invocation.json);
    if (invocation.json) {
      emit_json(answer_json(answer, engine, job.load_time()));
    } else if (invocation.logprobs) {
      print_logprobs(answer);
    }
    job.console().log(LogLevel::kInfo, fmt::format("loaded in {:.2f} s, {}",
                                                   job.load_time().count(), answer.statistics()));
  });
}

}  // namespace tandem::cli
