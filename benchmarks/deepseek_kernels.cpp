#include "benchmarks/deepseek_kernels.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

namespace tandem::bench {
namespace {

constexpr int kScaleBlock = 128;

struct ExpertSizes {
  int hidden, width, count, chosen;
};

struct DeepSeekSizes {
  int heads, most_heads, latent, rotary, plain;
  int query_rank;
  int ffn;  // of a dense layer of V3
  ExpertSizes v2_lite, v3;
  int prompt;  // rows in a prefill step
  int batch;   // rows in the largest decode step
  int context;
  int long_context;

  int key_dim() const { return latent + rotary; }
  int query_dim() const { return plain + rotary; }
  std::array<int, 4> row_counts() const { return {1, 8, batch, prompt}; }
  /// A GEMV takes up to 32 rows, and tiles up to 256. Beyond, a weight is dequantised first.
  std::set<int> float8_row_counts() const { return {1, 8, 32, 33, 64, 128, 256, prompt}; }
};

constexpr DeepSeekSizes kFullDeepSeek{
    .heads = 16,
    .most_heads = 128,
    .latent = 512,
    .rotary = 64,
    .plain = 128,
    .query_rank = 1536,
    .ffn = 2304,
    .v2_lite = {.hidden = 2048, .width = 1408, .count = 64, .chosen = 6},
    .v3 = {.hidden = 7168, .width = 256, .count = 256, .chosen = 8},
    .prompt = 2048,
    .batch = 64,
    .context = 1024,
    .long_context = 16384};
constexpr DeepSeekSizes kSmallDeepSeek{
    .heads = 2,
    .most_heads = 3,
    .latent = 64,
    .rotary = 32,
    .plain = 32,
    .query_rank = 32,
    .ffn = 64,
    .v2_lite = {.hidden = 64, .width = 32, .count = 4, .chosen = 2},
    .v3 = {.hidden = 128, .width = 32, .count = 16, .chosen = 2},
    .prompt = 24,
    .batch = 9,
    .context = 32,
    .long_context = 160};

MatrixFormat format_of(int rows, int cols, DType type, int count = 1) {
  if (type == DType::kUInt4) return {rows, cols, {type, 1, 32, DType::kFloat16}, count};
  const int block = type == DType::kFloat8 ? kScaleBlock : 0;
  return {rows, cols, {type, block, block}, count};
}

class DeepSeekBenchmark {
 public:
  DeepSeekBenchmark(Backend& gpu, Rig& rig, Meter& meter, const DeepSeekSizes& sizes)
      : gpu_(gpu), rig_(rig), meter_(meter), sizes_(sizes) {}

  void run() {
    attention(sizes_.heads, 1, 1, sizes_.context);
    attention(sizes_.heads, 1, 1, sizes_.long_context);
    attention(sizes_.heads, 8, 1, sizes_.context);
    attention(sizes_.heads, sizes_.batch, 1, sizes_.context);
    attention(sizes_.most_heads, sizes_.batch, 1, sizes_.context);
    for (const int rows : {4, 64}) attention(sizes_.heads, 1, rows, sizes_.long_context);
    attention(sizes_.heads, 1, sizes_.prompt, sizes_.prompt);
    attention(sizes_.heads, 1, 1, sizes_.long_context, DType::kFloat8);
    attention(sizes_.heads, sizes_.batch, 1, sizes_.context, DType::kFloat8);
    whole_mla("MLA decode with its GEMVs", sizes_.heads, 1, sizes_.context);
    for (const int context : {sizes_.prompt, sizes_.long_context}) {
      whole_mla("MLA prefill with its GEMMs", sizes_.heads, sizes_.prompt, context);
    }
    for (const int rows : {1, 8}) fused_products(rows);
    for (const int rows : {1, sizes_.prompt}) row_ops(rows);
    per_head_products();
    experts("expert GEMMs", sizes_.v2_lite, DType::kBFloat16);
    experts("FP8 expert GEMMs", sizes_.v3, DType::kFloat8);
    float8_products("down projection", sizes_.query_rank + sizes_.key_dim(), sizes_.v3.hidden);
    float8_products("attention output", sizes_.v3.hidden, sizes_.heads * sizes_.plain);
    experts("int4 expert GEMMs", sizes_.v3, DType::kUInt4);
    gated_products("FP8", DType::kFloat8);
    gated_products("int4", DType::kUInt4);
  }

