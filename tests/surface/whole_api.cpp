// Uses every public name, as a user's program might: mpirun -np 2 whole_api DEMO_MODEL
// It must keep compiling and passing as it is, so lines are only ever added.

#include <mpi.h>

#include <atomic>
#include <cstdlib>
#include <iostream>
#include <tandem/mpi.hpp>
#include <tandem/tandem.hpp>
#include <tuple>

namespace {

using namespace tandem;

void expect(bool holds, int line = __builtin_LINE()) {
  if (holds) return;
  std::cerr << "line " << line << " does not hold\n";
  std::abort();
}

[[maybe_unused]] const std::tuple kEnumerators{
    Device::kAuto,         Device::kCuda,      Precision::kAuto,   Precision::kBFloat16,
    Precision::kFloat16,   LoadFormat::kDummy, Goal::kThroughput,  Speculation::kNone,
    FinishReason::kLength, LogLevel::kDebug,   LogLevel::kInfo,    LogLevel::kWarning,
    LogLevel::kError,      ErrorKind::kModel,  ErrorKind::kDevice, ErrorKind::kRank,
    ErrorKind::kStopped};

[[maybe_unused]] const EngineOptions kForOneRequest{.typical_request = Request{.prompt = "Hello"}};

[[maybe_unused]] const EngineOptions kDrafting[] = {
    {.speculate = Speculation::kMtp, .wire_dtype = WireDtype::kAuto},
    {.speculate = Speculation::kDraftModel,
     .draft_model = "small",
     .draft_revision = "main",
     .draft_quantization = "int8",
     .num_speculative_tokens = 3,
     .adaptive_speculation = false,
     .wire_dtype = WireDtype::kInt8}};

[[maybe_unused]] const EngineOptions kCaches[] = {{.kv_cache_dtype = KvCacheDtype::kAuto},
                                                  {.kv_cache_dtype = KvCacheDtype::kFp8}};

std::atomic<bool> loaded;

EngineOptions every_option(const char* model, int ranks) {
  return {.model = model,
          .revision = "",
          .device = Device::kCpu,
          .dtype = Precision::kFloat32,
          .load_format = LoadFormat::kSafetensors,
          .tensor_parallel_size = ranks,
          .pipeline_parallel_size = 1,
          .data_parallel_size = 1,
          .enable_expert_parallel = false,
          .enable_dp_attention = false,
          .optimize_for = Goal::kLatency,
          .threads = 1,
          .max_model_len = 512,
          .max_num_seqs = 4,
          .max_num_batched_tokens = 64,
          .gpu_memory_utilization = 0.5,
          .memory_limit = std::uint64_t{1} << 30,
          .enable_prefix_caching = true,
          .enforce_eager = false,
          .speculate = Speculation::kNgram,
          .stall_timeout_seconds = 60,
          .on_log = [](LogLevel, std::string_view) {},
          .on_progress =
              [](const Progress& progress) {
                if (!progress.task.empty() && progress.done_bytes == progress.total_bytes)
                  loaded = true;
              },
          .on_fault = [](const Error&) {}};
}

const Request kQuestion{.messages = {Message{.role = "user", .content = "Who are you?"}},
                        .messages_json = "",
                        .prompt = "",
                        .prompt_token_ids = {},
                        .tools_json = "",
                        .chat_template_kwargs_json = "{}",
                        .sampling = Sampling{.temperature = 0.1F,
                                             .top_p = 0.9F,
                                             .top_k = 1,
                                             .min_p = 0.1F,
                                             .repetition_penalty = 1.F,
                                             .presence_penalty = 0,
                                             .frequency_penalty = 0,
                                             .seed = 1,
                                             .logit_bias = {{TokenId{0}, -1.F}}},
                        .max_tokens = 100,
                        .stop = {"never said"},
                        .ignore_eos = false,
                        .top_logprobs = 2,
                        .min_tokens = 1,
                        .stop_token_ids = {0},
                        .skip_special_tokens = true,
                        .sample_by_default = false,
                        .cache_salt = "a",
                        .structured_outputs = {.json = "",
                                               .regex = "",
                                               .choice = {},
                                               .grammar = "",
                                               .structural_tag = "",
                                               .reasoning = Reasoning::kNever},
                        .prompt_logprobs = std::nullopt,
                        .continue_final_message = false,
                        .add_special_tokens = false,
                        .include_stop_str_in_output = false};

template <typename Call>
void expect_error(ErrorKind kind, Call call) {
  try {
    call();
  } catch (const Error& error) {
    return expect(error.kind() == kind && *error.what() != '\0');
  }
  expect(false);
}

void use_text(const Engine& engine) {
  const Prompt prompt = engine.tokenize(kQuestion);
  expect(engine.detokenize(prompt.token_ids) == prompt.text);
  expect(prompt.text.starts_with(engine.token_bytes(prompt.token_ids.front())));
  expect(engine.tokenize_within(kQuestion, 500) && !engine.tokenize_within(kQuestion, 2));
}

void use_generations(Engine& engine) {
  std::atomic<bool> woken;
  Generation first = engine.generate(kQuestion);
  first.on_ready([&] {
    woken = true;
    woken.notify_one();
  });
  woken.wait(false);
  expect(first.ready() && first.next().has_value() && first.cached_tokens() == 0);
  expect(first.prompt_token_ids() == engine.tokenize(kQuestion).token_ids);
  expect(first.prompt_logprobs().empty() && engine.info().special_tokens.contains("eos_token"));
  first.cancel();
  expect(!first.next());

  Generation second = std::move(first);
  second = engine.generate(kQuestion);
  std::optional<FinishReason> reason;
  for (Generation::Iterator token = second.begin(); token != Generation::end(); ++token) {
    const TokenLogprob& best = token->top.front();
    expect(best.id == token->id && best.logprob == token->logprob);
    const Token& whole = *token;
    std::cout << whole.text;
    reason = whole.finish_reason;
  }
  expect(reason == FinishReason::kStop);
  expect_error(ErrorKind::kInput, [&] { engine.generate({}); });
}

void use_figures(Engine& engine) {
  const EngineInfo& info = engine.info();
  expect(info.device == "cpu" && info.dtype == "float32" && info.tensor_parallel_size == 2);
  expect(info.pipeline_parallel_size == 1 && info.data_parallel_size == 1);
  expect(!info.expert_parallel && !info.dp_attention && info.max_model_len == 512);
  expect(info.vocab_size > 0 && info.has_tokenizer && info.has_chat_template);
  expect(!info.chat_template.empty());

  const EngineMetrics now = engine.metrics();
  expect(now.running_requests + now.waiting_requests <= 2 && now.kv_cache_usage < 1);
  expect(now.steps > 0 && now.generated_tokens > 0 && now.cached_prompt_tokens < now.prompt_tokens);
  expect(now.preemptions + now.graph_replays == 0 && now.accepted_draft_tokens <= now.draft_tokens);
  expect(now.compute_seconds + now.network_seconds + now.waiting_seconds > 0);

  const RankStats last = engine.rank_stats().back();
  expect(last.rank == 1 && !last.host.empty() && last.device_id == "cpu" && last.threads == 1);
  expect(last.cpus > 0 && last.decode_bytes > 0 && last.kv_bytes > 0);
  expect(last.weight_bytes < last.peak_rss_bytes);
}

void use_failure(const char* model) {
  Engine engine(every_option(model, 1));
  engine = Engine({.model = model, .device = Device::kCpu});
  Engine moved = std::move(engine);
  moved.fail(Error(ErrorKind::kSystem, "a host is lost"));
  expect_error(ErrorKind::kSystem, [&] { moved.generate(kQuestion).next(); });
}

void use_ranks(const char* model) {
  std::shared_ptr<Transport> ranks = mpi::ranks(MPI_COMM_WORLD);
  Engine engine(every_option(model, 2), std::move(ranks));
  if (engine.rank() != 0) return engine.wait();
  expect(loaded);
  use_text(engine);
  use_generations(engine);
  use_figures(engine);
  use_failure(model);
}

}  // namespace

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  use_ranks(argv[1]);
  MPI_Finalize();
}
