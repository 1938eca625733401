#include "engine/roles.hpp"

#include <algorithm>
#include <map>

#include "core/error.hpp"
#include "scheduler/request_router.hpp"

namespace tandem {
namespace {

// Between looks for the reports of replicas. No step waits for one, only the tokens do, but each
// look takes a core from the replica beside the frontend. So slow steps are looked for less often.
constexpr Seconds kShortestPause{0.002};
constexpr Seconds kLongestPause{0.01};
constexpr int kLooksPerStep = 20;

class Frontend {
 public:
  Frontend(Rank& rank, RequestQueue& requests, const InputProcessor* input,
           std::vector<std::unique_ptr<Replica>> replicas)
      : rank_(rank),
        requests_(requests),
        input_(*input),
        codec_(input->codec()),
        replicas_(std::move(replicas)),
        has_tokens_(replicas_.size()),
        dp_groups_(rank.limits().dp_groups),
        router_(rank.layout().parallelism.data, int64_t{rank.limits().idle_pages} * kPageTokens) {}

  void run() {
    while (read_mail()) {
      drop_cancelled();
      publish_metrics();
      for (const auto& replica : replicas_) {
        deliver(replica->advance([&] { return requests_.has_mail(); }));
      }
    }
    for (const auto& replica : replicas_) replica->stop();
    Control& control = rank_.control();
    for (int rank = 1; rank < control.size(); ++rank) {
      if (rank_.layout().coords[rank].idle())
        control.post(rank, Channel::kCommands, pack<Command>(Stop{}));
    }
    control.flush(Channel::kCommands);
  }

 private:
  struct Delivery {
    std::shared_ptr<TokenChannel> channel;
    std::optional<Token> token;
    std::exception_ptr error;  // in place of one
  };

  /// False once the engine is to stop.
  bool read_mail() {
    const auto idle = [](const auto& replica) { return replica->status().idle; };
    if (std::ranges::all_of(replicas_, idle)) {
      const auto waiting = rank_.control().progress().waiting(Awaited::work());
      pending_ = requests_.take(std::min(rank_.control().stall_timeout() / 4, Seconds(1)));
    } else {
      pending_ = requests_.take(replicas_.size() > 1 ? pause_for_reports() : Seconds::zero());
    }
    for (Arrival& arrival : pending_.arrivals) {
      Submit& command = arrival.command;
      const RequestId id = command.submission.id = next_id_++;
      answers_.emplace(id, std::move(arrival.output));
      const int target = router_.assign(id, command.submission.prompt);
      const int replica = target / dp_groups_;
      if (!command.grammar.empty() && !has_tokens_[replica]) {
        replicas_[replica]->use({input_.grammar_tokens()});
        has_tokens_[replica] = true;
      }
      command.dp_group = target % dp_groups_;
      replicas_[replica]->submit(std::move(command));
    }
    for (; !pending_.stats_wanted.empty(); pending_.stats_wanted.pop_back()) {
      pending_.stats_wanted.back().set_value(gather_stats());
    }
    return !pending_.stop;
  }

  Seconds pause_for_reports() const {
    Seconds pause = kLongestPause;
    for (const auto& replica : replicas_) {
      const ReplicaStatus status = replica->status();
      if (!status.idle) pause = std::min(pause, status.last_step / kLooksPerStep);
    }
    return std::max(pause, kShortestPause);
  }

  std::vector<RankStats> gather_stats() {
    Control& control = rank_.control();
    std::vector<RankStats> all{rank_.stats()};
    for (int rank = 1; rank < control.size(); ++rank) {
      control.post(rank, Channel::kCommands, pack<Command>(SendStats{}));
    }
    for (int rank = 1; rank < control.size(); ++rank) {
      std::optional<RankMessage> message;
      control.wait(Awaited::work(),
                   [&] { return (message = control.poll(Channel::kStats, rank)).has_value(); });
      all.push_back(unpack<RankStats>(message.value().bytes));
    }
    for (RankStats& stats : all) {
      const RankCoords& coords = rank_.layout().coords[stats.rank];
      if (!coords.idle()) stats.kv_bytes *= replicas_[coords.replica]->status().counts.peak_pages;
    }
    return all;
  }

  /// Forgets a request, and with `cancel` tells its replica to.
  void close(RequestId id, bool cancel) {
    const int target = router_.target_of(id);
    if (cancel) replicas_[target / dp_groups_]->cancel({id});
    router_.ended(id);
    answers_.erase(id);
  }

  void drop_cancelled() {
    for (auto next = answers_.begin(); next != answers_.end();) {
      const auto answer = next++;
      if (answer->second.channel->cancelled()) close(answer->first, true);
    }
  }

