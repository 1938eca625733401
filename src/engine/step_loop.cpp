#include "engine/step_loop.hpp"

#include <algorithm>
#include <map>

#include "base/error.hpp"

namespace tandem {
namespace {

/// The first byte of each message from rank 0.
enum class Order : char {
  kStart,    // the plan that follows; then collect a step if the worker is full
  kCollect,  // the oldest step
  kReport,
  kStop,
};

class Leader {
 public:
  Leader(Rank& rank, Inbox& inbox)
      : rank_(rank), inbox_(inbox), codec_(rank.intake()->codec()), scheduler_(rank.limits()) {}

  void run() {
    while (read_mail()) {
      drop_cancelled();
      advance();
    }
    while (rank_.worker().busy()) {
      give(Order::kCollect);
      rank_.worker().collect();
    }
    give(Order::kStop);
  }

  void fail_all(const std::exception_ptr& error) {
    inbox_.close(error);
    for (auto& entry : answers_) entry.second.channel->fail(error);
    for (auto& wanted : mail_.stats_wanted) wanted.set_exception(error);
  }

 private:
  struct Delivery {
    std::shared_ptr<TokenChannel> channel;
    std::optional<Token> token;  // none if the logits were not finite
  };

  void give(Order order, const std::optional<StepPlan>& plan = {}) {
    if (rank_.control().size() == 1) return;
    message_.assign(1, static_cast<char>(order));
    if (plan) append_plan(*plan, message_);
    rank_.control().broadcast(message_);
  }

  /// False once the engine is to stop.
  bool read_mail() {
    mail_ = inbox_.take(scheduler_.idle());
    for (Arrival& arrival : mail_.arrivals) {
      arrival.submission.id = next_id_++;
      answers_.emplace(arrival.submission.id, std::move(arrival.outlet));
      scheduler_.submit(std::move(arrival.submission));
    }
    for (; !mail_.stats_wanted.empty(); mail_.stats_wanted.pop_back()) {
      give(Order::kReport);
      mail_.stats_wanted.back().set_value(rank_.gather_stats(scheduler_.pages().peak()));
    }
    return !mail_.stop;
  }

  void drop_cancelled() {
    std::erase_if(answers_, [&](const auto& entry) {
      return entry.second.channel->cancelled() && scheduler_.cancel(entry.first);
    });
  }

  void advance() {
    const std::optional<StepPlan> plan = scheduler_.plan();
    publish_metrics();
    Worker& worker = rank_.worker();
    if (!plan && !worker.busy()) return;

    const Clock::time_point began = Clock::now();
    std::vector<SequenceEvent> events;
    give(plan ? Order::kStart : Order::kCollect, plan);
    if (plan) worker.start(*plan);
    if (!plan || worker.full()) events = scheduler_.commit(worker.collect());
    step_time_ += Clock::now() - began;

    // A reader that has its last token should find the figures already up to date.
    std::vector<Delivery> deliveries;
    for (const SequenceEvent& event : events) prepare(event, deliveries);
    publish_metrics();
    for (Delivery& delivery : deliveries) {
      delivery.token ? delivery.channel->send(std::move(*delivery.token))
                     : delivery.channel->fail(std::make_exception_ptr(not_finite_error()));
    }
  }

  void publish_metrics() {
    const SchedulerCounts counts = scheduler_.counts();
    const CollectiveTimes times = rank_.group().times();
    // Collectives are accounted for a little late, which must not make a total go down.
    compute_time_ = std::max(compute_time_, step_time_ - times.network - times.waiting);
    const double pages = rank_.limits().pages;
    inbox_.publish({.running_requests = counts.running,
                    .waiting_requests = counts.waiting,
                    .kv_cache_usage = 1 - scheduler_.pages().available() / pages,
                    .steps = counts.steps,
                    .prompt_tokens = counts.prompt_tokens,
                    .cached_prompt_tokens = counts.cached_tokens,
                    .generated_tokens = counts.generated_tokens,
                    .preemptions = counts.preemptions,
                    .graph_replays = rank_.worker().graph_replays(),
                    .compute_seconds = compute_time_.count(),
                    .network_seconds = times.network.count(),
                    .waiting_seconds = times.waiting.count()});
  }

  void prepare(const SequenceEvent& event, std::vector<Delivery>& deliveries) {
    const auto found = answers_.find(event.id);
    if (found == answers_.end()) return;  // a stop string came earlier in the same step
    Outlet& answer = found->second;
    answer.channel->set_cached_tokens(event.cached_tokens);
    deliveries.push_back({answer.channel});
    if (event.token) deliveries.back().token = token_for(event, answer);
    if (!event.ending && answer.text.stopped()) scheduler_.cancel(event.id);
    if (event.ending || answer.text.stopped()) answers_.erase(found);
  }

  Token token_for(const SequenceEvent& event, Outlet& answer) const {
    TextStream& text = answer.text;
    const SampledToken& sampled = *event.token;
    Token token{.id = sampled.id, .logprob = sampled.logprob};
    for (const RankedToken& top : std::span(sampled.top, sampled.top_count)) {
      token.top.push_back({top.id, top.value});
    }
    const bool eos = event.ending == Ending::kStopToken;
    if (codec_ != nullptr && !eos) {
      token.text = text.push(
          answer.skip_special_tokens ? codec_->answer_bytes(token.id) : codec_->bytes(token.id),
          answer.tokens_before_stop-- <= 0);
    }
    if (event.ending) token.text += text.finish();
    if (eos || text.stopped()) {
      token.finish_reason = FinishReason::kStop;
    } else if (event.ending) {
      token.finish_reason = FinishReason::kLength;
    }
    return token;
  }

  Error not_finite_error() const {
    const bool narrow = rank_.info().dtype == name_of(DType::kFloat16);
    return {
        ErrorKind::kModel,
        fmt::format("the model produced NaN or infinite logits; {}the checkpoint holds a NaN "
                    "or damaged weight: download it again",
                    narrow ? "try --dtype bfloat16, as float16 may have overflowed; else " : "")};
  }

  Rank& rank_;
  Inbox& inbox_;
  const TextCodec* codec_;
  Scheduler scheduler_;
  std::map<RequestId, Outlet> answers_;
  Inbox::Mail mail_;
  RequestId next_id_ = 0;
  std::string message_;
  Seconds step_time_{};
  Seconds compute_time_{};
};

}  // namespace

void lead(Rank& rank, Inbox& inbox) {
  Leader leader(rank, inbox);
  try {
    leader.run();
  } catch (...) {
    leader.fail_all(std::current_exception());
    throw;
  }
  leader.fail_all(std::make_exception_ptr(
      Error(ErrorKind::kStopped, "the engine was destroyed before the answer ended")));
}

void follow(Rank& rank) {
  Worker& worker = rank.worker();
  std::string message;
  for (;;) {
    rank.control().broadcast(message);
    switch (static_cast<Order>(message[0])) {
      case Order::kStart:
        worker.start(read_plan(std::string_view(message).substr(1)));
        if (worker.full()) worker.collect();
        break;
      case Order::kCollect:
        worker.collect();
        break;
      case Order::kReport:
        rank.gather_stats(0);
        break;
      case Order::kStop:
        return;
    }
  }
}

}  // namespace tandem
