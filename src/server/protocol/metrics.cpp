#include "server/protocol/metrics.hpp"

#include <fmt/format.h>
#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <mutex>

namespace tandem::server {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Gauge;
using prometheus::Histogram;
using Buckets = Histogram::BucketBoundaries;

// vLLM's bounds, so that its dashboards' heat maps keep their rows.
Buckets first_token_buckets() {
  return {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75,
          1,     2.5,   5,    7.5,  10,   20,   40,   80,  160,  640, 2560};
}
Buckets token_buckets() {
  return {0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5,
          0.75, 1,     2.5,  5,     7.5, 10,   20,  40,  80};
}
Buckets request_buckets() {
  return {0.3, 0.5, 0.8, 1,  1.5, 2,   2.5, 5,   10,   15,  20,
          30,  40,  50,  60, 120, 240, 480, 960, 1920, 7680};
}
Buckets length_buckets() {
  return {1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5};
}

void raise_to(Counter& counter, double total) { counter.Increment(total - counter.Value()); }

double seconds(Clock::duration duration) { return Seconds(duration).count(); }

}  // namespace

struct Metrics::Series {
  Series(const std::string& model, const std::string& given_prefix)
      : prefix(given_prefix + ":"), labels{{"model_name", model}} {}

  template <typename Builder>
  auto& family(Builder builder, const std::string& name, const char* help) {
    return builder.Name(prefix + name).Help(help).Labels(labels).Register(registry);
  }
  Gauge& gauge(const char* name, const char* help) {
    return family(prometheus::BuildGauge(), name, help).Add({});
  }
  Family<Counter>& counters(const char* name, const char* help) {
    return family(prometheus::BuildCounter(), name, help);
  }
  Counter& counter(const char* name, const char* help) { return counters(name, help).Add({}); }
  Histogram& histogram(const char* name, const Buckets& buckets, const char* help) {
    return family(prometheus::BuildHistogram(), name, help).Add({}, buckets);
  }

  const std::string prefix;
  const prometheus::Labels labels;
  prometheus::Registry registry;
  std::mutex updating;

  Gauge& running = gauge("num_requests_running", "Requests in the running batch.");
  Gauge& waiting = gauge("num_requests_waiting", "Requests waiting to run.");
  Gauge& kv_usage = gauge("kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1.");
  Counter& prompt_tokens = counter("prompt_tokens_total", "Prompt tokens, cached ones included.");
  Counter& generated_tokens = counter("generation_tokens_total", "Tokens generated.");
  Counter& cache_queries = counter("prefix_cache_queries_total", "Prompt tokens looked up.");
  Counter& cache_hits = counter("prefix_cache_hits_total", "Prompt tokens found in the cache.");
  Counter& preemptions = counter("num_preemptions_total", "Requests set aside for lack of cache.");
  Counter& drafts = counter("spec_decode_num_draft_tokens_total", "Tokens guessed.");
  Counter& right_drafts = counter("spec_decode_num_accepted_tokens_total", "Tokens guessed right.");
  Counter& steps = counter("engine_steps_total", "Steps run.");
  Family<Counter>& step_time = counters("engine_step_seconds_total", "Rank 0's time in steps.");
  Family<Counter>& endings = counters("request_success_total", "Requests ended, by reason.");
  Family<Counter>& responses = counters("http_requests_total", "HTTP responses.");

  Histogram& first_token = histogram("time_to_first_token_seconds", first_token_buckets(),
                                     "From a request's arrival to its first token.");
  Histogram& between_tokens =
      histogram("inter_token_latency_seconds", token_buckets(), "From one token to the next.");
  Histogram& per_token = histogram("request_time_per_output_token_seconds", token_buckets(),
                                   "A request's mean time from one token to the next.");
  Histogram& end_to_end = histogram("e2e_request_latency_seconds", request_buckets(),
                                    "From a request's arrival to its last token.");
  Histogram& queueing = histogram("request_queue_time_seconds", request_buckets(),
                                  "From a request's arrival to its first step.");
  Histogram& prefilling = histogram("request_prefill_time_seconds", request_buckets(),
                                    "From a request's first step to its first token.");
  Histogram& inference = histogram("request_inference_time_seconds", request_buckets(),
                                   "From a request's first step to its last token.");
  Histogram& longest_answer = histogram("request_max_num_generation_tokens", length_buckets(),
                                        "Tokens in the longest of a request's choices.");
  Histogram& decoding = histogram("request_decode_time_seconds", request_buckets(),
                                  "From a request's first token to its last.");
  Histogram& prompt_length =
      histogram("request_prompt_tokens", length_buckets(), "Tokens in a prompt.");
  Histogram& answer_length =
      histogram("request_generation_tokens", length_buckets(), "Tokens in an answer.");
};

