// Whole steps on two emulated GPUs. Both ranks of one mpirun run these tests in step.

#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include <numeric>

#include "backend/cuda/gpu.hpp"
#include "backend/cuda/reserved_bytes.hpp"
#include "engine/messages.hpp"
#include "runtime/rank.hpp"
#include "tandem/mpi.hpp"
#include "tests/emulator/tally.hpp"
#include "tests/support/files.hpp"
#include "tests/support/scoped_variable.hpp"
#include "util/strings.hpp"

namespace tandem::test {
namespace {

using emulator::take_tally;
using emulator::Tally;

constexpr int kSlots = 12;
constexpr int kPagesPerSlot = 2;

constexpr const char* kFamilies[] = {
    R"("model_type": "qwen2", "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 64)",
    R"("model_type": "deepseek_v3", "num_attention_heads": 3, "first_k_dense_replace": 1,
       "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1,
       "moe_intermediate_size": 256, "q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 32,
       "qk_rope_head_dim": 32, "v_head_dim": 48,
       "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]})"};

/// Each sampled token's id and log-probability, in order.
using Trace = std::vector<std::pair<int32_t, float>>;

/// A small Qwen2 with random weights, and sequences that run as a test says.
class Steps {
 public:
  explicit Steps(bool eager, int layers = 1, Device device = Device::kCuda) {
    folder_.write("config.json", fmt::format(R"({{"model_type": "qwen2", "hidden_size": 64,
        "intermediate_size": 128, "num_hidden_layers": {}, "num_attention_heads": 4, "head_dim": 64,
        "num_key_value_heads": 2, "vocab_size": 160, "max_position_embeddings": {}}})",
                                             layers, kPagesPerSlot * kPageTokens));
    rank_.emplace(EngineOptions{.model = folder_.path(),
                                .device = device,
                                .load_format = LoadFormat::kDummy,
                                .tensor_parallel_size = 2,
                                .max_num_seqs = kSlots,
                                .max_num_batched_tokens = 64,
                                .enforce_eager = eager},
                  control_, Reporter{.on_log = [this](LogLevel level, std::string_view line) {
                    if (level == LogLevel::kWarning) warnings_.emplace_back(line);
                  }});
  }

  ~Steps() {
    if (!abandoned_) rank_->worker().finish();
  }
  Steps(const Steps&) = delete;
  Steps& operator=(const Steps&) = delete;

  Rank& rank() { return *rank_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  void abandon() {
    abandoned_ = true;
    rank_->abandon();
  }

  /// Enqueues the next token of each slot, or its prompt if it is new.
  void start(const std::vector<int32_t>& slots) {
    StepPlan plan{.step = steps_++};
    for (const int32_t slot : slots) {
      const std::vector<int32_t> prompt(2 + slot % 3, 7 * slot + 1);
      SequenceStep step{.slot = slot,
                        .start = lengths_[slot],
                        .prompt_tokens = static_cast<int32_t>(prompt.size()),
                        .logit_rows = 1,
                        .sampling = settings_of(slot),
                        .tokens = lengths_[slot] == 0 ? prompt : std::vector{kLastOutput},
                        .pages = {slot, kSlots + slot}};
      if (slot == 2) step.biases = {{.id = 99, .value = 3}};
      lengths_[slot] += static_cast<int32_t>(step.tokens.size());
      step.pages.resize(ceil_div(lengths_[slot], kPageTokens));
      plan.sequences.push_back(std::move(step));
    }
    rank_->worker().start(plan);
  }

  /// By the way that a command takes between ranks.
  void obey(const Command& sent) {
    const Command command = unpack<Command>(pack(sent));
    const auto* plan = std::get_if<StepPlan>(&command);
    if (plan != nullptr) return rank_->worker().start(*plan);
    SampleCommand masks;
    std::get<MaskChanges>(command).apply(masks.masks);
    rank_->worker().sample(masks);
  }

  /// Keeps two steps in flight, as the engine does.
  Trace run(const std::vector<std::vector<int32_t>>& steps) {
    Trace trace;
    Worker& worker = rank_->worker();
    const auto collect = [&] {
      for (const auto& tokens : worker.collect().tokens) {
        EXPECT_EQ(tokens.at(0).finite, 1);
        trace.emplace_back(tokens.at(0).id, tokens.at(0).logprob);
      }
    };
    for (const std::vector<int32_t>& slots : steps) {
      start(slots);
      if (worker.full()) collect();
    }
    while (worker.busy()) collect();
    return trace;
  }

  /// What the host does to enqueue one step.
  Tally measure(const std::vector<int32_t>& slots) {
    take_tally();
    start(slots);
    const Tally tally = take_tally();
    rank_->worker().collect();
    return tally;
  }

 private:
  /// Slot 4 makes the ranks exchange masses, and slot 11 whole rows.
  static SamplingSettings settings_of(int32_t slot) {
    return {.seed = static_cast<uint64_t>(slot),
            .temperature = slot == 0 ? 0.0F : 1.0F,
            .top_p = slot == 4 ? 0.8F : 1.0F,
            .top_k = slot == 1    ? 5
                     : slot == 11 ? 99
                                  : 0,
            .frequency_penalty = slot == 3 ? 2.0F : 0.0F};
  }

  TempFolder folder_;
  Control control_{mpi::ranks(MPI_COMM_WORLD), Seconds(300)};
  std::vector<std::string> warnings_;
  std::optional<Rank> rank_;
  bool abandoned_ = false;
  std::array<int32_t, kSlots> lengths_{};
  int64_t steps_ = 0;
};

