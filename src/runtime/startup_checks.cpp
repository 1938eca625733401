#include "runtime/startup_checks.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "checkpoint/fingerprint.hpp"
#include "comm/control.hpp"
#include "core/batch.hpp"
#include "core/build_id.hpp"
#include "core/error.hpp"
#include "util/host_limits.hpp"
#include "util/strings.hpp"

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
      {"--max-num-batched-tokens", options.max_num_batched_tokens, 1, 1 << 20},
      {"num_speculative_tokens", options.num_speculative_tokens, 1, 1024}};
  for (const auto& [name, value, least, most] : counts) {
    if (value && (*value < least || *value > most)) {
      refuse("{} is {}; give a number from {} to {}", name, *value, least, most);
    }
  }
  if (options.speculate == Speculation::kDraftModel && options.draft_model.empty()) {
    refuse("no draft model was given; name a folder or a hub id, as in --speculate MODEL");
  }
  if (options.speculate != Speculation::kDraftModel && !options.draft_model.empty()) {
    refuse(
        "the draft model {} goes only with the method draft_model (SGLang's STANDALONE); choose "
        "that for a whole model, or leave it out, as EAGLE heads are not supported and mtp uses "
        "the "
        "target's own weights",
        options.draft_model);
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

void check_context(const EngineOptions& options, int64_t context, const std::string& config_file) {
  if (options.max_model_len.value_or(0) <= context) return;
  refuse(
      "--max-model-len is {} but the model's limit is {}; lower it, or add YaRN scaling with "
      "--rope-scaling or in {}",
      *options.max_model_len, context, config_file);
}

void check_ranks_agree(const EngineOptions& options, const ModelShape& shape, int64_t context,
                       DType type, Control& control) {
  const auto number = [](std::optional<int> n) { return n ? std::to_string(*n) : "unset"; };
  constexpr const char* kDevices[] = {"auto", "cuda", "cpu"};
  const std::vector<Setting> settings{
      {"the model's shape",
       fmt::format("{} layers of width {}, {}/{} heads of {}, FFN {}, {} tokens, context {}",
                   shape.layers, shape.hidden, shape.query_heads, shape.kv_heads, shape.head_dim,
                   shape.ffn, shape.vocab, context)},
      {"the model's experts",
       fmt::format("{} of {}, {} wide, {} shared", shape.experts.chosen, shape.experts.count,
                   shape.experts.width, shape.experts.shared_width)},
      {"the model's quantisation",
       !shape.quantization.quantized()
           ? "none"
           : fmt::format("{} in blocks of {}x{}", name_of(shape.quantization.type),
                         shape.quantization.scale_rows, shape.quantization.scale_cols)},
      {"--hf-overrides", options.hf_overrides},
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
      {"--wire-dtype", options.wire_dtype == WireDtype::kInt8 ? "int8" : "auto"},
      {"--kv-cache-dtype", options.kv_cache_dtype == KvCacheDtype::kFp8 ? "fp8" : "auto"},
      {"--enable-prefix-caching", options.enable_prefix_caching ? "set" : "unset"},
      {"--stall-timeout", fmt::format("{:g}", options.stall_timeout_seconds)},
      {"--max-model-len", number(options.max_model_len)},
      {"--max-num-seqs", number(options.max_num_seqs)},
      {"--max-num-batched-tokens", number(options.max_num_batched_tokens)}};
  require_agreement(control, settings, "give every rank the same model and options");
}

void check_speculation_agrees(const EngineOptions& options, Control& control) {
  constexpr const char* kSources[] = {"none", "ngram", "a draft model", "mtp"};
  require_agreement(control,
                    {{"--speculate", kSources[static_cast<int>(options.speculate)]},
                     {"num_speculative_tokens",
                      std::to_string(options.num_speculative_tokens.value_or(kMaxDraftTokens))}},
                    "give every rank the same model and options");
}

void check_builds_agree(Control& control) {
  require_agreement(control, {{"Tandem's build", build_id()}, {"MPI", control.library()}},
                    "install the same one on every host");
}

void check_copies_agree(const std::filesystem::path& folder, const Checkpoint& checkpoint,
                        Control& control) {
  if (control.size() == 1) return;
  std::vector<Setting> contents;
  control.together([&] {
    const std::vector<std::filesystem::path> files = checkpoint.files();
    const std::vector<std::string> fingerprints = fingerprint_weights(files, &control.progress());
    contents = {{"config.json", fingerprint_config(folder / "config.json")},
                {"the number of weight files", std::to_string(files.size())}};
    for (size_t i = 0; i < files.size(); ++i) {
      contents.push_back({files[i].filename(), fingerprints[i]});
    }
  });
  require_agreement(control, contents, "copy one revision of the model to every host");
}

void check_host_memory(const Control& control) {
  constexpr size_t kForEachRank = 512 * kMiB;
  const auto ranks = std::ranges::count(control.hosts(), control.host(control.rank()));
  const size_t free = host_memory().free;
  if (free >= ranks * kForEachRank) return;
  refuse(
      "{} needs {} of host memory for {} and has {}; free some, or raise its "
      "container's limit",
      control.host(control.rank()), format_bytes(ranks * kForEachRank), counted(ranks, "GPU rank"),
      format_bytes(free));
}

void check_sum(Communicator& group, int member, int members) {
  auto sum = static_cast<float>(member == members - 1 ? 3 : member == 0);
  group.all_reduce(TensorView::dense(&sum, DType::kFloat32, 1, 1));
  if (std::round(sum) == 4) return;  // int8 is not exact
  fail(ErrorKind::kRank, "a test all-reduce gave {} in place of 4; check MPI and the network", sum);
}

}  // namespace tandem
