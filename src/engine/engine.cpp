#include "tandem/engine.hpp"

#include <cstdio>
#include <future>
#include <thread>

#include "base/error.hpp"
#include "engine/roles.hpp"

namespace tandem {
namespace {

void print_warnings(LogLevel level, std::string_view line) {
  if (level >= LogLevel::kWarning) fmt::print(stderr, "tandem: warning: {}\n", line);
}

}  // namespace

class Engine::Impl {
 public:
  Impl(const EngineOptions& options, std::shared_ptr<Transport> transport)
      : reporter_{options.on_log ? options.on_log : print_warnings, options.on_progress},
        rank_(transport ? transport->rank() : 0) {
    std::promise<void> loaded;
    std::future<void> loading = loaded.get_future();
    thread_ = std::jthread(&Impl::run, this, options, std::move(transport), std::move(loaded));
    loading.get();
  }

  ~Impl() { inbox_.post_stop(); }

  int rank() const { return rank_; }
  const EngineInfo& info() const { return info_; }

  const Intake& intake(const char* call) const {
    require_rank_0(call);
    return *intake_;
  }

  EngineMetrics metrics() const {
    require_rank_0("metrics");
    return inbox_.metrics();
  }

  Arrival accept(const Request& request) const {
    Submission submission = intake("generate").accept(request);
    limits_.check_prompt(submission.prompt.size());
    return {std::move(submission),
            {std::make_shared<TokenChannel>(), TextStream(request.stop),
             request.skip_special_tokens, request.min_tokens - 1}};
  }

  void submit(Arrival arrival) {
    inbox_.post([&](Inbox::Mail& mail) { mail.arrivals.push_back(std::move(arrival)); });
  }

  std::vector<RankStats> rank_stats() {
    require_rank_0("rank_stats");
    std::future<std::vector<RankStats>> stats;
    inbox_.post([&](Inbox::Mail& mail) { stats = mail.stats_wanted.emplace_back().get_future(); });
    return stats.get();
  }

  void wait() const {
    if (rank_ == 0) refuse("rank 0 would wait for itself; call Engine::wait on the other ranks");
    ending_.get();
  }

 private:
  void require_rank_0(const char* call) const {
    if (rank_ != 0) refuse("Engine::{} was called on rank {}; call it on rank 0", call, rank_);
  }

  void run(const EngineOptions& options, std::shared_ptr<Transport> transport,
           std::promise<void> loaded) {
    std::optional<Rank> rank;
    try {
      rank.emplace(options, std::move(transport), reporter_);
    } catch (...) {
      return loaded.set_exception(std::current_exception());
    }
    info_ = rank->info();
    limits_ = rank->limits();
    intake_ = rank->intake();
    loaded.set_value();
    try {
      play_role(*rank, inbox_);
      ended_.set_value();
    } catch (...) {
      ended_.set_exception(std::current_exception());
      rank->abandon();
    }
  }

  const Reporter reporter_;
  const int rank_;
  // Written once, before the constructor returns.
  EngineInfo info_;
  SchedulerLimits limits_;
  std::shared_ptr<const Intake> intake_;

  Inbox inbox_;
  std::promise<void> ended_;
  std::shared_future<void> ending_ = ended_.get_future();
  std::jthread thread_;  // last, so that it is joined first
};

Engine::Engine(const EngineOptions& options, std::shared_ptr<Transport> ranks)
    : impl_(std::make_unique<Impl>(options, std::move(ranks))) {}

Engine::~Engine() = default;
Engine::Engine(Engine&& other) noexcept = default;
Engine& Engine::operator=(Engine&& other) noexcept = default;

int Engine::rank() const { return impl_->rank(); }
const EngineInfo& Engine::info() const { return impl_->info(); }

Generation Engine::generate(const Request& request) {
  Arrival arrival = impl_->accept(request);
  Generation generation(arrival.outlet.channel, arrival.submission.prompt);
  impl_->submit(std::move(arrival));
  return generation;
}

std::vector<RankStats> Engine::rank_stats() { return impl_->rank_stats(); }
EngineMetrics Engine::metrics() const { return impl_->metrics(); }

Prompt Engine::tokenize(const Request& request) const {
  return impl_->intake("tokenize").tokenize(request);
}

std::string Engine::detokenize(const std::vector<TokenId>& ids) const {
  const TextCodec& codec = impl_->intake("detokenize").codec_for("text");
  return ids.empty() ? "" : codec.prepare({.prompt_token_ids = ids}).text;
}

std::string Engine::token_bytes(TokenId id) const {
  const TextCodec* codec = impl_->intake("token_bytes").codec();
  return std::string(codec != nullptr ? codec->bytes(id) : "");
}

void Engine::wait() { impl_->wait(); }

}  // namespace tandem
