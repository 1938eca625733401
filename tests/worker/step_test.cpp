// Whole steps on two emulated GPUs. Both ranks of one mpirun run these tests in step.

#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include "engine/rank.hpp"
#include "tandem/mpi.hpp"
#include "tests/emulator/tally.hpp"
#include "tests/support/files.hpp"

namespace tandem::test {
namespace {

using emulator::take_tally;
using emulator::Tally;

constexpr int kSlots = 12;
constexpr int kPagesPerSlot = 2;

/// Each sampled token's id and log-probability, in order.
using Trace = std::vector<std::pair<int32_t, float>>;

/// A small Qwen2 with random weights, and sequences that run as a test says.
class Steps {
 public:
  explicit Steps(bool eager, int layers = 1) {
    folder_.write("config.json", fmt::format(R"({{"model_type": "qwen2", "hidden_size": 64,
        "intermediate_size": 128, "num_hidden_layers": {}, "num_attention_heads": 4, "head_dim": 64,
        "num_key_value_heads": 2, "vocab_size": 160, "max_position_embeddings": {}}})",
                                             layers, kPagesPerSlot * kPageTokens));
    rank_.emplace(EngineOptions{.model = folder_.path(),
                                .device = Device::kCuda,
                                .load_format = LoadFormat::kDummy,
                                .tensor_parallel_size = 2,
                                .max_num_seqs = kSlots,
                                .max_num_batched_tokens = 64,
                                .enforce_eager = eager},
                  control_, Reporter{});
  }

  Rank& rank() { return *rank_; }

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
  /// Slot 4 makes the ranks exchange whole rows.
  static SamplingSettings settings_of(int32_t slot) {
    return {.seed = static_cast<uint64_t>(slot),
            .temperature = slot == 0 ? 0.0F : 1.0F,
            .top_p = slot == 4 ? 0.8F : 1.0F,
            .top_k = slot == 1 ? 5 : 0,
            .frequency_penalty = slot == 3 ? 2.0F : 0.0F};
  }

  TempFolder folder_;
  Control control_{mpi::ranks(MPI_COMM_WORLD), Seconds(300)};
  std::optional<Rank> rank_;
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
      {7, 8, 9},                                           // with whole rows and without: 3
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
  EXPECT_EQ(tally.launches + tally.collectives, 0);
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
  }
}

size_t free_memory() {
  size_t free = 0;
  size_t total = 0;
  EXPECT_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
  return free;
}

TEST(Step, ARankWhoseGraphWaitsForALostPeerStillEnds) {
  Steps(false).run({{0}});  // makes this rank's GPU the current one
  const size_t before = free_memory();
  {
    Steps steps(false);
    steps.run({{0}, {0}, {0}});
    if (steps.rank().control().rank() == 0) steps.start({0});
    steps.rank().abandon();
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