 private:
  void attention(int heads, int sequences, int new_tokens, int context,
                 DType type = DType::kBFloat16) {
    const Batch step = rig_.batch(sequences, new_tokens, context);
    const int rows = step.row_count;
    const int cols = heads * sizes_.latent;
    const double mean_keys = context - (new_tokens - 1) / 2.0;
    const double values_a_row = heads * (sizes_.key_dim() + sizes_.latent);  // query and result
    const Work work{
        1.0 * size_of(type) * sequences * context * sizes_.key_dim() + 2 * rows * values_a_row,
        2 * rows * mean_keys * values_a_row};
    const char* phase = new_tokens == 1 ? "decode" : "prefill";
    const std::string name =
        fmt::format("{}latent {}, {} heads over {}", type == DType::kFloat8 ? "FP8 " : "", phase,
                    heads, context);
    meter_.measure(name, rows, work, [&] {
      gpu_.attend_absorbed(
          step, rig_.activations(rows, cols), rig_.activations(rows, heads * sizes_.query_dim()),
          cache(sequences, context, type), 1 / std::sqrt(static_cast<float>(sizes_.key_dim())),
          rig_.output(rows, cols));
    });
  }

  /// The bound is that of the form with fewer FLOPs.
  void whole_mla(const std::string& name, int heads, int rows, int context) {
    const int latent = sizes_.latent;
    const int plain = sizes_.plain;
    const auto keys = rig_.matrices(format_of(latent, plain, DType::kBFloat16, heads));
    const auto values = rig_.matrices(format_of(plain, latent, DType::kBFloat16, heads));
    const Batch step = rig_.batch(1, rows, context);
    const float* frequencies = rig_.frequencies(sizes_.rotary);
    const double pairs = rows * (context - (rows - 1) / 2.0);
    const double weights = 2.0 * latent * plain;
    const Work work{2 * (1.0 * context * sizes_.key_dim() +
                         heads * (weights + rows * (sizes_.query_dim() + plain))),
                    2 * heads *
                        std::min(pairs * (sizes_.key_dim() + latent) + rows * weights,
                                 pairs * (sizes_.query_dim() + plain) + context * weights)};
    meter_.measure(fmt::format("{}, over {}", name, context), rows, work, [&] {
      gpu_.store_and_attend_mla(
          step, rig_.activations(rows, heads * sizes_.query_dim()),
          rig_.activations(rows, sizes_.key_dim()),
          {frequencies, 1, true, rig_.vector(latent), 1e-6F}, {keys(), values()}, cache(1, context),
          0.1F, rig_.output(rows, 2 * heads * latent), rig_.output(rows, heads * plain));
    });
  }

  void fused_products(int rows) {
    const int rank = sizes_.query_rank;
    const int outputs = sizes_.heads * sizes_.query_dim();
    const auto weight = rig_.matrices(format_of(outputs, rank, DType::kFloat8));
    meter_.measure("query norm and FP8 GEMV", rows, float8_product(rows, outputs, rank, outputs),
                   [&] {
                     gpu_.normed_linear(rig_.activations(rows, rank), rig_.vector(rank), 1e-6F,
                                        weight(), rig_.output(rows, outputs));
                   });

    const ExpertSizes& v3 = sizes_.v3;
    const auto stacks_of = [&](int count) {
      return std::pair(rig_.matrices(format_of(2 * v3.width, v3.hidden, DType::kFloat8, count)),
                       rig_.matrices(format_of(v3.hidden, v3.width, DType::kFloat8, count)));
    };
    const auto routed = stacks_of(v3.count);
    const auto own = stacks_of(1);
    const Batch step = rig_.batch(rows, 1, sizes_.context);
    ExpertChoice* choices = rig_.put(std::vector<ExpertChoice>(rows * v3.chosen));
    const double values = 3.0 * v3.width * v3.hidden;
    const double used = 1 + v3.count * (1 - std::pow(1 - 1.0 * v3.chosen / v3.count, rows));
    meter_.measure(
        "routing with FP8 shared and routed experts", rows,
        {used * values, 2 * values * rows * (v3.chosen + 1)}, [&] {
          const SharedExpert shared{own.first(), own.second(), rig_.output(rows, 2 * v3.width),
                                    rig_.output(rows, v3.width)};
          gpu_.mix_experts(
              step, rig_.activations(rows, v3.hidden),
              {rig_.floats(rows, v3.count), {.chosen = v3.chosen, .sigmoid = true}, choices},
              {routed.first(), routed.second(), 0}, &shared, rig_.output(rows, v3.hidden));
        });
  }

