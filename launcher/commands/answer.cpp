#include "launcher/commands/answer.hpp"

#include <fmt/format.h>

#include "launcher/console.hpp"

namespace tandem::cli {

std::string Answer::text() const {
  std::string joined;
  for (const Token& token : tokens) joined += token.text;
  return joined;
}

double Answer::prefill_rate() const {
  return static_cast<double>(prompt.size()) / first_token_after.count();
}

double Answer::decode_rate() const {
  if (tokens.size() < 2) return 0;
  return static_cast<double>(tokens.size() - 1) / (last_token_after - first_token_after).count();
}

std::string Answer::statistics() const {
  return fmt::format(
      "prompt {} tokens at {:.1f} tok/s, first token after {:.2f} s, answer {} tokens{}{}",
      prompt.size(), prefill_rate(), first_token_after.count(), tokens.size(),
      tokens.size() > 1 ? fmt::format(" at {:.1f} tok/s", decode_rate()) : "",
      tokens.back().finish_reason == FinishReason::kLength ? " (length limit reached)" : "");
}

Answer run_request(Engine& engine, const Request& request, bool show,
                   const std::function<std::shared_ptr<void>(Generation&)>& watch) {
  const Clock::time_point began = Clock::now();
  Generation generation = engine.generate(request);
  const std::shared_ptr<void> watching = watch ? watch(generation) : nullptr;
  Answer answer{.prompt = generation.prompt_token_ids()};
  for (const Token& token : generation) {
    answer.last_token_after = Clock::now() - began;
    if (answer.tokens.empty()) answer.first_token_after = answer.last_token_after;
    if (show) {
      emit(engine.info().has_tokenizer
               ? token.text
               : fmt::format("{}{}", answer.tokens.empty() ? "" : ",", token.id));
    }
    answer.tokens.push_back(token);
  }
  if (show) emit("\n");
  return answer;
}

}  // namespace tandem::cli