  void deliver(const std::vector<SequenceEvent>& events) {
    // A reader that has its last token should find the figures already up to date.
    std::vector<Delivery> deliveries;
    for (const SequenceEvent& event : events) prepare(event, deliveries);
    publish_metrics();
    for (Delivery& delivery : deliveries) {
      delivery.token ? delivery.channel->send(std::move(*delivery.token))
                     : delivery.channel->fail(delivery.error);
    }
  }

  void publish_metrics() {
    const ReplicaStatus own = replicas_.front()->status();
    SchedulerCounts counts;
    uint64_t graph_replays = 0;
    for (const auto& replica : replicas_) {
      const ReplicaStatus status = replica->status();
      counts += status.counts;
      graph_replays += status.graph_replays;
    }
    // Collectives are accounted for a little late, which must not make a total go down.
    compute_time_ = std::max(compute_time_, own.computing);
    const double pages = 1.0 * rank_.limits().pages * rank_.layout().parallelism.data;
    requests_.publish(
        {.running_requests = counts.running,
         // Some may still be on their way to a replica.
         .waiting_requests = std::max(static_cast<int>(answers_.size()) - counts.running, 0),
         .kv_cache_usage = static_cast<double>(counts.held_pages) / pages,
         .steps = counts.steps,
         .prompt_tokens = counts.prompt_tokens,
         .cached_prompt_tokens = counts.cached_tokens,
         .generated_tokens = counts.generated_tokens,
         .preemptions = counts.preemptions,
         .draft_tokens = counts.draft_tokens,
         .accepted_draft_tokens = counts.accepted_tokens,
         .graph_replays = graph_replays,
         .compute_seconds = compute_time_.count(),
         .network_seconds = own.collectives.network.count(),
         .waiting_seconds = own.collectives.waiting.count()});
  }

  void prepare(const SequenceEvent& event, std::vector<Delivery>& deliveries) {
    const auto found = answers_.find(event.id);
    if (found == answers_.end()) return;  // it was cancelled, or met a stop string
    RequestOutput& answer = found->second;
    answer.channel->set_cached_tokens(event.cached_tokens);
    if (event.token && event.scored) {
      return answer.channel->add_prompt_logprob(bare_token(*event.token, answer.prompt_logprobs));
    }
    answer.channel->set_prefill_seconds(event.seconds_run);
    Delivery& delivery = deliveries.emplace_back(Delivery{answer.channel});
    if (event.token) {
      delivery.token = token_for(event, answer);
    } else {
      delivery.error = std::make_exception_ptr(event.ending == Ending::kFailed
                                                   ? Error(event.error_kind, event.error)
                                                   : not_finite_error());
    }
    router_.started(event.id);
    if (event.ending || answer.text.stopped()) close(event.id, !event.ending);
  }

  static Token bare_token(const SampledToken& sampled, int alternatives) {
    Token token{.id = sampled.id, .logprob = sampled.logprob};
    for (const RankedToken& top :
         std::span(sampled.top, std::min(sampled.top_count, alternatives))) {
      token.top.push_back({top.id, top.value});
    }
    return token;
  }

  Token token_for(const SequenceEvent& event, RequestOutput& answer) const {
    TextStream& text = answer.text;
    Token token = bare_token(*event.token, answer.top_logprobs);
    const bool eos = event.ending == Ending::kStopToken;
    if (codec_ != nullptr && !eos) {
      const std::string_view bytes = codec_->bytes(token.id);
      const bool may_stop = answer.tokens_before_stop-- <= 0;
      token.skipped = answer.skip_special_tokens && codec_->answer_bytes(token.id) != bytes;
      token.text = token.skipped ? text.push_hidden(bytes, may_stop) : text.push(bytes, may_stop);
    }
    if (event.ending) token.text += text.finish();
    if (answer.include_stop) token.text += text.stop_string();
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
  RequestQueue& requests_;
  const InputProcessor& input_;
  const TextCodec* codec_;
  std::vector<std::unique_ptr<Replica>> replicas_;
  std::vector<bool> has_tokens_;  // by replica: whether it has had UseTokens
  int dp_groups_;
  RequestRouter router_;
  std::map<RequestId, RequestOutput> answers_;
  RequestQueue::Pending pending_;
  RequestId next_id_ = 0;
  Seconds compute_time_{};
};

}  // namespace

void run_frontend(Rank& rank, RequestQueue& requests, const InputProcessor* input,
                  std::vector<std::unique_ptr<Replica>> replicas) {
  Frontend(rank, requests, input, std::move(replicas)).run();
}

}  // namespace tandem
