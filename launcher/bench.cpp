#include <algorithm>
#include <future>
#include <random>

#include "base/error.hpp"
#include "launcher/invocation.hpp"
#include "launcher/job.hpp"
#include "launcher/json_output.hpp"

namespace tandem::cli {
namespace {

struct Run {
  double ttft_s;  // until every request has its first token
  double prefill_tok_s;
  double decode_tok_s;  // of all requests together, from then on
  double output_tok_s;  // of all requests together, from the start
};

std::vector<Seconds> arrival_times(Generation generation, Clock::time_point began) {
  std::vector<Seconds> times;
  while (generation.next()) times.emplace_back(Clock::now() - began);
  return times;
}

Run measure(Engine& engine, const BenchOptions& load, std::mt19937& random) {
  Request request{.sampling = {.temperature = 0.F, .repetition_penalty = 1.F},
                  .max_tokens = load.output_len,
                  .ignore_eos = true};
  request.prompt_token_ids.resize(load.input_len);
  std::uniform_int_distribution<TokenId> any_token(0, engine.info().vocab_size - 1);
  std::vector<std::future<std::vector<Seconds>>> readers;
  const Clock::time_point began = Clock::now();
  for (int i = 0; i < load.batch_size; ++i) {
    for (TokenId& id : request.prompt_token_ids) id = any_token(random);
    readers.push_back(
        std::async(std::launch::async, arrival_times, engine.generate(request), began));
  }

  std::vector<std::vector<Seconds>> streams;
  Seconds all_started{};
  Seconds all_ended{};
  for (auto& reader : readers) {
    streams.push_back(reader.get());
    all_started = std::max(all_started, streams.back().front());
    all_ended = std::max(all_ended, streams.back().back());
  }
  double decoded = 0;
  for (const std::vector<Seconds>& times : streams) {
    decoded += static_cast<double>(times.end() - std::ranges::upper_bound(times, all_started));
  }
  return {all_started.count(), 1.0 * load.batch_size * load.input_len / all_started.count(),
          decoded > 0 ? decoded / (all_ended - all_started).count() : 0,
          1.0 * load.batch_size * load.output_len / all_ended.count()};
}

Run median_of(std::vector<Run> runs) {
  Run median{};
  for (const auto field :
       {&Run::ttft_s, &Run::prefill_tok_s, &Run::decode_tok_s, &Run::output_tok_s}) {
    std::ranges::sort(runs, {}, field);
    median.*field = (runs[runs.size() / 2].*field + runs[(runs.size() - 1) / 2].*field) / 2;
  }
  return median;
}

Json run_json(const Run& run) {
  return {{"ttft_s", run.ttft_s},
          {"prefill_tok_s", run.prefill_tok_s},
          {"decode_tok_s", run.decode_tok_s},
          {"output_tok_s", run.output_tok_s}};
}

void print_table(const std::vector<Run>& runs) {
  emit(fmt::format("{:<8}{:>16}{:>16}{:>16}{:>16}\n", "run", "first token s", "prefill tok/s",
                   "decode tok/s", "output tok/s"));
  const auto row = [](const std::string& name, const Run& run) {
    emit(fmt::format("{:<8}{:>16.3f}{:>16.1f}{:>16.2f}{:>16.2f}\n", name, run.ttft_s,
                     run.prefill_tok_s, run.decode_tok_s, run.output_tok_s));
  };
  for (size_t i = 0; i < runs.size(); ++i) row(std::to_string(i + 1), runs[i]);
  row("median", median_of(runs));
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
