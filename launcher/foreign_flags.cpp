#include "launcher/foreign_flags.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.hpp"
#include "launcher/arguments.hpp"
#include "util/strings.hpp"

namespace tandem::cli {
namespace {

// Each list is of names without their dashes.

constexpr std::string_view kIgnoredSwitches =
    "aggregate-engine-logging async-scheduling no-async-scheduling calculate-kv-scales "
    "disable-async-output-proc disable-cascade-attn disable-custom-all-reduce "
    "disable-fastapi-docs disable-frontend-multiprocessing disable-hybrid-kv-cache-manager "
    "disable-mm-preprocessor-cache disable-overlap-schedule disable-shared-experts-fusion "
    "enable-cache-report enable-dbo enable-dp-lm-head enable-eplb "
    "enable-flashinfer-allreduce-fusion enable-flashinfer-mla enable-metrics enable-mixed-chunk "
    "enable-p2p-check enable-reasoning enable-request-id-headers enable-symm-mem "
    "enable-tokenizer-info-endpoint enable-torch-compile enable-two-batch-overlap "
    "language-model-only no-enable-chunked-prefill skip-mm-profiling skip-server-warmup";

constexpr std::string_view kIgnoredOptions =
    "all2all-backend api-server-count attention-backend attention-config block-size "
    "chat-template-content-format compilation-config cuda-graph-max-bs cuda-graph-sizes "
    "cudagraph-capture-sizes eplb-config grammar-backend guided-decoding-backend "
    "limit-mm-per-prompt log-level-http long-prefill-token-threshold mamba-cache-mode "
    "mamba-scheduler-strategy max-cudagraph-capture-size max-log-len max-num-partial-prefills "
    "max-parallel-loading-workers max-prefill-tokens max-seq-len-to-capture media-io-kwargs "
    "mm-encoder-tp-mode mm-processor-cache-gb mm-processor-cache-type mm-processor-kwargs "
    "model-loader-extra-config moe-a2a-backend moe-backend moe-runner-backend "
    "num-scheduler-steps page-size prefix-caching-hash-algo safetensors-load-strategy "
    "sampling-backend schedule-conservativeness schedule-policy stream-interval swap-space "
    "tokenizer-mode torch-compile-max-bs uvicorn-log-level";

/// Options that are ignored only with this value.
constexpr std::pair<std::string_view, std::string_view> kIgnoredValues[] = {
    {"task", "generate"},      {"task", "auto"},        {"runner", "generate"},
    {"runner", "auto"},        {"cpu-offload-gb", "0"}, {"scheduling-policy", "fcfs"},
    {"backend", "vllm"},       {"backend", "openai"},   {"endpoint", "/v1/completions"},
    {"dataset-name", "random"}};

constexpr std::pair<std::string_view, std::string_view> kNearest[] = {
    {"enable-lora lora-modules lora-paths max-loras max-lora-rank",
     "merge the adapter into the model"},
    {"cpu-offload-gb kv-offloading-size enable-hierarchical-cache",
     "use --quantization int4, --kv-cache-dtype fp8 or more --hosts"},
    {"ssl-keyfile ssl-certfile ssl-ca-certs root-path middleware uds", "put a proxy in front"},
    {"headless data-parallel-address data-parallel-rpc-port data-parallel-size-local "
     "data-parallel-start-rank data-parallel-hybrid-lb master-addr master-port",
     "run one command, with --hosts"},
    {"ep ep-size expert-parallel-size", "use --enable-expert-parallel"},
    {"dcp decode-context-parallel-size", "use --enable-dp-attention"},
    {"kv-transfer-config disaggregation-mode", "prefill and decode share their ranks"},
    {"task runner convert is-embedding", "Tandem only generates text"},
    {"speculative-model num-speculative-tokens", "use --speculative-config"},
    {"rope-theta", "use --hf-overrides"},
    {"random-seed", "use --seed"},
    {"hf-token", "set HF_TOKEN"},
    {"watchdog-timeout dist-timeout", "use --stall-timeout"},
    {"kv-cache-memory-bytes max-total-tokens num-gpu-blocks-override", "use --memory-limit"},
    {"max-logprobs", "a request may ask for up to 20"},
    {"scheduling-policy", "requests take turns, with no priorities"},
    {"tool-parser-plugin", "use --tool-call-parser"},
    {"backend endpoint dataset-name dataset-path",
     "bench sends random token ids to /v1/completions"}};

bool is_listed(std::string_view list, std::string_view name) {
  return std::ranges::count(entries_of(list, ' '), name) > 0;
}

/// vLLM also sets one key of a JSON option, as in --compilation-config.mode.
std::string flag_in(const std::string& word) { return word.substr(0, word.find_first_of("=.")); }

}  // namespace

std::vector<std::string> take_ignored_flags(std::vector<std::string>& words) {
  std::vector<std::string> ignored;
  for (size_t i = 0; i < words.size();) {
    const std::string flag = flag_in(words[i]);
    const std::string name = flag.starts_with("--") ? flag.substr(2) : "";
    const size_t equals = words[i].find('=');
    const bool joined = equals != std::string::npos;
    const std::string value = joined                 ? words[i].substr(equals + 1)
                              : i + 1 < words.size() ? words[i + 1]
                                                     : "";
    const std::pair<std::string_view, std::string_view> setting(name, value);
    const bool valued = is_listed(kIgnoredOptions, name) ||
                        std::ranges::count(kIgnoredValues, setting) > 0 || flag == "-cc";
    const bool is_level = flag.size() == 3 && flag.starts_with("-O");
    if (!valued && !is_level && !is_listed(kIgnoredSwitches, name)) {
      i += takes_text(words[i]) ? 2 : 1;
      continue;
    }
    const bool value_follows =
        valued && !joined && i + 1 < words.size() && !value.starts_with("--");
    const auto at = words.begin() + static_cast<std::ptrdiff_t>(i);
    words.erase(at, at + (value_follows ? 2 : 1));
    if (std::ranges::count(ignored, flag) == 0) ignored.push_back(flag);
  }
  return ignored;
}

void refuse_unknown_flags(const std::string& command, const std::vector<std::string>& words) {
  std::vector<std::string> parts;
  for (const std::string& word : words) {
    if (!word.starts_with('-')) continue;
    const std::string flag = word.substr(0, word.find('='));
    parts.push_back(fmt::format("\"{}\"", flag));
    const std::string name = flag.substr(std::min(flag.find_first_not_of('-'), flag.size()));
    for (const auto& [names, nearest] : kNearest) {
      if (is_listed(names, name)) parts.back() += fmt::format(" ({})", nearest);
    }
  }
  if (parts.empty()) parts = {fmt::format("\"{}\"", words.at(0))};
  refuse("{0} does not take {1}; see tandem {0} --help", command, fmt::join(parts, " or "));
}

}  // namespace tandem::cli
