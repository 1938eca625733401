#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "tandem/error.hpp"
#include "tandem/events.hpp"
#include "tandem/request.hpp"

namespace tandem {

enum class Device {
  kAuto,  ///< CUDA if every rank has a GPU, the CPU if none has, and otherwise an error.
  kCuda,
  kCpu,
};

/// The type of GPU activations, of the KV cache, and of what crosses between ranks.
enum class Precision {
  kAuto,  ///< The checkpoint's 16-bit type, else bfloat16.
  kBFloat16,
  kFloat16,
  kFloat32,  ///< CPU only.
};

enum class LoadFormat {
  kSafetensors,
  kDummy,  ///< Random weights from config.json alone, for benchmarks.
};

enum class Goal {
  kLatency,     ///< One request's speed.
  kThroughput,  ///< Tokens a second over many requests.
};

enum class Speculation {
  kNone,
  kNgram,       ///< Drafts are what followed the latest tokens earlier in the prompt or the answer.
  kDraftModel,  ///< A small model with the same tokenizer makes them: see `draft_model`.
  kMtp,  ///< The checkpoint's own multi-token prediction layer does, as in DeepSeek-V3 and R1.
};

/// What an all-reduce sends between hosts.
enum class WireDtype {
  kAuto,  ///< The type of `dtype`.
  kInt8,  ///< About half the bytes. Answers change slightly.
};

enum class KvCacheDtype {
  kAuto,  ///< The type of `dtype`.
  kFp8,   ///< About half the bytes. Answers change slightly.
};

/// Every rank passes the same options, though `model` may be a different path on each host.
struct EngineOptions {
  std::string model{};     ///< A Hugging Face folder or a hub id.
  std::string revision{};  ///< Of a hub model; "main" if empty.
  Device device = Device::kAuto;
  Precision dtype = Precision::kAuto;
  LoadFormat load_format = LoadFormat::kSafetensors;

  // The layout. With none of these five set, the engine measures its ranks and chooses. Otherwise
  // it uses them all, and the tensor-parallel size defaults to what the other sizes leave.
  std::optional<int> tensor_parallel_size{};    ///< Ranks that share each layer.
  std::optional<int> pipeline_parallel_size{};  ///< Stages, each with a run of the layers.
  std::optional<int> data_parallel_size{};      ///< Copies of the model, each with its requests.
  /// Whether ranks that share a layer take whole experts, and not a part of each. As in vLLM,
  /// the data-parallel copies then share one set of experts, and copy only attention.
  bool enable_expert_parallel = false;
  /// Whether the data-parallel size copies only attention, dividing the tensor-parallel ranks and
  /// so the cache.
  bool enable_dp_attention = false;
  Goal optimize_for = Goal::kLatency;  ///< When the engine chooses.

  std::optional<int> threads{};  ///< CPU threads a rank; by default its share of the host's cores.

  /// The longest prompt and answer together; by default the model's limit, or what memory holds.
  std::optional<int> max_model_len{};
  int max_num_seqs = 256;  ///< Requests that run at once in each replica. Others wait their turn.
  std::optional<int> max_num_batched_tokens{};  ///< In one step: 512 on the CPU, 2048 on a GPU.
  double gpu_memory_utilization = 0.9;
  std::optional<std::uint64_t> memory_limit{};  ///< Bytes that one rank may use on its device.

  /// Whether a prompt reuses the cache of earlier requests that began with the same tokens.
  bool enable_prefix_caching = true;
  /// Whether a GPU launches each kernel of a decode step itself, in place of one CUDA graph.
  bool enforce_eager = false;
  /// Whether a step also checks guessed tokens, so that several may share it. The text is the same.
  Speculation speculate = Speculation::kNone;

  /// How long a rank may be silent, or make no progress with work to do, before the engine fails.
  double stall_timeout_seconds = 30;

  /// These are called from the engine's threads, one call at a time. With no `on_log`, warnings go
  /// to stderr.
  std::function<void(LogLevel, std::string_view)> on_log{};
  std::function<void(const Progress&)> on_progress{};
  /// Called once if a rank or a device fails, even while no call is waiting that could throw it.
  std::function<void(const Error&)> on_fault{};

  /// "int4", "int8" or "fp8" quantises a 16-bit model while it loads. A quantised one needs none.
  std::string quantization{};

  /// A request as long as those to come, for which the engine chooses its layout. Only rank 0's is
  /// read. Without a valid one, the engine assumes 128 tokens in and 256 out.
  std::optional<Request> typical_request{};

  /// For Speculation::kDraftModel: a folder or a hub id, and as `revision` and `quantization`.
  std::string draft_model{};
  std::string draft_revision{};
  std::string draft_quantization{};
  std::optional<int> num_speculative_tokens{};  ///< The most drafts for a request; at most 7 count.
  /// Whether their number follows what they gain and cost. Otherwise it is always the most.
  bool adaptive_speculation = true;

  WireDtype wire_dtype = WireDtype::kAuto;
  KvCacheDtype kv_cache_dtype = KvCacheDtype::kAuto;

  std::string download_dir{};  ///< In place of the Hugging Face cache.
  std::string hf_overrides{};  ///< A JSON object whose keys replace those of config.json.

  // Only rank 0 reads the rest.
  std::string tokenizer{};      ///< A folder or a hub id, in place of the model's own.
  std::string chat_template{};  ///< A Jinja file, or the template itself.
  /// A JSON object of template variables, for requests that do not set them.
  std::string default_chat_template_kwargs{};
  /// Where sampling defaults come from: "auto" for the model's generation_config.json, a folder
  /// that has one, or "vllm" for none.
  std::string generation_config = "auto";
  std::string override_generation_config{};  ///< A JSON object whose keys replace that file's.
  /// Makes the seeds of requests that have none follow from their order.
  std::optional<std::uint64_t> seed{};
};

}  // namespace tandem
