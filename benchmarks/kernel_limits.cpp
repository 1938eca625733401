// Times each op of the CUDA backend against the least time that the card's measured copy bandwidth
// and matrix rate allow: here at the Qwen2.5-7B shape, and in deepseek_kernels.cpp at DeepSeek's.
// Prints one JSON object a line, as it goes.

#include <algorithm>
#include <cmath>

#include "backend/cuda/cuda_backend.hpp"
#include "benchmarks/deepseek_kernels.hpp"
#include "benchmarks/kernel_meter.hpp"
#include "core/error.hpp"
#include "util/strings.hpp"

namespace tandem::bench {
namespace {

struct Sizes {
  int hidden, ffn, vocab, heads, kv_heads, head_dim;
  int prompt;  // rows in a prefill step
  int batch;   // rows in the largest decode step
  int context;
  int long_context;
  int square;  // the side of the GEMM that measures the matrix rate
  Effort effort;

  int query_cols() const { return heads * head_dim; }
  int kv_cols() const { return 2 * kv_heads * head_dim; }
  int qkv_cols() const { return query_cols() + kv_cols(); }
};

constexpr Sizes kFull{.hidden = 3584,
                      .ffn = 18944,
                      .vocab = 152064,
                      .heads = 28,
                      .kv_heads = 4,
                      .head_dim = 128,
                      .prompt = 2048,
                      .batch = 64,
                      .context = 1024,
                      .long_context = 16384,
                      .square = 8192,
                      .effort = {.pool_bytes = 1024 * kMiB, .calls = 64, .rounds = 5}};
constexpr Sizes kSmall{.hidden = 64,
                       .ffn = 128,
                       .vocab = 512,
                       .heads = 2,
                       .kv_heads = 1,
                       .head_dim = 64,
                       .prompt = 24,
                       .batch = 9,
                       .context = 32,
                       .long_context = 160,
                       .square = 128,
                       .effort = {.pool_bytes = kMiB / 8, .calls = 2, .rounds = 1}};

class Benchmark {
 public:
  Benchmark(Backend& gpu, Rig& rig, Meter& meter, const Sizes& sizes)
      : gpu_(gpu),
        rig_(rig),
        meter_(meter),
        sizes_(sizes),
        state_{rig_.put(std::vector<int32_t>(sizes.batch)),
               rig_.put(std::vector<uint32_t>(int64_t{sizes.batch} * sizes.vocab)), sizes.vocab} {}

  void run() {
    products("QKV", sizes_.qkv_cols(), sizes_.hidden, true);
    products("attention output", sizes_.hidden, sizes_.query_cols(), false);
    gated_products();
    products("down", sizes_.hidden, sizes_.ffn, false);
    vocabulary();
    for (const int rows : {1, sizes_.prompt}) row_ops(rows);
    attention(1, 1, sizes_.context);
    attention(1, 1, sizes_.long_context);
    attention(8, 1, sizes_.context);
    attention(sizes_.batch, 1, sizes_.context);
    for (const int rows : {4, 64}) attention(1, rows, sizes_.long_context);
    attention(1, sizes_.prompt, sizes_.prompt);
    attention(1, 1, sizes_.long_context, DType::kFloat8);
    attention(sizes_.batch, 1, sizes_.context, DType::kFloat8);
    attention(1, sizes_.prompt, sizes_.prompt, DType::kFloat8);
    marks();
    sharded_top_p();
    sampling("greedy", 1, {});
    sampling("greedy", sizes_.batch, {});
    sampling("top-p with a penalty", 1,
             {.temperature = 0.7F, .top_p = 0.9F, .repetition_penalty = 1.1F});
  }

 private:
  static Work product(double rows, double outputs, double inputs, double bytes_out_a_row) {
    return {2 * (outputs + rows) * inputs + rows * bytes_out_a_row, 2 * rows * outputs * inputs};
  }

  void products(const std::string& name, int outputs, int inputs, bool biased) {
    const auto weight = rig_.matrices({outputs, inputs, DType::kBFloat16});
    for (const int rows : {1, 8, sizes_.batch, sizes_.prompt}) {
      meter_.measure(name + " GEMM", rows, product(rows, outputs, inputs, 2.0 * outputs), [&] {
        gpu_.linear(rig_.activations(rows, inputs), weight(),
                    biased ? rig_.vector(outputs) : nullptr, rig_.output(rows, outputs));
      });
    }
  }

