// Writes the logits after every token of some texts, as the CPU backend computes them by default.
//
//   dump_logits FOLDER QUANTIZATION RANKS WIRE CACHE LENGTH IDS OUT
//
// RANKS share each layer, as threads, and all-reduce in WIRE: auto or int8. CACHE is auto or fp8.
// IDS holds int32 tokens, LENGTH to a text, and OUT gets fp32 [tokens, vocabulary].

#include <fmt/format.h>

#include <fstream>
#include <numeric>
#include <thread>

#include "backend/cpu/cpu_backend.hpp"
#include "comm/host_communicator.hpp"
#include "comm/solo_communicator.hpp"
#include "core/arena.hpp"
#include "models/model.hpp"
#include "tandem/error.hpp"
#include "tests/support/thread_ranks.hpp"

namespace tandem {
namespace {

void dump(const std::filesystem::path& folder, const std::string& quantization, Control& control,
          DType wire, DType cache, int32_t length, std::istream& ids, std::ostream& out) {
  ModelSpec spec = read_model_spec(Config::load(folder / "config.json"), quantization);
  const ModelShape& shape = spec.shape;
  const auto checkpoint = open_checkpoint(folder);
  match_to_weights(spec.shape, *checkpoint);
  const auto backend = make_cpu_backend(
      static_cast<int>(ceil_div(std::thread::hardware_concurrency(), control.size())), nullptr,
      DType::kBFloat16);
  const Layout layout = make_layout(shape, {.tensor = control.size()}, control.hosts());
  Weights weights(*checkpoint, shape, layout.shards[control.rank()]);
  const std::unique_ptr<Model> model = spec.build(weights);
  ElementTypes types = ElementTypes::on(false, DType::kBFloat16);
  types.cache = cache;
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
  const std::unique_ptr<Communicator> group =
      control.size() > 1 ? make_host_communicator(control, layout.active, wire)
                         : std::make_unique<SoloCommunicator>(*backend);
  const DpBatch own{{0, length}, batch};
  const SamplerState sampler{};
  std::vector<ExpertChoice> choices(length * shape.experts.chosen);
  const Pass pass{*backend,
                  *group,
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
    model->compute_logits(*backend, pass.normed, logits.slice_cols(weights.shard().vocab));
    for (int rank = 1; rank < control.size(); ++rank) {
      if (control.rank() != 0 && control.rank() != rank) continue;
      const TensorView part = logits.slice_cols(layout.shards[rank].vocab);
      for (int64_t row = 0; row < length; ++row) {
        control.rank() == 0 ? group->receive(part.row(row), part.row_bytes(), rank)
                            : group->send(part.row(row), part.row_bytes(), 0);
      }
    }
    if (control.rank() == 0) out.write(logits.row<char>(0), length * shape.vocab * 4);
  }
}

}  // namespace
}  // namespace tandem

int main(int count, char** words) try {
  using namespace tandem;
  if (count != 9)
    throw std::runtime_error("give FOLDER QUANTIZATION RANKS WIRE CACHE LENGTH IDS OUT");
  const DType wire = std::string(words[4]) == "int8" ? DType::kInt8 : DType::kBFloat16;
  const DType cache = std::string(words[5]) == "fp8" ? DType::kFloat8 : DType::kBFloat16;
  std::ofstream out(words[8], std::ios::binary);
  test::run_on_ranks(std::stoi(words[3]), [&](std::shared_ptr<Transport> transport) {
    Control control(std::move(transport), Seconds(600));
    std::ifstream ids(words[7], std::ios::binary);
    dump(words[1], words[2], control, wire, cache, std::stoi(words[6]), ids, out);
  });
  if (!out.flush()) throw std::runtime_error("cannot write the logits");
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "dump_logits: {}\n", error.what());
  return 1;
}
