// Answers a prompt with three MTP drafts in each step, and shows the drafts, which no command does.
//
//   mtp_driver FOLDER cpu|cuda TOKENS ID...
//
// For each step that sampled, it prints [[token, ...], [[draft, log-probability], ...]].

#include <fmt/ranges.h>

#include <cmath>

#include "tandem/mpi.hpp"
#include "tests/worker/drafted_run.hpp"

namespace tandem::test {
namespace {

void print_drafts(const std::vector<std::string>& words) {
  Control control(mpi::ranks(MPI_COMM_WORLD), Seconds(300));
  const bool cpu = words.at(1) == "cpu";
  Rank rank({.model = words[0],
             .device = cpu ? Device::kCpu : Device::kCuda,
             .dtype = cpu ? Precision::kFloat32 : Precision::kFloat16,
             .tensor_parallel_size = control.size(),
             .max_model_len = 256,
             .max_num_seqs = 1,
             .max_num_batched_tokens = 16,
             .speculate = Speculation::kMtp,
             .num_speculative_tokens = 3,
             .adaptive_speculation = false},
            control, {});
  // So hot that the drafts come from all over the vocabulary, and that shared noise makes many
  // right.
  Submission submission{.max_tokens = std::stoi(words.at(2)), .sampling = {.temperature = 2}};
  for (size_t i = 3; i < words.size(); ++i) submission.prompt.push_back(std::stoi(words[i]));
  for (const StepResult& result : run_to_the_end(rank, {submission})) {
    if (control.rank() != 0 || result.tokens[0].empty()) continue;
    std::vector<int32_t> ids;
    for (const SampledToken& token : result.tokens[0]) ids.push_back(token.id);
    const Drafts& made = result.drafts[0];
    std::vector<std::string> drafts(made.count);
    for (int32_t i = 0; i < made.count; ++i) {
      drafts[i] = fmt::format("[{}, {}]", made.ids[i], 2 * std::log(made.chances[i]));
    }
    fmt::print("[{}, [{}]]\n", ids, fmt::join(drafts, ", "));
  }
}

}  // namespace
}  // namespace tandem::test

int main(int argc, char** argv) {
  int granted = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &granted);
  tandem::test::print_drafts({argv + 1, argv + argc});
  MPI_Finalize();
}