  void gated_products() {
    const int ffn = sizes_.ffn;
    const auto weight = rig_.matrices({2 * ffn, sizes_.hidden, DType::kBFloat16});
    for (const int rows : {1, 8, sizes_.batch, sizes_.prompt}) {
      meter_.measure("gated GEMM", rows, product(rows, 2 * ffn, sizes_.hidden, 2.0 * ffn), [&] {
        gpu_.gated_linear(rig_.activations(rows, sizes_.hidden), weight(), nullptr,
                          rig_.output(rows, 2 * ffn), rig_.output(rows, ffn));
      });
    }
  }

  void vocabulary() {
    const int hidden = sizes_.hidden;
    const auto table = rig_.matrices({sizes_.vocab, hidden, DType::kBFloat16});
    for (const int rows : {1, 8, sizes_.batch}) {
      meter_.measure("logits GEMM", rows, product(rows, sizes_.vocab, hidden, 4.0 * sizes_.vocab),
                     [&] {
                       gpu_.linear(rig_.activations(rows, hidden), table(), nullptr,
                                   rig_.output(rows, sizes_.vocab, DType::kFloat32));
                     });
    }
    for (const int rows : {1, sizes_.prompt}) {
      // Each call has tokens of its own, or it would find their rows in the cache.
      std::vector<Batch> batches(sizes_.effort.calls);
      for (Batch& one : batches) one = batch(1, rows, rows);
      size_t turn = 0;
      meter_.measure("embed", rows, {4.0 * rows * hidden}, [&] {
        gpu_.embed(batches[turn++ % batches.size()], state_, table(), 0, rig_.output(rows, hidden));
      });
    }
  }

  void row_ops(int rows) {
    const int hidden = sizes_.hidden;
    const int ffn = sizes_.ffn;
    meter_.measure("add and norm", rows, {(12.0 * rows + 4) * hidden}, [&] {
      gpu_.add_and_norm(rig_.activations(rows, hidden), nullptr, rig_.floats(rows, hidden),
                        rig_.vector(hidden), 1e-6F, rig_.output(rows, hidden));
    });
    meter_.measure("SwiGLU", rows, {6.0 * rows * ffn}, [&] {
      gpu_.swiglu(rig_.activations(rows, ffn), rig_.activations(rows, ffn), rig_.output(rows, ffn));
    });
    const int32_t* all_rows = rig_.put(counting(rows));
    meter_.measure("gather rows", rows, {4.0 * rows * hidden}, [&] {
      gpu_.gather_rows(rig_.activations(rows, hidden), all_rows, rig_.output(rows, hidden));
    });

    const Rotation rotation{.frequencies = rig_.frequencies(sizes_.head_dim), .amplitude = 1};
    const int context = std::max(rows, sizes_.context);
    const Batch step = batch(1, rows, context);
    meter_.measure("RoPE and KV store", rows, {4.0 * rows * sizes_.qkv_cols()}, [&] {
      gpu_.rotate_and_store(step, rig_.activations(rows, sizes_.qkv_cols()), rotation,
                            cache(1, context));
    });
  }

  void attention(int sequences, int new_tokens, int context, DType type = DType::kBFloat16) {
    const int group = sizes_.heads / sizes_.kv_heads;
    std::vector<int32_t> first_query = counting(sizes_.kv_heads + 1);
    for (int32_t& head : first_query) head *= group;
    const HeadGroups groups{rig_.put(first_query), group};
    const Batch step = batch(sequences, new_tokens, context);
    const int rows = step.row_count;
    const int cols = sizes_.query_cols();
    const double mean_keys = context - (new_tokens - 1) / 2.0;
    const Work work{
        1.0 * size_of(type) * sequences * context * sizes_.kv_cols() + 4.0 * rows * cols,
        4.0 * rows * mean_keys * cols};
    const char* phase = new_tokens == 1 ? "decode" : "prefill";
    meter_.measure(
        fmt::format("{} attention over {}{}", phase, context,
                    type == DType::kFloat8 ? " in FP8" : ""),
        rows, work, [&] {
          gpu_.attend(step, rig_.activations(rows, sizes_.qkv_cols()).slice_cols({0, cols}), groups,
                      cache(sequences, context, type),
                      1 / std::sqrt(static_cast<float>(sizes_.head_dim)), rig_.output(rows, cols));
        });
  }

