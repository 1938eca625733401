// `tandem bench --base-url`, with the names that `vllm bench serve` gives its results.

#include <atomic>
#include <fstream>
#include <numeric>
#include <random>
#include <thread>

#include "checkpoint/hub/http.hpp"
#include "checkpoint/hub/settings.hpp"
#include "core/request_limits.hpp"
#include "launcher/commands/report.hpp"
#include "launcher/invocation.hpp"
#include "launcher/job.hpp"
#include "util/process.hpp"

namespace tandem::cli {
namespace {

constexpr int kMostConcurrent = 1024;
/// The server's vocabulary is not known, but each has this many ids.
constexpr TokenId kCommonIds = 256;
constexpr Seconds kServerPatience{600};

struct Outcome {
  std::vector<double> arrivals;  // of chunks, in seconds since the request was sent
  int64_t input_tokens = 0;
  int64_t output_tokens = 0;
  std::string failure;
};

class ServerClient {
 public:
  explicit ServerClient(std::string url)
      : url_(std::move(url)), session_(settings_.ca_file, settings_.ca_folder) {}

  std::string first_model() {
    std::string body;
    const std::string failure =
        send("/v1/models", "", [&](std::string_view bytes) { body += bytes; });
    const Json::json_pointer id("/data/0/id");
    const Json models = Json::parse(body, nullptr, false);
    if (failure.empty() && models.is_object() && models.contains(id) && models[id].is_string()) {
      return models[id];
    }
    refuse("{} lists no model: {}; check --base-url, and set OPENAI_API_KEY if it needs a key",
           url_, failure.empty() ? "its answer is not OpenAI's" : failure);
  }

  Outcome complete(const Json& request) {
    Outcome outcome;
    const Clock::time_point began = Clock::now();
    std::string unread;
    try {
      const std::string failure =
          send("/v1/completions", request.dump(), [&](std::string_view bytes) {
            unread += bytes;
            for (size_t end = 0; (end = unread.find('\n')) != std::string::npos;
                 unread.erase(0, end + 1)) {
              if (!unread.starts_with("data: {")) continue;
              take_event(Json::parse(unread.substr(5, end - 5)), Clock::now() - began, outcome);
            }
          });
      if (!failure.empty()) outcome.failure = failure;
    } catch (const Json::exception& error) {
      outcome.failure = error.what();
    }
    if (outcome.failure.empty() && (outcome.arrivals.empty() || outcome.output_tokens == 0)) {
      outcome.failure = "the stream ended with no tokens or no usage";
    }
    return outcome;
  }

 private:
  static void take_event(Json event, Seconds time, Outcome& outcome) {
    if (event.contains("error")) outcome.failure = event["error"].dump();
    if (!event["choices"].empty()) {
      outcome.arrivals.push_back(time.count());
      if (event["choices"][0]["finish_reason"] == "abort") outcome.failure = "the server stopped";
    }
    if (event["usage"].is_object()) {
      event["usage"]["prompt_tokens"].get_to(outcome.input_tokens);
      event["usage"]["completion_tokens"].get_to(outcome.output_tokens);
    }
  }

  /// Returns what went wrong, if anything did.
  std::string send(const char* path, std::string body,
                   const std::function<void(std::string_view)>& read) {
    hub::HttpRequest request{.url = url_ + path,
                             .headers = {"Content-Type: application/json", "Expect:"},
                             .patience = kServerPatience,
                             .on_body = [&](const auto&, std::string_view bytes) { read(bytes); },
                             .body = std::move(body)};
    if (const auto key = environment("OPENAI_API_KEY")) {
      request.headers.push_back("Authorization: Bearer " + *key);
    }
    const hub::HttpResponse response = session_.send(request);
    if (!response.failure.empty() || response.status == 200) return response.failure;
    return fmt::format("HTTP status {}", response.status);
  }

