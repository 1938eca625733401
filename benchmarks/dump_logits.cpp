// Writes the logits after every token of some texts, as the CPU backend computes them by default.
//
//   dump_logits FOLDER QUANTIZATION LENGTH IDS OUT
//
// IDS holds int32 tokens, LENGTH to a text, and OUT gets fp32 [tokens, vocabulary].

#include <fmt/format.h>

#include <fstream>
#include <numeric>
#include <thread>

#include "backend/cpu/cpu_backend.hpp"
#include "comm/solo_communicator.hpp"
#include "core/arena.hpp"
#include "models/model.hpp"
#include "tandem/error.hpp"

namespace tandem {
namespace {

void dump(const std::filesystem::path& folder, const std::string& quantization, int32_t length,
          std::istream& ids, std::ostream& out) {
  ModelSpec spec = read_model_spec(Config::load(folder / "config.json"), quantization);
  const ModelShape& shape = spec.shape;
  const auto checkpoint = open_checkpoint(folder);
  match_to_weights(spec.shape, *checkpoint);
  const auto backend = make_cpu_backend(static_cast<int>(std::thread::hardware_concurrency()),
                                        nullptr, DType::kBFloat16);
  Weights weights(*checkpoint, shape,
                  make_layout(shape, {}, std::vector<std::string>(1)).shards[0]);
  const std::unique_ptr<Model> model = spec.build(weights);
  const ElementTypes types = ElementTypes::on(false, DType::kBFloat16);
  ShardCost cost = weights.cost(types);
  cost.op_limits.rows = length;
  backend->reserve(cost.op_limits);
  weights.load(*backend, types, parallel_on(threads_of(*backend)), [](const Progress&) {});
  std::vector<int32_t> pages(ceil_div(length, kPageTokens));
  std::iota(pages.begin(), pages.end(), 0);
  weights.state().allocate(*backend, types.cache, std::ssize(pages), 1);

  std::vector<int32_t> tokens(length);
  const std::vector<int32_t> sequence_of_row(length);
  const BatchSequence sequence{.rows = length};
  const Batch batch{.row_count = length,
                    .sequence_count = 1,
                    .tokens = tokens.data(),
                    .sequence_of_row = sequence_of_row.data(),
                    .sequences = &sequence,
                    .pages = pages.data()};
  std::vector<Buffer> buffers;
  const auto rows_of = [&](int64_t cols) {
    buffers.push_back(backend->allocate(length * cols * sizeof(float)));
    return TensorView::dense(buffers.back().get(), DType::kFloat32, length, cols);
  };
  SoloCommunicator alone(*backend);
  const DpBatch own{{0, length}, batch};
  const SamplerState sampler{};
  std::vector<ExpertChoice> choices(length * shape.experts.chosen);
  const Pass pass{*backend,
                  alone,
                  batch,
                  own,
                  sampler,
                  rows_of(shape.hidden),
                  rows_of(shape.hidden),
                  rows_of(shape.hidden),
                  rows_of(cost.scratch_cols),
                  rows_of(shape.experts.count),
                  choices.data()};
  const TensorView logits = rows_of(shape.vocab);
  while (ids.read(reinterpret_cast<char*>(tokens.data()), std::ssize(tokens) * 4)) {
    backend->zero(pass.residual);
    model->forward({&pass, 1});
    model->compute_logits(*backend, pass.normed, logits);
    out.write(logits.row<char>(0), length * shape.vocab * 4);
  }
}

}  // namespace
}  // namespace tandem

int main(int count, char** words) try {
  if (count != 6) throw std::runtime_error("give FOLDER QUANTIZATION LENGTH IDS OUT");
  std::ifstream ids(words[4], std::ios::binary);
  std::ofstream out(words[5], std::ios::binary);
  tandem::dump(words[1], words[2], std::stoi(words[3]), ids, out);
  if (!out.flush()) throw std::runtime_error("cannot write the logits");
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "dump_logits: {}\n", error.what());
  return 1;
}
