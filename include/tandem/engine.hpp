#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tandem/error.hpp"
#include "tandem/export.hpp"
#include "tandem/generation.hpp"
#include "tandem/options.hpp"
#include "tandem/request.hpp"

namespace tandem {

/// The ranks that an engine runs on. tandem/mpi.hpp makes one.
class Transport;

/// What the engine settled on when it started.
struct EngineInfo {
  std::string device{};  ///< "cpu" or "cuda".
  std::string dtype{};
  int tensor_parallel_size = 1;
  int pipeline_parallel_size = 1;
  int data_parallel_size = 1;
  bool expert_parallel = false;
  bool dp_attention = false;
  int max_model_len = 0;
  int vocab_size = 0;
  // Known on rank 0 only.
  bool has_tokenizer = false;   ///< Without one, prompts are token ids and tokens have no text.
  std::string chat_template{};  ///< Its source, which shows how the model writes tool calls.
  bool has_chat_template = false;
  std::string folder{};  ///< That holds the model's files: for a hub id, its snapshot in the cache.
  std::string quantized_on_load{};  ///< The `quantization` option, if it changed the weights.
  /// The tokenizer's "bos_token", "eos_token" and the like. On rank 0 only.
  std::map<std::string, std::string> special_tokens{};
};

/// The engine's state after its latest step, and its totals since it started.
struct EngineMetrics {
  int running_requests = 0;
  int waiting_requests = 0;
  /// The share of the cache, 0 to 1, that requests hold. Prefixes kept for reuse count as free.
  double kv_cache_usage = 0;

  std::uint64_t steps = 0;
  std::uint64_t prompt_tokens = 0;         ///< Of requests that have started, cached ones included.
  std::uint64_t cached_prompt_tokens = 0;  ///< Of those, the ones found in the prefix cache.
  std::uint64_t generated_tokens = 0;
  std::uint64_t preemptions = 0;
  std::uint64_t draft_tokens = 0;
  std::uint64_t accepted_draft_tokens = 0;
  std::uint64_t graph_replays = 0;  ///< Steps that ran as one CUDA graph.

  /// Rank 0's time in steps. A GPU measures it with its own clock.
  double compute_seconds = 0;
  double network_seconds = 0;
  double waiting_seconds = 0;  ///< For a rank that was slower to compute its part.
};

struct RankStats {
  int rank = 0;
  std::string host{};
  std::string device_id{};  ///< "cpu", or the GPU's UUID.
  int threads = 0;
  int cpus = 0;  ///< That the rank may run on.
  std::uint64_t weight_bytes = 0;
  std::uint64_t decode_bytes = 0;  ///< Of weights, read in each decode step.
  std::uint64_t kv_bytes = 0;      ///< The most cache that was ever in use.
  std::uint64_t peak_rss_bytes = 0;
};

/// One model, on one rank or split over several.
///
///     tandem::Engine engine({.model = "/models/Qwen2.5-7B-Instruct"});
///     for (const tandem::Token& token : engine.generate({.messages = {{"user", "Who are you?"}}}))
///       std::cout << token.text << std::flush;
///
/// With several ranks, all construct the engine; rank 0 then generates while the others `wait`.
class TANDEM_API Engine {
 public:
  /// Loads the model. If that fails on any rank, all throw the same Error.
  explicit Engine(const EngineOptions& options, std::shared_ptr<Transport> ranks = nullptr);
  /// On rank 0, ends open requests with ErrorKind::kStopped and releases the other ranks. On the
  /// others, waits for that.
  ~Engine();
  Engine(Engine&& other) noexcept;
  Engine& operator=(Engine&& other) noexcept;

  int rank() const;
  const EngineInfo& info() const;

  /// Starts a request, on rank 0, from any thread. A request that is wrong or can never fit is
  /// refused here, and harms no other.
  Generation generate(const Request& request);
  /// Asks every rank for its figures. On rank 0, from any thread.
  std::vector<RankStats> rank_stats();
  /// Returns at once. On rank 0, from any thread. Throws the engine's fault, if it has had one.
  EngineMetrics metrics() const;

  /// The prompt that `generate` would run, whatever its length. On rank 0, from any thread.
  Prompt tokenize(const Request& request) const;
  /// The same, or nothing if it has over `max_tokens`, which shows before all of it is tokenised.
  std::optional<Prompt> tokenize_within(const Request& request, std::size_t max_tokens) const;
  /// Valid UTF-8, with special tokens.
  std::string detokenize(const std::vector<TokenId>& ids) const;
  /// A token's own bytes, perhaps part of a character. Empty if it has none.
  std::string token_bytes(TokenId id) const;

  /// Fails the engine for a fault that the program has found, such as a lost host. Open requests
  /// and later calls throw `fault`. On rank 0, from any thread.
  void fail(const Error& fault);

  /// On the other ranks: serves until rank 0's engine is destroyed. Throws if the engine fails.
  void wait();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tandem