Metrics::Metrics(const std::string& model, const std::string& prefix)
    : series_(std::make_unique<Series>(model, prefix)) {
  for (const char* reason : {"stop", "length", "abort", "error"}) {
    series_->endings.Add({{"finished_reason", reason}});
  }
}

Metrics::~Metrics() = default;

void Metrics::count_token(Timeline& timeline) {
  const Clock::time_point now = Clock::now();
  if (timeline.tokens++ == 0) {
    timeline.first_token = now;
    series_->first_token.Observe(seconds(now - timeline.arrived));
  } else {
    series_->between_tokens.Observe(seconds(now - timeline.last_token));
  }
  timeline.last_token = now;
}

void Metrics::count_ending(const Timeline& timeline, const std::string& reason) {
  series_->endings.Add({{"finished_reason", reason}}).Increment();
  if (reason == "abort" || reason == "error") return;
  const double decoding = seconds(timeline.last_token - timeline.first_token);
  series_->end_to_end.Observe(seconds(timeline.last_token - timeline.arrived));
  series_->decoding.Observe(decoding);
  const double to_first = seconds(timeline.first_token - timeline.arrived);
  series_->queueing.Observe(std::max(to_first - timeline.prefill_seconds, 0.0));
  series_->prefilling.Observe(timeline.prefill_seconds);
  series_->inference.Observe(timeline.prefill_seconds + decoding);
  if (timeline.tokens > 1) series_->per_token.Observe(decoding / (timeline.tokens - 1));
  series_->prompt_length.Observe(timeline.prompt_tokens);
  series_->answer_length.Observe(timeline.tokens);
}

void Metrics::count_request(int longest_answer) { series_->longest_answer.Observe(longest_answer); }

void Metrics::count_response(const char* route, int status) {
  series_->responses.Add({{"handler", route}, {"status", std::to_string(status)}}).Increment();
}

void Metrics::update(const EngineMetrics& engine) {
  Series& series = *series_;
  const std::lock_guard lock(series.updating);
  series.running.Set(engine.running_requests);
  series.waiting.Set(engine.waiting_requests);
  series.kv_usage.Set(engine.kv_cache_usage);
  raise_to(series.prompt_tokens, engine.prompt_tokens);
  raise_to(series.generated_tokens, engine.generated_tokens);
  raise_to(series.cache_queries, engine.prompt_tokens);
  raise_to(series.cache_hits, engine.cached_prompt_tokens);
  raise_to(series.preemptions, engine.preemptions);
  raise_to(series.drafts, engine.draft_tokens);
  raise_to(series.right_drafts, engine.accepted_draft_tokens);
  raise_to(series.steps, engine.steps);
  raise_to(series.step_time.Add({{"phase", "compute"}}), engine.compute_seconds);
  raise_to(series.step_time.Add({{"phase", "network"}}), engine.network_seconds);
  raise_to(series.step_time.Add({{"phase", "waiting"}}), engine.waiting_seconds);
}

std::string Metrics::text() const {
  return prometheus::TextSerializer().Serialize(series_->registry.Collect());
}

std::string status_line(const EngineMetrics& before, const EngineMetrics& now, Seconds elapsed) {
  if (now.steps == before.steps && now.running_requests + now.waiting_requests == 0) return {};
  const auto grown = [&](auto field) { return static_cast<double>(now.*field - before.*field); };
  const auto percent = [](double part, double all) { return all > 0 ? 100 * part / all : 0; };
  const double prompt = grown(&EngineMetrics::prompt_tokens);
  const double cached = grown(&EngineMetrics::cached_prompt_tokens);
  const double compute = grown(&EngineMetrics::compute_seconds);
  const double network = grown(&EngineMetrics::network_seconds);
  const double waiting = grown(&EngineMetrics::waiting_seconds);
  const double stepping = compute + network + waiting;
  return fmt::format(
      "prompt {:.1f} tok/s, generation {:.1f} tok/s; {} running, {} queued; KV cache {:.1f}%, "
      "prefix hits {:.0f}%; step {:.1f} ms: compute {:.0f}%, network {:.0f}%, waiting {:.0f}%",
      (prompt - cached) / elapsed.count(),
      grown(&EngineMetrics::generated_tokens) / elapsed.count(), now.running_requests,
      now.waiting_requests, 100 * now.kv_cache_usage, percent(cached, prompt),
      1000 * stepping / std::max(grown(&EngineMetrics::steps), 1.0), percent(compute, stepping),
      percent(network, stepping), percent(waiting, stepping));
}

}  // namespace tandem::server