TEST(Step, AGraphGivesTheEagerResultOnOtherBatchesThanItCaptured) {
  const std::vector<int32_t> all{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  std::vector<std::vector<int32_t>> steps{
      all,  // prompts
      {0, 1, 2}, {0, 1, 2}, {5, 3, 1, 0},
      {3, 2, 6},  // four rows: 3 replays
      {4, 0, 1}, {4, 0, 1}, {3, 2, 5, 4},
      {7, 8, 9},                                           // with masses and without: 3
      all,       all,       {11, 10, 9, 8, 7, 6, 5, 4, 3}  // on cuBLAS: 2
  };
  steps.insert(steps.end(), 9, {0});  // across the end of a page: 8
  steps.push_back({3});
  Steps graphed(false);
  Steps eager(true);
  const Trace expected = eager.run(steps);
  EXPECT_EQ(graphed.run(steps), expected);
  EXPECT_EQ(graphed.rank().worker().graph_replays(), 17U);
  EXPECT_EQ(eager.rank().worker().graph_replays(), 0U);
}

TEST(Step, PaddingChangesNoAnswer) {
  Trace padded = Steps(false).run({{1, 2, 3, 0}, {1, 2, 3}, {1, 2, 3}, {1, 2, 3}, {0}});
  Trace full = Steps(false).run({{1, 2, 3, 0, 5}, {1, 2, 3, 5}, {1, 2, 3, 5}, {1, 2, 3, 5}, {0}});
  for (const int of_slot_5 : {16, 12, 8, 4}) full.erase(full.begin() + of_slot_5);
  EXPECT_EQ(padded, full);
}

TEST(Step, NeverAllocatesOrWaitsAndEndsAsOneGraph) {
  Steps steps(false);
  Tally tally;
  for (const char* kind : {"prefill", "first decode", "capture", "replay"}) {
    tally = steps.measure({0, 1, 4});
    EXPECT_EQ(tally.allocations, 0) << kind;
    EXPECT_EQ(tally.waits, 0) << kind;
    EXPECT_EQ(tally.copies, 2) << kind;
    EXPECT_LT(tally.copied_bytes, 2048) << kind;
  }
  EXPECT_EQ(tally.graph_launches, 1);
  EXPECT_EQ(tally.launches, 2) << "the marks at its start and its end";
  EXPECT_EQ(tally.urgent_launches + tally.collectives, 0);
}

TEST(Step, ADecodeLayerTakesNineLaunchesAndTwoCollectives) {
  Steps shallow(true, 1);
  Steps deep(true, 2);
  // Past eight rows cuBLAS takes the products, so the bias and SwiGLU are launches of their own.
  const std::pair<std::vector<int32_t>, int> cases[] = {
      {{0}, 9}, {{0, 1, 2, 3, 4, 5, 6, 7}, 9}, {{0, 1, 2, 3, 4, 5, 6, 7, 8}, 11}};
  for (const auto& [slots, launches] : cases) {
    for (Steps* steps : {&shallow, &deep}) steps->run({slots});
    const Tally one = shallow.measure(slots);
    const Tally two = deep.measure(slots);
    EXPECT_EQ(two.launches - one.launches, launches) << slots.size() << " rows";
    EXPECT_EQ(two.collectives - one.collectives, 2);
    EXPECT_EQ(two.urgent_launches - one.urgent_launches, 4) << "marks, beside the step's stream";
  }
}

class OnBothBackends : public testing::TestWithParam<Device> {
 protected:
  /// Slot 0's first rows, all of them logit rows.
  static SequenceStep opening(const std::vector<int32_t>& tokens) {
    return {.logit_rows = static_cast<int32_t>(tokens.size()),
            .sampling = {.top_logprobs = kMaxTopLogprobs},
            .tokens = tokens,
            .pages = {0, 1}};
  }
  uint64_t replays_of(uint64_t graphs) const { return GetParam() == Device::kCuda ? graphs : 0; }

  Steps steps_{false, 1, GetParam()};
  Worker& worker_ = steps_.rank().worker();
};

TEST_P(OnBothBackends, AStepScoresGivenTokens) {
  // More rows than the LM head takes at once.
  std::vector<int32_t> tokens(2 * kSlots + 3);
  std::iota(tokens.begin(), tokens.end(), 70);
  steps_.obey(StepPlan{0, {opening(tokens)}});
  const std::vector<SampledToken> drawn = worker_.collect().tokens.at(0);
  for (const int place : {1, 7, 19}) {
    SequenceStep scored = opening(tokens);
    for (size_t row = 0; row + 1 < tokens.size(); ++row)
      scored.targets.push_back(drawn[row].top[place].id);
    steps_.obey(StepPlan{0, {scored}});
    const std::vector<SampledToken> given = worker_.collect().tokens.at(0);
    for (size_t row = 0; row < tokens.size(); ++row) {
      const RankedToken expected = drawn[row].top[row < scored.targets.size() ? place : 0];
      EXPECT_EQ(given.at(row).id, expected.id);
      EXPECT_EQ(given.at(row).logprob, expected.value);
    }
  }

  // The last chunk's logits are those of its own rows.
  SequenceStep last = opening(tokens);
  last.logit_rows = 3;
  steps_.obey(StepPlan{0, {last}});
  EXPECT_EQ(worker_.collect().tokens.at(0).back().logprob, drawn.back().logprob);
}

TEST_P(OnBothBackends, AMaskArrivesAfterTheForwardPassWasQueued) {
  SequenceStep first = opening({5});
  SequenceStep second = opening({9});
  second.slot = 1;
  second.pages = {2};
  steps_.obey(StepPlan{0, {first, second}});
  const StepResult free = worker_.collect();
  second.masked = true;
  const RankedToken* top = free.tokens.at(1).at(0).top;
  for (const int banned : {1, 4, 11}) {
    steps_.obey(StepPlan{0, {first, second}});
    EXPECT_FALSE(worker_.finished());
    SampleCommand command{std::vector(mask_words(160), ~0U)};
    for (int place = 0; place < banned; ++place) {
      command.masks[top[place].id / 32] ^= 1U << top[place].id % 32;
    }
    steps_.obey(MaskChanges::between({}, command.masks));
    const StepResult result = worker_.collect();
    EXPECT_EQ(result.tokens.at(0).at(0).id, free.tokens.at(0).at(0).id);
    EXPECT_EQ(result.tokens.at(1).at(0).id, top[banned].id);
    EXPECT_EQ(result.tokens.at(1).at(0).logprob, top[banned].value);
  }
  EXPECT_EQ(worker_.graph_replays(), replays_of(4)) << "of the forward pass and of sampling";
}

INSTANTIATE_TEST_SUITE_P(Step, OnBothBackends, testing::Values(Device::kCpu, Device::kCuda));

size_t free_memory() {
  size_t free = 0;
  size_t total = 0;
  EXPECT_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
  return free;
}

/// cuBLAS and NCCL take the same under both sets of limits.
TEST(Footprint, GrowsAsWhatARankAllocatesOnItsGpu) {
  Steps(false).run({{0}});  // makes this rank's GPU the current one
  for (const char* family : kFamilies) {
    const auto surplus = [&](int scale) {
      const TempFolder folder;
      const ModelSpec spec = read_model_spec(Config::load(folder.write(
          "config.json",
          fmt::format(
              R"({{{}, "hidden_size": 128, "intermediate_size": 600, "vocab_size": {}, "num_hidden_layers": {}}})",
              family, 1001 * scale, 1 + scale))));
      const EngineOptions options{.model = folder.path(),
                                  .device = Device::kCuda,
                                  .load_format = LoadFormat::kDummy,
                                  .tensor_parallel_size = 2,
                                  .max_model_len = 512 * scale,
                                  .max_num_seqs = 8 * scale,
                                  .max_num_batched_tokens = 512 * scale};
      const ScopedVariable plain("TANDEM_CUDA_KERNELS", "plain");  // spares the start-up check
      Control control(mpi::ranks(MPI_COMM_WORLD), Seconds(300));
      const size_t before = free_memory();
      Rank rank(options, control, {});
      const auto taken = static_cast<double>(before - free_memory());
      rank.worker().finish();

      Deployment deployment =
          deployment_of(options, spec, true, DType::kBFloat16, DType::kBFloat16);
      const int sms = cuda::choose_gpu(0).sms.count;
      deployment.reserved_bytes = [sms](const OpLimits& ops) {
        return cuda::reserved_bytes(ops, sms);
      };
      const Footprint planned = footprint_of(deployment, rank.layout(), control.rank());
      EXPECT_EQ(planned.fixed.weights, rank.stats().weight_bytes);
      return taken - static_cast<double>(planned.need_for(deployment.context).total() +
                                         (rank.limits().pages - 32 * scale) * planned.page.cache);
    };
    // A layer has up to 20 buffers, each rounded up to 256 bytes.
    EXPECT_NEAR(surplus(3), surplus(1), 2 * 20 * 256) << family;
  }
}

/// Leaves this rank's GPU with `bytes` free.
Buffer leave_free(size_t bytes) {
  void* taken = nullptr;
  EXPECT_EQ(cudaMalloc(&taken, free_memory() - bytes), cudaSuccess);
  return {static_cast<std::byte*>(taken), cudaFree};
}

/// Three times each of four buckets, after the prompts.
std::vector<std::vector<int32_t>> many_batch_sizes() {
  std::vector<std::vector<int32_t>> steps{{0, 1, 2, 3, 5}};
  for (const std::vector<int32_t>& slots : {std::vector{0}, {0, 1}, {0, 1, 2}, {0, 1, 2, 3, 5}}) {
    steps.insert(steps.end(), 3, slots);
  }
  return steps;
}

class OldNccl : public testing::Test {
 protected:
  const Trace expected_ = Steps(true).run(many_batch_sizes());

 private:
  const ScopedVariable release_{"TANDEM_EMULATOR_NCCL", "22005"};
  const ScopedVariable unset_{"NCCL_CUMEM_ENABLE", nullptr};
};

TEST_F(OldNccl, GraphsStaySmallByDefault) {
  Steps steps(false);
  const Buffer ballast = leave_free(2 * kMiB);
  EXPECT_EQ(steps.run(many_batch_sizes()), expected_);
  EXPECT_EQ(steps.rank().worker().graph_replays(), 8U);
  EXPECT_THAT(steps.warnings(), testing::IsEmpty());
}

TEST_F(OldNccl, GraphsKeepToTheBudgetOfTheFullestRank) {
  setenv("NCCL_CUMEM_ENABLE", "1", 1);  // so a graph's four collectives take 8 MiB
  Steps steps(false);
  const bool fullest = steps.rank().control().rank() == 1;
  const Buffer ballast = leave_free((fullest ? 40 : 200) * kMiB);
  const size_t before = free_memory();
  EXPECT_EQ(steps.run(many_batch_sizes()), expected_);
  EXPECT_EQ(steps.rank().worker().graph_replays(), 4U);
  EXPECT_LT(before - free_memory(), 20 * kMiB);
  EXPECT_THAT(steps.warnings(), testing::SizeIs(fullest ? 1 : 0));
}

TEST_F(OldNccl, AllRanksRunEagerlyIfOnesCaptureFails) {
  setenv("NCCL_CUMEM_ENABLE", "1", 1);
  for (const size_t left : {5 * kMiB, 8 * kMiB + 1024}) {  // within NCCL, and in the instantiation
    Steps steps(false);
    const bool fails = steps.rank().control().rank() == 1;
    const Buffer ballast = fails ? leave_free(left) : nullptr;
    EXPECT_EQ(steps.run(many_batch_sizes()), expected_);
    EXPECT_EQ(steps.rank().worker().graph_replays(), 0U);
    EXPECT_THAT(steps.warnings(), testing::SizeIs(fails ? 1 : 0));
    EXPECT_THAT(steps.warnings(), testing::Each(testing::HasSubstr("out of memory")));
  }
}

TEST(Step, ItsTimeIsSplitByTheDevicesClocks) {
  for (const int slow_rank : {0, 1}) {
    const TempFolder folder;
    Steps steps(false);
    folder.write(fmt::format("trouble{}", slow_rank), "slow");
    const ScopedVariable trouble("TANDEM_EMULATOR_TROUBLE", (folder.path() / "trouble").c_str());
    const Clock::time_point began = Clock::now();
    steps.run({{0}, {0}, {0}, {0}});  // a prompt, an eager step and two replays
    const Seconds passed = Clock::now() - began;
    steps.rank().worker().finish();
    if (steps.rank().control().rank() != 0) continue;

    // Each of the slow rank's kernels sleeps for 10 ms, and 12 or more precede a collective.
    constexpr Seconds kSlept{4 * 12 * 0.01};
    const DeviceTimes& times = *steps.rank().worker().device_times();
    const CollectiveTimes collectives = times.collectives();
    EXPECT_GT(slow_rank == 0 ? times.computing() : collectives.waiting, kSlept / 2);
    EXPECT_GT(collectives.network, Seconds::zero());
    EXPECT_LE(times.computing() + collectives.network + collectives.waiting, passed);
  }
}

TEST(Step, ARankWhoseGraphWaitsForALostPeerStillEnds) {
  Steps(false).run({{0}});  // makes this rank's GPU the current one
  const size_t before = free_memory();
  {
    Steps steps(false);
    steps.run({{0}, {0}, {0}});
    if (steps.rank().control().rank() == 0) steps.start({0});
    steps.abandon();
  }
  EXPECT_EQ(free_memory(), before);  // a stream that stays stuck leaks its memory
}

}  // namespace
}  // namespace tandem::test

int main(int argc, char** argv) {
  int granted = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &granted);
  testing::InitGoogleMock(&argc, argv);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