  void row_ops(int rows) {
    const int rank = sizes_.query_rank;
    meter_.measure("query norm", rows, {4.0 * (rows + 1) * rank},
                   [&] { gpu_.norm(rig_.activations(rows, rank), rig_.vector(rank), 1e-6F); });

    const int context = std::max(rows, sizes_.context);
    const Batch step = rig_.batch(1, rows, context);
    const float* frequencies = rig_.frequencies(sizes_.rotary);
    const double values = sizes_.heads * sizes_.rotary + sizes_.key_dim();
    meter_.measure("RoPE and latent store", rows, {4 * rows * values}, [&] {
      gpu_.rotate_and_store_latent(step, rig_.activations(rows, sizes_.heads * sizes_.query_dim()),
                                   sizes_.heads, rig_.activations(rows, sizes_.key_dim()),
                                   {frequencies, 1, true, rig_.vector(sizes_.latent), 1e-6F},
                                   cache(1, context));
    });

    const ExpertSizes& v3 = sizes_.v3;
    ExpertChoice* choices = rig_.put(std::vector<ExpertChoice>(rows * v3.chosen));
    meter_.measure("routing", rows, {4.0 * (rows + 1) * v3.count + 8.0 * rows * v3.chosen}, [&] {
      const Router router{.chosen = v3.chosen,
                          .sigmoid = true,
                          .bias = rig_.vector(v3.count),
                          .groups = 8,
                          .kept_groups = 4,
                          .group_leaders = 2,
                          .normalise = true};
      gpu_.route(step, rig_.floats(rows, v3.count), router, choices);
    });
  }

  void per_head_products() {
    const int heads = sizes_.heads;
    const int inputs = heads * sizes_.plain;
    const int outputs = heads * sizes_.latent;
    const auto weights =
        rig_.matrices(format_of(sizes_.latent, sizes_.plain, DType::kBFloat16, heads));
    for (const int rows : sizes_.row_counts()) {
      const double values = 1.0 * outputs * sizes_.plain;
      const Work work{2 * values + 2.0 * rows * (inputs + outputs), 2 * rows * values};
      meter_.measure("per-head GEMM", rows, work, [&] {
        gpu_.per_head_linear(rig_.activations(rows, inputs), weights(), rig_.output(rows, outputs));
      });
    }
  }

  void experts(const std::string& name, const ExpertSizes& sizes, DType type) {
    const auto gate_up = rig_.matrices(format_of(2 * sizes.width, sizes.hidden, type, sizes.count));
    const auto down = rig_.matrices(format_of(sizes.hidden, sizes.width, type, sizes.count));
    const double values = 3.0 * sizes.width * sizes.hidden;  // in one expert
    const double bytes = format_of(0, 0, type).weight.bytes(3 * sizes.width, sizes.hidden);
    for (const int rows : sizes_.row_counts()) {
      // Each call has choices of its own, or it would find its experts in the cache.
      std::vector<const ExpertChoice*> calls(rig_.effort().calls);
      double mean_used = 0;
      for (const ExpertChoice*& call : calls) {
        const std::vector<ExpertChoice> choices = random_choices(sizes, rows);
        std::set<int32_t> used;
        for (const ExpertChoice& choice : choices) used.insert(choice.expert);
        mean_used += 1.0 * used.size() / calls.size();
        call = rig_.put(choices);
      }
      const Work work{mean_used * bytes + 6.0 * rows * sizes.hidden,
                      2 * values * rows * sizes.chosen};
      size_t turn = 0;
      meter_.measure(name, rows, work, [&] {
        gpu_.add_experts(rig_.activations(rows, sizes.hidden), calls[turn++ % calls.size()],
                         sizes.chosen, {gate_up(), down(), 0}, rig_.output(rows, sizes.hidden));
      });
    }
  }

