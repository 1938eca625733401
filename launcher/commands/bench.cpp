#include <algorithm>
#include <future>
#include <random>

#include "core/error.hpp"
#include "launcher/commands/report.hpp"
#include "launcher/invocation.hpp"
#include "launcher/job.hpp"

namespace tandem::cli {
namespace {

struct Run {
  double ttft_s;  // until every request has its first token
  double prefill_tok_s;
  double output_tok_s;  // of all requests together, from the start
  // From then on.
  double decode_tok_s;  // of all requests together
  double itl_p50_s;     // between two tokens of a request
  double itl_p99_s;
  double step_compute_s;
  double step_network_s;
  double step_waiting_s;
};

constexpr std::pair<const char*, double Run::*> kFigures[] = {
    {"ttft_s", &Run::ttft_s},
    {"prefill_tok_s", &Run::prefill_tok_s},
    {"decode_tok_s", &Run::decode_tok_s},
    {"output_tok_s", &Run::output_tok_s},
    {"itl_p50_s", &Run::itl_p50_s},
    {"itl_p99_s", &Run::itl_p99_s},
    {"step_compute_s", &Run::step_compute_s},
    {"step_network_s", &Run::step_network_s},
    {"step_waiting_s", &Run::step_waiting_s}};

struct Stream {
  std::vector<Seconds> arrivals;
  EngineMetrics after_prompt;
};

Stream follow(const Engine& engine, Generation generation, Clock::time_point began,
              int output_len) {
  const int settled = output_len > 3 && engine.info().device == "cuda" ? 2 : 1;
  Stream stream;
  while (generation.next()) {
    stream.arrivals.emplace_back(Clock::now() - began);
    // GPUs book a step's collectives during the next, so the prompt's are in by the second token.
    if (std::ssize(stream.arrivals) <= settled) stream.after_prompt = engine.metrics();
  }
  return stream;
}

Run figures_of(const std::vector<Stream>& streams, const BenchOptions& load,
               const EngineMetrics& at_end) {
  const Stream& last_started =
      *std::ranges::max_element(streams, {}, [](const Stream& one) { return one.arrivals[0]; });
  const Seconds all_started = last_started.arrivals[0];
  Seconds all_ended{};
  std::vector<Seconds> gaps;
  for (const Stream& stream : streams) {
    const std::vector<Seconds>& times = stream.arrivals;
    all_ended = std::max(all_ended, times.back());
    for (size_t i = 1; i < times.size(); ++i) {
      if (times[i] > all_started) gaps.push_back(times[i] - times[i - 1]);
    }
  }
  Run run{.ttft_s = all_started.count(),
          .prefill_tok_s = 1.0 * load.batch_size * load.input_len / all_started.count(),
          .output_tok_s = 1.0 * load.batch_size * load.output_len / all_ended.count()};
  if (gaps.empty()) return run;

  std::ranges::sort(gaps);
  run.decode_tok_s = static_cast<double>(gaps.size()) / (all_ended - all_started).count();
  run.itl_p50_s = gaps[gaps.size() / 2].count();
  run.itl_p99_s = gaps[gaps.size() * 99 / 100].count();
  const EngineMetrics& before = last_started.after_prompt;
  const double steps = std::max(static_cast<double>(at_end.steps - before.steps), 1.0);
  run.step_compute_s = (at_end.compute_seconds - before.compute_seconds) / steps;
  run.step_network_s = (at_end.network_seconds - before.network_seconds) / steps;
  run.step_waiting_s = (at_end.waiting_seconds - before.waiting_seconds) / steps;
  return run;
}

Run measure(Engine& engine, const BenchOptions& load, std::mt19937& random) {
  Request request{.sampling = {.temperature = 0.F, .repetition_penalty = 1.F},
                  .max_tokens = load.output_len,
                  .ignore_eos = true};
  request.prompt_token_ids.resize(load.input_len);
  std::uniform_int_distribution<TokenId> any_token(0, engine.info().vocab_size - 1);
  std::vector<std::future<Stream>> readers;
  const Clock::time_point began = Clock::now();
  for (int i = 0; i < load.batch_size; ++i) {
    for (TokenId& id : request.prompt_token_ids) id = any_token(random);
    readers.push_back(std::async(std::launch::async, follow, std::cref(engine),
                                 engine.generate(request), began, load.output_len));
  }

  std::vector<Stream> streams;
  streams.reserve(readers.size());
  for (auto& reader : readers) streams.push_back(reader.get());
  return figures_of(streams, load, engine.metrics());
}

Run median_of(std::vector<Run> runs) {
  Run median{};
  for (const auto& [name, field] : kFigures) {
    std::ranges::sort(runs, {}, field);
    median.*field = (runs[runs.size() / 2].*field + runs[(runs.size() - 1) / 2].*field) / 2;
  }
  return median;
}

Json run_json(const Run& run) {
  Json figures;
  for (const auto& [name, field] : kFigures) figures[name] = run.*field;
  return figures;
}

void print_table(const std::vector<Run>& runs) {
  emit(fmt::format("{:<8}{:>16}{:>16}{:>16}{:>16}\n", "run", "first token s", "prefill tok/s",
                   "decode tok/s", "output tok/s"));
  const auto row = [](const std::string& name, const Run& run) {
    emit(fmt::format("{:<8}{:>16.3f}{:>16.1f}{:>16.2f}{:>16.2f}\n", name, run.ttft_s,
                     run.prefill_tok_s, run.decode_tok_s, run.output_tok_s));
  };
  for (size_t i = 0; i < runs.size(); ++i) row(std::to_string(i + 1), runs[i]);
  const Run median = median_of(runs);
  row("median", median);
  if (median.decode_tok_s == 0) return;
  emit(fmt::format("\nbetween tokens: {:.2f} ms, and {:.2f} ms at the 99th percentile\n",
                   median.itl_p50_s * 1e3, median.itl_p99_s * 1e3));
  emit(fmt::format("a decode step: {:.2f} ms of compute, {:.2f} of network, {:.2f} of waiting\n",
                   median.step_compute_s * 1e3, median.step_network_s * 1e3,
                   median.step_waiting_s * 1e3));
}

void check_load(const BenchOptions& load) {
  const std::pair<const char*, int> counts[] = {{"--input-len", load.input_len},
                                                {"--output-len", load.output_len},
                                                {"--batch-size", load.batch_size},
                                                {"--repeat", load.repeat}};
  for (const auto& [name, count] : counts) {
    if (count < 1) refuse("{} is {}; give at least 1", name, count);
  }
  if (load.batch_size > 4096) refuse("--batch-size is {}; give at most 4096", load.batch_size);
}

}  // namespace

void bench(const Invocation& invocation, Job& job) {
  const BenchOptions& load = invocation.bench;
  job.on_all([&] { check_load(load); });
  EngineOptions options = invocation.engine;
  options.max_num_seqs = std::min(options.max_num_seqs, load.batch_size);
  options.enable_prefix_caching = false;
  job.with_engine(options, [&](Engine& engine) {
    if (int64_t{load.input_len} + load.output_len > engine.info().max_model_len) {
      refuse("--input-len {} and --output-len {} exceed the context of {} tokens; lower them",
             load.input_len, load.output_len, engine.info().max_model_len);
    }
    std::mt19937 random(0);
    measure(engine, {.input_len = std::min(load.input_len, 8), .output_len = 1},
            random);  // warm-up
    std::vector<Run> runs(load.repeat);
    for (Run& run : runs) run = measure(engine, load, random);
    if (!invocation.json) return print_table(runs);

    Json result = {{"input_len", load.input_len},
                   {"output_len", load.output_len},
                   {"batch_size", load.batch_size},
                   {"layout", layout_json(engine.info())},
                   {"load_s", job.load_time().count()}};
    for (const Run& run : runs) result["runs"].push_back(run_json(run));
    result.update(run_json(median_of(runs)));
    result["ranks"] = ranks_json(engine);
    emit_json(result);
  });
}

}  // namespace tandem::cli