  /// What lies on either side of an all-reduce, with and without the marks that time it.
  void marks() {
    const int hidden = sizes_.hidden;
    const auto weight = rig_.matrices({hidden, sizes_.query_cols(), DType::kBFloat16});
    Timeline& timeline = *gpu_.timeline();
    timeline.begin_step();
    for (const bool marked : {false, true}) {
      const Work work = product(1, hidden, sizes_.query_cols(), 14.0 * hidden);
      meter_.measure(
          marked ? "all-reduce's neighbours, marked" : "all-reduce's neighbours", 1, work, [&] {
            const TensorView sum = rig_.output(1, hidden);
            gpu_.linear(rig_.activations(1, sizes_.query_cols()), weight(), nullptr, sum);
            if (marked) timeline.mark(Activity::kCollective);
            gpu_.copy(rig_.activations(1, hidden), sum);  // in place of NCCL's kernel
            if (marked) timeline.mark(Activity::kComputing);
            gpu_.add_and_norm(sum, nullptr, rig_.floats(1, hidden), rig_.vector(hidden), 1e-6F,
                              rig_.output(1, hidden));
          });
    }
    timeline.end_step();
  }

  void sampling(const std::string& name, int rows, const SamplingSettings& settings) {
    const Batch step = batch(rows, 1, sizes_.context, settings);
    Proposal* proposals = rig_.put(std::vector<Proposal>(rows));
    SampledToken* tokens = rig_.put(std::vector<SampledToken>(rows));
    const double bytes = (settings.penalised() ? 8.0 : 4.0) * rows * sizes_.vocab;
    meter_.measure("sampling, " + name, rows, {bytes}, [&] {
      gpu_.record_history(step, state_);
      gpu_.propose(step, state_, rig_.floats(rows, sizes_.vocab), 0,
                   rig_.output(rows, sizes_.vocab, DType::kFloat32), proposals);
      gpu_.decide(step, state_, proposals, nullptr, 1, tokens);
    });
  }

  /// One rank's part, with half of the vocabulary.
  void sharded_top_p() {
    const Batch step = batch(1, 1, sizes_.context, {.temperature = 0.6F, .top_p = 0.95F});
    const int ids = sizes_.vocab / 2;
    Proposal* proposal = rig_.put(std::vector<Proposal>(1));
    Masses* masses = rig_.put(std::vector<Masses>(1));
    SampledToken* token = rig_.put(std::vector<SampledToken>(1));
    meter_.measure("sampling, top-p over a shard", 1, {4.0 * ids}, [&] {
      const TensorView scores = rig_.output(1, ids, DType::kFloat32);
      gpu_.propose(step, state_, rig_.floats(1, ids), 0, scores, proposal);
      gpu_.weigh(step, proposal, 1, scores, masses);
      gpu_.decide(step, state_, proposal, masses, 1, token);
    });
  }

  KvCache cache(int sequences, int context, DType type = DType::kBFloat16) {
    const int64_t tokens = sequences * round_up(context, kPageTokens);
    return {rig_.activations(tokens, sizes_.kv_cols()).data, type, sizes_.kv_heads,
            sizes_.head_dim};
  }

  Batch batch(int count, int rows, int context, const SamplingSettings& settings = {}) {
    return rig_.batch(count, rows, context, sizes_.vocab, settings);
  }

  Backend& gpu_;
  Rig& rig_;
  Meter& meter_;
  Sizes sizes_;
  SamplerState state_;
};

int run(const std::vector<std::string>& arguments) {
  const bool small = arguments == std::vector<std::string>{"--small"};
  if (!small && !arguments.empty())
    refuse("the only option is --small, for sizes that an emulator can run");
  const Sizes& sizes = small ? kSmall : kFull;
  bool sound = true;
  // As the engine does, so that the kernels timed are those that it would use.
  const auto start = [&](const OpLimits& limits) {
    std::unique_ptr<Backend> gpu = make_cuda_backend(0, DType::kBFloat16);
    gpu->reserve(limits);
    for (const std::string& warning : gpu->check_kernels()) {
      fmt::print(stderr, "kernel_limits: error: {}\n", warning);
      sound = false;
    }
    return gpu;
  };

  Card card;
  {
    const auto gpu = start({.rows = std::max(sizes.prompt, sizes.square),
                            .linear_inputs = std::max(sizes.ffn, sizes.square),
                            .head_dim = sizes.head_dim,
                            .vocab_size = sizes.vocab,
                            .query_heads = sizes.heads});
    Rig rig(*gpu, sizes.effort);
    card = measure_card(*gpu, rig, sizes.square);
    Meter meter(rig, card);
    Benchmark(*gpu, rig, meter, sizes).run();
  }
  const auto gpu = start(deepseek_limits(small));
  Rig rig(*gpu, sizes.effort);
  Meter meter(rig, card);
  time_deepseek_kernels(*gpu, rig, meter, small);
  return sound ? 0 : 1;
}

}  // namespace
}  // namespace tandem::bench

int main(int argc, char** argv) {
  try {
    return tandem::bench::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    fmt::print(stderr, "kernel_limits: error: {}\n", error.what());
    return 1;
  }
}
