#pragma once

#include "tandem/tandem.hpp"
#include "tests/support/files.hpp"
#include "tests/support/thread_ranks.hpp"

namespace tandem::test {

inline EngineOptions demo() {
  return {.model = demo_model(), .device = Device::kCpu, .threads = 1, .on_log = [](auto...) {}};
}

inline std::string text_of(Generation generation) {
  std::string text;
  for (const Token& token : generation) text += token.text;
  return text;
}

using Trace = std::vector<TokenId>;

inline Trace trace_of(Generation generation) {
  Trace trace;
  for (const Token& token : generation) trace.push_back(token.id);
  return trace;
}

/// Requests that differ in length and in the way that they sample.
inline Request numbered(int number) {
  Request request{.sampling = {.temperature = 2.F, .seed = number},
                  .max_tokens = 30 + number,
                  .ignore_eos = true};
  for (int i = 0; i < 1 + number * 3; ++i) request.prompt_token_ids.push_back(i * 5 % 200);
  if (number % 2 == 0) request.sampling.frequency_penalty = 1;
  if (number % 3 == 0) request.sampling.top_k = 8;
  if (number % 4 == 1) request.sampling.top_p = 0.9F;
  if (number % 5 == 0) request.sampling.repetition_penalty = 1.3F;
  return request;
}

inline void on_ranks(int ranks, EngineOptions options, const std::function<void(Engine&)>& work) {
  if (!options.tensor_parallel_size) options.tensor_parallel_size = ranks;
  run_on_ranks(ranks, [&](std::shared_ptr<Transport> transport) {
    Engine engine(options, std::move(transport));
    engine.rank() == 0 ? work(engine) : engine.wait();
  });
}

}  // namespace tandem::test
