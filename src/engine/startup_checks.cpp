#include "engine/startup_checks.hpp"

#include <sstream>
#include <tuple>
#include <utility>

#include "base/error.hpp"

namespace tandem {

void check_options(const EngineOptions& options) {
  if (options.model.empty()) refuse("no model was given; name a folder or a hub id");
  constexpr int kMost = 1 << 30;
  const std::tuple<const char*, std::optional<int>, int, int> counts[] = {
      {"--tensor-parallel-size", options.tensor_parallel_size, 1, 4096},
      {"--pipeline-parallel-size", options.pipeline_parallel_size, 1, 4096},
      {"--data-parallel-size", options.data_parallel_size, 1, 4096},
      {"--threads", options.threads, 1, 4096},
      {"--max-model-len", options.max_model_len, 2, kMost},
      {"--max-num-seqs", options.max_num_seqs, 1, 1 << 16},
      {"--max-num-batched-tokens", options.max_num_batched_tokens, 1, 1 << 20}};
  for (const auto& [name, value, least, most] : counts) {
    if (value && (*value < least || *value > most)) {
      refuse("{} is {}; give a number from {} to {}", name, *value, least, most);
    }
  }
  if (!(options.gpu_memory_utilization > 0 && options.gpu_memory_utilization <= 1)) {
    refuse("--gpu-memory-utilization is {}; give a fraction above 0, up to 1",
           options.gpu_memory_utilization);
  }
  if (!(options.stall_timeout_seconds > 0)) {
    refuse("--stall-timeout is {}; give a positive number of seconds",
           options.stall_timeout_seconds);
  }
}

void check_ranks_agree(const EngineOptions& options, const ModelShape& shape, int64_t context,
                       DType type, Control& control) {
  const auto number = [](std::optional<int> n) { return n ? std::to_string(*n) : "unset"; };
  constexpr const char* kDevices[] = {"auto", "cuda", "cpu"};
  const std::pair<const char*, std::string> settings[] = {
      {"the model's shape",
       fmt::format("{} layers of width {}, {}/{} heads of {}, FFN {}, {} tokens, context {}",
                   shape.layers, shape.hidden, shape.query_heads, shape.kv_heads, shape.head_dim,
                   shape.ffn, shape.vocab, context)},
      {"the model's experts",
       fmt::format("{} of {}, {} wide, {} shared", shape.experts.chosen, shape.experts.count,
                   shape.experts.width, shape.experts.shared_width)},
      {"the model's FP8 blocks",
       fmt::format("{}x{}", shape.scale_block.rows, shape.scale_block.cols)},
      {"--tensor-parallel-size", number(options.tensor_parallel_size)},
      {"--pipeline-parallel-size", number(options.pipeline_parallel_size)},
      {"--data-parallel-size", number(options.data_parallel_size)},
      {"--enable-expert-parallel", options.enable_expert_parallel ? "set" : "unset"},
      {"--enable-dp-attention", options.enable_dp_attention ? "set" : "unset"},
      {"--optimize-for", options.optimize_for == Goal::kLatency ? "latency" : "throughput"},
      {"--device", kDevices[static_cast<int>(options.device)]},
      {"--dtype", std::string(name_of(type))},
      {"--load-format", options.load_format == LoadFormat::kDummy ? "dummy" : "safetensors"},
      {"--enforce-eager", options.enforce_eager ? "set" : "unset"},
      {"--max-model-len", number(options.max_model_len)},
      {"--max-num-seqs", number(options.max_num_seqs)},
      {"--max-num-batched-tokens", number(options.max_num_batched_tokens)}};
  std::string lines;
  for (const auto& setting : settings) lines += setting.second + '\n';

  const std::vector<std::string> all = control.all_gather(lines);
  for (int rank = 1; rank < control.size(); ++rank) {
    std::istringstream first(all[0]);
    std::istringstream other(all[rank]);
    for (const auto& setting : settings) {
      std::string expected;
      std::string seen;
      std::getline(first, expected);
      std::getline(other, seen);
      if (seen == expected) continue;
      refuse("{} is \"{}\" on {} but \"{}\" on {}; give every rank the same model and options",
             setting.first, expected, control.describe(0), seen, control.describe(rank));
    }
  }
}

}  // namespace tandem