  std::vector<ExpertChoice> random_choices(const ExpertSizes& sizes, int rows) {
    std::vector<int32_t> experts = counting(sizes.count);
    std::vector<ExpertChoice> choices;
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < sizes.chosen; ++i) {
        std::swap(experts[i], experts[i + rig_.random()() % (sizes.count - i)]);
        choices.push_back({experts[i], 1.0F / sizes.chosen});
      }
    }
    return choices;
  }

  static Work float8_product(double rows, double outputs, double inputs, double results) {
    return {outputs * inputs + 2 * rows * (inputs + results), 2 * rows * outputs * inputs};
  }

  void float8_products(const std::string& name, int outputs, int inputs) {
    const auto weight = rig_.matrices(format_of(outputs, inputs, DType::kFloat8));
    for (const int rows : sizes_.float8_row_counts()) {
      meter_.measure("FP8 " + name, rows, float8_product(rows, outputs, inputs, outputs), [&] {
        gpu_.linear(rig_.activations(rows, inputs), weight(), nullptr, rig_.output(rows, outputs));
      });
    }
  }

  void gated_products(const std::string& name, DType type) {
    const int ffn = sizes_.ffn;
    const int hidden = sizes_.v3.hidden;
    const MatrixFormat format = format_of(2 * ffn, hidden, type);
    const auto weight = rig_.matrices(format);
    for (const int rows : sizes_.float8_row_counts()) {
      Work work = float8_product(rows, 2 * ffn, hidden, ffn);
      work.bytes += format.weight.bytes(2 * ffn, hidden) - 2.0 * ffn * hidden;
      meter_.measure(name + " gated GEMM", rows, work, [&] {
        gpu_.gated_linear(rig_.activations(rows, hidden), weight(), nullptr,
                          rig_.output(rows, 2 * ffn), rig_.output(rows, ffn));
      });
    }
  }

  KvCache cache(int sequences, int context, DType type = DType::kBFloat16) {
    const int64_t tokens = sequences * round_up(context, kPageTokens);
    return {rig_.activations(tokens, sizes_.key_dim()).data, type, 1, sizes_.key_dim(),
            sizes_.latent};
  }

  Backend& gpu_;
  Rig& rig_;
  Meter& meter_;
  DeepSeekSizes sizes_;
};

}  // namespace

OpLimits deepseek_limits(bool small) {
  const DeepSeekSizes& sizes = small ? kSmallDeepSeek : kFullDeepSeek;
  const int64_t most_outputs = std::max(2 * sizes.ffn, sizes.query_rank + sizes.key_dim());
  return {.rows = sizes.prompt,
          .linear_inputs = sizes.v3.hidden,
          .head_dim = sizes.key_dim(),
          .query_heads = sizes.most_heads,
          .latent_dim = sizes.latent,
          .quantized_values = most_outputs * sizes.v3.hidden,
          .experts = sizes.v3.count,
          .chosen_experts = sizes.v3.chosen,
          .expert_width = sizes.v2_lite.width,
          .hidden = sizes.v3.hidden,
          .plain_dim = sizes.plain,
          .value_dim = sizes.plain};
}

void time_deepseek_kernels(Backend& gpu, Rig& rig, Meter& meter, bool small) {
  DeepSeekBenchmark(gpu, rig, meter, small ? kSmallDeepSeek : kFullDeepSeek).run();
}

}  // namespace tandem::bench
