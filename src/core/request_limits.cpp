#include "core/request_limits.hpp"

#include <algorithm>
#include <limits>

#include "core/sampling.hpp"

namespace tandem {
namespace {

constexpr int kUnlimited = std::numeric_limits<int>::max();

void check_sampling(const Sampling& sampling) {
  require_within("temperature", sampling.temperature.value_or(1), 0.F, 1e6F);
  require_within("top_k", sampling.top_k.value_or(0), -1, kUnlimited);
  if (const float top_p = sampling.top_p.value_or(1); !(top_p > 0 && top_p <= 1)) {
    refuse("top_p is {}; give a value above 0, up to 1", top_p);
  }
  require_within("min_p", sampling.min_p.value_or(0), 0.F, 1.F);
  require_within("repetition_penalty", sampling.repetition_penalty.value_or(1), 1e-6F, 1e6F);
  require_within("presence_penalty", sampling.presence_penalty, -2.F, 2.F);
  require_within("frequency_penalty", sampling.frequency_penalty, -2.F, 2.F);
  require_within<size_t>("the size of logit_bias", sampling.logit_bias.size(), 0, kMaxLogitBiases);
  for (const auto& bias : sampling.logit_bias) {
    require_within("a logit_bias", bias.second, -100.F, 100.F);
  }
}

}  // namespace

void check_settings(const Request& request) {
  check_sampling(request.sampling);
  const int max_tokens = request.max_tokens.value_or(kUnlimited);
  if (max_tokens < 1) refuse("max_tokens is {}; ask for at least 1", max_tokens);
  require_within("min_tokens", request.min_tokens, 0, max_tokens);
  require_within("logprobs", request.top_logprobs, 0, kMaxTopLogprobs);
  require_within("prompt_logprobs", request.prompt_logprobs.value_or(0), 0, kMaxTopLogprobs);
  require_within<size_t>("the number of stop_token_ids", request.stop_token_ids.size(), 0,
                         kMaxStopTokens / 2);
  if (std::ranges::count(request.stop, "") > 0) refuse("a stop string is empty; leave it out");
}

}  // namespace tandem
