#include "tandem/engine.hpp"

#include <future>
#include <thread>

#include "core/error.hpp"
#include "engine/engine_core.hpp"

namespace tandem {

class Engine::Impl {
 public:
  Impl(const EngineOptions& options, std::shared_ptr<Transport> transport)
      : rank_(transport ? transport->rank() : 0),
        core_(std::make_shared<EngineCore>(options)),
        thread_(&EngineCore::run, core_, std::move(transport)) {}

  ~Impl() { core_->release() ? thread_.join() : thread_.detach(); }

  int rank() const { return rank_; }
  EngineCore& core() const { return *core_; }

  /// For calls that only rank 0 may make.
  EngineCore& frontend(const char* call) const {
    if (rank_ != 0) refuse("Engine::{} was called on rank {}; call it on rank 0", call, rank_);
    return *core_;
  }

 private:
  const int rank_;
  const std::shared_ptr<EngineCore> core_;
  std::thread thread_;
};

Engine::Engine(const EngineOptions& options, std::shared_ptr<Transport> ranks)
    : impl_(std::make_unique<Impl>(options, std::move(ranks))) {
  impl_->core().await_loading();
}

Engine::~Engine() = default;
Engine::Engine(Engine&& other) noexcept = default;
Engine& Engine::operator=(Engine&& other) noexcept = default;

int Engine::rank() const { return impl_->rank(); }
const EngineInfo& Engine::info() const { return impl_->core().info(); }

Generation Engine::generate(const Request& request) {
  EngineCore& core = impl_->frontend("generate");
  Submit command = core.input_processor().accept(request, info().max_model_len);
  core.limits().check_prompt(command.submission.prompt.size());
  const auto channel = std::make_shared<TokenChannel>();
  Generation generation(channel, command.submission.prompt);
  // A grammar counts on the text of every token that it allows.
  RequestOutput output{
      .channel = channel,
      .text = TextStream(request.stop),
      .skip_special_tokens = request.skip_special_tokens && command.grammar.empty(),
      .tokens_before_stop = request.min_tokens - 1,
      .include_stop = request.include_stop_str_in_output,
      .top_logprobs = request.top_logprobs,
      .prompt_logprobs = request.prompt_logprobs.value_or(0)};
  core.requests().submit({std::move(command), std::move(output)});
  return generation;
}

std::vector<RankStats> Engine::rank_stats() {
  RequestQueue& requests = impl_->frontend("rank_stats").requests();
  std::future<std::vector<RankStats>> stats;
  requests.post([&](RequestQueue::Pending& pending) {
    stats = pending.stats_wanted.emplace_back().get_future();
  });
  while (stats.wait_for(Seconds(0.1)) != std::future_status::ready) requests.check();
  try {
    return stats.get();
  } catch (const std::future_error&) {
    impl_->core().await_ending();
    throw;
  }
}

EngineMetrics Engine::metrics() const { return impl_->frontend("metrics").requests().metrics(); }

Prompt Engine::tokenize(const Request& request) const {
  return impl_->frontend("tokenize").input_processor().tokenize(request);
}

std::optional<Prompt> Engine::tokenize_within(const Request& request, size_t max_tokens) const {
  return impl_->frontend("tokenize_within").input_processor().tokenize_within(request, max_tokens);
}

std::string Engine::detokenize(const std::vector<TokenId>& ids) const {
  const TextCodec& codec = impl_->frontend("detokenize").input_processor().codec_for("text");
  return ids.empty() ? "" : codec.prepare({.prompt_token_ids = ids}).text;
}

std::string Engine::token_bytes(TokenId id) const {
  const TextCodec* codec = impl_->frontend("token_bytes").input_processor().codec();
  return std::string(codec != nullptr ? codec->bytes(id) : "");
}

void Engine::fail(const Error& fault) {
  impl_->frontend("fail").requests().close(std::make_exception_ptr(fault));
}

void Engine::wait() {
  if (rank() == 0) refuse("rank 0 would wait for itself; call Engine::wait on the other ranks");
  impl_->core().await_ending();
}

}  // namespace tandem