  std::string url_;
  const hub::Settings settings_ = hub::Settings::from_environment();
  hub::HttpSession session_;
};

std::vector<Outcome> apply_load(const BenchOptions& load, const std::string& url,
                                const std::string& model, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<Seconds> due(load.num_prompts);
  for (size_t i = 1; i < due.size() && std::isfinite(load.request_rate.value_or(INFINITY)); ++i) {
    due[i] = due[i - 1] + Seconds(std::exponential_distribution(*load.request_rate)(random));
  }
  const uint64_t prompts_seed = random();
  std::vector<Outcome> outcomes(load.num_prompts);
  std::atomic<int> next = 0;
  const Clock::time_point began = Clock::now();
  const auto visit = [&] {
    ServerClient client(url);
    for (int index = 0; (index = next++) < load.num_prompts;) {
      std::mt19937_64 own(prompts_seed + index);
      std::vector<TokenId> prompt(load.input_len);
      for (TokenId& id : prompt) id = static_cast<TokenId>(own() % kCommonIds);
      std::this_thread::sleep_until(began + due[index]);
      outcomes[index] = client.complete({{"model", model},
                                         {"prompt", prompt},
                                         {"max_tokens", load.output_len},
                                         {"ignore_eos", true},
                                         {"temperature", 0},
                                         {"stream", true},
                                         {"stream_options", {{"include_usage", true}}}});
    }
  };
  std::vector<std::thread> clients(
      std::min(load.max_concurrency.value_or(kMostConcurrent), load.num_prompts));
  for (std::thread& client : clients) client = std::thread(visit);
  for (std::thread& client : clients) client.join();
  return outcomes;
}

void add_latencies(const char* name, std::vector<double> seconds, Json& result) {
  if (seconds.empty()) seconds = {0};
  std::ranges::sort(seconds);
  const auto count = static_cast<double>(seconds.size());
  const auto percentile = [&](double share) {
    const double place = share * (count - 1);
    return std::lerp(seconds[static_cast<size_t>(place)],
                     seconds[static_cast<size_t>(std::ceil(place))], place - std::floor(place));
  };
  result[fmt::format("mean_{}_ms", name)] =
      1e3 * std::reduce(seconds.begin(), seconds.end()) / count;
  result[fmt::format("median_{}_ms", name)] = 1e3 * percentile(0.5);
  result[fmt::format("p99_{}_ms", name)] = 1e3 * percentile(0.99);
}

Json summary_of(const std::vector<Outcome>& outcomes, double duration) {
  int64_t input = 0;
  int64_t output = 0;
  std::vector<double> ttft, tpot, itl, e2el;
  for (const Outcome& one : outcomes) {
    if (!one.failure.empty()) continue;
    const std::vector<double>& times = one.arrivals;
    input += one.input_tokens;
    output += one.output_tokens;
    ttft.push_back(times.front());
    e2el.push_back(times.back());
    if (one.output_tokens > 1) {
      tpot.push_back((times.back() - times.front()) / static_cast<double>(one.output_tokens - 1));
    }
    for (size_t i = 1; i < times.size(); ++i) itl.push_back(times[i] - times[i - 1]);
  }
  Json result = {{"duration", duration},
                 {"completed", ttft.size()},
                 {"failed", outcomes.size() - ttft.size()},
                 {"total_input_tokens", input},
                 {"total_output_tokens", output},
                 {"request_throughput", static_cast<double>(ttft.size()) / duration},
                 {"output_throughput", static_cast<double>(output) / duration},
                 {"total_token_throughput", static_cast<double>(input + output) / duration}};
  add_latencies("ttft", ttft, result);
  add_latencies("tpot", tpot, result);
  add_latencies("itl", itl, result);
  add_latencies("e2el", e2el, result);
  return result;
}

std::string checked_url(const BenchOptions& load) {
  require_within("--input-len", load.input_len, 1, 1 << 21);
  require_within("--output-len", load.output_len, 1, 1 << 21);
  require_within("--num-prompts", load.num_prompts, 1, 1 << 20);
  require_within("--max-concurrency", load.max_concurrency.value_or(1), 1, kMostConcurrent);
  require_within<double>("--request-rate", load.request_rate.value_or(1), 1e-3, INFINITY);
  std::string url = load.base_url;
  if (!hub::origin_of(url)) refuse("--base-url is {}; write it like http://127.0.0.1:8000", url);
  if (url.ends_with('/')) url.pop_back();
  if (url.ends_with("/v1")) url.resize(url.size() - 3);
  return url;
}

void print_summary(const Json& result) {
  std::vector<Row> rows;
  for (const auto& item : result.items()) {
    const Json& value = item.value();
    rows.push_back({item.key(), value.is_number_float() ? fmt::format("{:.2f}", value.get<double>())
                                                        : value.dump()});
  }
  print_rows(rows, 1);
}

}  // namespace

void bench_server(const Invocation& invocation, Job& job) {
  job.on_leader([&] {
    const BenchOptions& load = invocation.bench;
    const std::string url = checked_url(load);
    if (load.save_result && load.result_file.empty()) {
      refuse("--save-result needs a file; name it with --result-filename");
    }
    std::string model = ServerClient(url).first_model();
    // As in `vllm bench serve`, whose second word stands where MODEL does here.
    if (const std::string& named = invocation.engine.model; !named.empty() && named != "serve") {
      model = named;
    }
    raise_file_limit();
    const Clock::time_point began = Clock::now();
    // With the last run's prompts, it would measure the prefix cache.
    const std::vector<Outcome> outcomes =
        apply_load(load, url, model, invocation.engine.seed.value_or(std::random_device()()));
    const Json result = summary_of(outcomes, Seconds(Clock::now() - began).count());
    invocation.json ? emit_json(result) : print_summary(result);
    if (!load.result_file.empty() && !(std::ofstream(load.result_file) << result << std::endl)) {
      fail(ErrorKind::kSystem, "cannot write {}: {}; name another file", load.result_file,
           errno_text());
    }
    for (const Outcome& one : outcomes) {
      if (one.failure.empty()) continue;
      fail(ErrorKind::kSystem, "{} requests failed, the first with: {}; see the server's log",
           result["failed"].dump(), one.failure);
    }
  });
}

}  // namespace tandem::cli
