#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/timeline.hpp"
#include "core/batch.hpp"
#include "core/quantized_rows.hpp"
#include "core/tensor_view.hpp"
#include "core/weight_format.hpp"
#include "kernels/common/delta_rule.hpp"
#include "kernels/common/op_arguments.hpp"
#include "util/host_limits.hpp"

namespace tandem {

/// Owned memory, aligned to 256 bytes. It must not outlive its backend.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

/// A stack of weights of one shape and type: one, or one for each head or expert.
struct MatrixFormat {
  int64_t rows = 0;
  int64_t cols = 0;
  WeightFormat weight;
  int64_t count = 1;  // in the stack; it may be 0

  int64_t scale_count() const { return count * weight.scale_count(rows, cols); }
};

/// Weights packed as their backend likes. They must not outlive the backend.
struct Matrix : MatrixFormat {
  virtual ~Matrix() = default;

  size_t bytes = 0;  // on the device, scales included
};

/// This rank's experts of one layer, or its columns of them.
struct Experts {
  const Matrix& gate_up;  // [experts, 2 × width, hidden], gate rows first; the width may be 0
  const Matrix& down;     // [experts, hidden, width]
  int32_t first;          // the number that the router gives the first of them
};

/// This rank's columns of an expert that every row takes, with a weight of 1.
struct SharedExpert {
  const Matrix& gate_up;
  const Matrix& down;
  // Activations, as `gated_linear` takes them.
  TensorView scratch;
  TensorView gated;
};

/// The arguments of Backend::route.
struct Routing {
  TensorView logits;
  Router router;
  ExpertChoice* choices;
};

/// The halves of MLA's up projection, for this rank's heads.
struct MlaWeights {
  const Matrix& keys;    // [heads, latent, plain]: transposed, to take a query into the latent
  const Matrix& values;  // [heads, value, latent]
};

/// The rows' part in sparse attention, as activations.
struct IndexQueries {
  TensorView heads;    // [Indexer::heads × its keys' head_dim]
  TensorView weights;  // [Indexer::heads]
};

/// Recorded work, with its arguments frozen. It must not outlive the backend, or a group or memory
/// that it uses. Destroying it does not wait for a replay.
struct Graph {
  virtual ~Graph() = default;

  /// Enqueues the work again, on what device memory then holds.
  virtual void replay() = 0;
};

struct DeviceInfo {
  std::string kind;         // "cpu" or "cuda"
  std::string description;  // such as "NVIDIA H100" or "AVX2, 8 threads"
  std::string id;           // the same for the ranks of one host that share this device's memory
  DType activation_type;
  bool asynchronous;    // whether work may still be running when a call returns
  bool graphs = false;  // whether it has `capture`, and its ops take padding sequences
};

/// The largest arguments that ops will be given.
struct OpLimits {
  int64_t rows = 0;
  int64_t linear_inputs = 0;  // columns of a Matrix
  int64_t head_dim = 0;
  int64_t vocab_size = 0;
  int64_t query_heads = 0;
  int64_t latent_dim = 0;        // as in KvCache; `head_dim` is then the cache's too
  int64_t quantized_values = 0;  // in one weight of any quantised Matrix
  // Of add_experts.
  int64_t experts = 0;  // on this rank
  int64_t chosen_experts = 0;
  int64_t expert_width = 0;
  int64_t hidden = 0;
  // Of delta_rule.
  int64_t delta_key_dim = 0;
  int64_t delta_value_dim = 0;
  // Of attend_sparse.
  int64_t index_dim = 0;
  int64_t index_top = 0;
  int64_t index_context = 0;
  uint32_t grouped_types = 0;  // the `bit_of` each grouped Matrix's type
  // Of a head of attend_mla.
  int64_t plain_dim = 0;
  int64_t value_dim = 0;
  bool float8_cache = false;

  static constexpr uint32_t bit_of(DType type) { return 1U << static_cast<int>(type); }
  bool operator==(const OpLimits&) const = default;

  /// Limits whose scratch memory serves two models.
  OpLimits covering(OpLimits other) const {
    using L = OpLimits;
    for (const auto most :
         {&L::rows, &L::linear_inputs, &L::head_dim, &L::vocab_size, &L::query_heads,
          &L::latent_dim, &L::quantized_values, &L::experts, &L::chosen_experts, &L::expert_width,
          &L::hidden, &L::delta_key_dim, &L::delta_value_dim, &L::index_dim, &L::index_top,
          &L::index_context, &L::plain_dim, &L::value_dim}) {
      other.*most = std::max(other.*most, this->*most);
    }
    other.grouped_types |= grouped_types;
    other.float8_cache |= float8_cache;
    return other;
  }
};

/// A point in a backend's queue of work.
using Fence = uint64_t;

/// One device. All calls come from one thread and take effect in order.
///
/// Ops and transfers only enqueue: they never allocate or wait. Their pointers and views are to
/// device memory; views may be strided or empty. An *activation* has `info().activation_type`;
/// a *partial* output is an activation or fp32. All sums are fp32 or exact, but a GEMM may first
/// round an operand: the CPU its input, and a GPU a dequantised weight.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual DeviceInfo info() const = 0;
  virtual DeviceMemory memory() const = 0;
  /// The cudaStream_t that collectives join; null on the CPU.
  virtual void* native_stream() const = 0;
  /// Null where the host can time the work itself.
  virtual Timeline* timeline() { return nullptr; }
  /// Name the calls between them for a profiler. See ProfilerRange.
  virtual void push_range(const char* /*name*/) {}
  virtual void pop_range() {}

  // Set-up. These may wait.

  /// Refuses shapes that the kernels cannot run, and sets scratch memory aside. Precedes any op,
  /// and replaces an earlier call.
  virtual void reserve(const OpLimits& limits) = 0;
  /// The device memory that `reserve` takes.
  virtual size_t reserved_bytes(const OpLimits& limits) const = 0;
  /// Compares fast kernels with plain ones on a small input, and stops using those that differ.
  /// Returns a warning for each.
  virtual std::vector<std::string> check_kernels() { return {}; }
  /// Records the ops and collectives that `enqueue` calls, in place of running them. They must have
  /// run once with the same shapes. Null unless `info().graphs`.
  virtual std::unique_ptr<Graph> capture(const std::function<void()>& /*enqueue*/) {
    return nullptr;
  }
  /// Uninitialised device memory. On the CPU it becomes resident only where it is touched.
  virtual Buffer allocate(size_t bytes) = 0;
  /// Host memory for `upload` and `download`.
  virtual Buffer allocate_staging(size_t bytes) = 0;
  /// The type that a matrix keeps, given the type that it has in the checkpoint. Codes stay.
  virtual DType matrix_type(DType stored) const = 0;
  virtual std::unique_ptr<Matrix> create_matrix(const MatrixFormat& format) = 0;
  /// Fills rows of one weight of `matrix`, counted through the stack, from a host view of any
  /// alignment, which is free on return. The view holds codes if the matrix is FP8.
  virtual void write_rows(Matrix& matrix, int64_t first_row, TensorView host_rows) = 0;
  /// The same for a grouped matrix. No group of the matrix spans two of `host_rows`, whose scales
  /// its scale type holds exactly.
  virtual void write_groups(Matrix& matrix, int64_t first_row, const QuantizedRows& host_rows) = 0;
  /// Sets an FP8 matrix's scales, [count, row blocks, column blocks], from any host memory.
  virtual void write_scales(Matrix& matrix, const float* host_scales) = 0;
  /// Copies from any host memory, which is free on return.
  virtual void write(void* device, const void* host, size_t bytes) = 0;

  // Transfers. Staging memory is in use until a later fence is reached.

  virtual void upload(void* device, const void* staging, size_t bytes) = 0;
  virtual void download(void* staging, const void* device, size_t bytes) = 0;
  /// The views have one shape and type.
  virtual void copy(TensorView from, TensorView to) = 0;
  virtual void zero(TensorView view) = 0;
  virtual Fence fence() = 0;
  /// Whether all work before `fence` is done. Throws if the device has failed.
  virtual bool reached(Fence fence) = 0;

  // Ops.

  /// partial[row] = the row of `table` for that row's token. `table` begins at `first_id`, and a
  /// token outside it gives zeros. The table is never FP8.
  virtual void embed(const Batch& batch, const SamplerState& state, const Matrix& table,
                     int64_t first_id, TensorView partial) = 0;

  /// partial = activation · weightᵀ + bias. `bias` is [weight.rows] or null. With no columns in
  /// `weight`, as on a rank that holds no heads, the product is zero.
  virtual void linear(TensorView activation, const Matrix& weight, const float* bias,
                      TensorView partial) = 0;

  /// out = silu(gate) * up, where gate and up are the halves of activation · weightᵀ + bias.
  /// `scratch` [rows, weight.rows] and `out` are activations.
  virtual void gated_linear(TensorView activation, const Matrix& weight, const float* bias,
                            TensorView scratch, TensorView out) {
    linear(activation, weight, bias, scratch);
    swiglu(scratch.slice_cols({0, out.cols}), scratch.slice_cols({out.cols, 2 * out.cols}), out);
  }

  /// residual (fp32) += partial + bias; activation = RMSNorm(residual) * weight. `bias` may be
  /// null.
  virtual void add_and_norm(Addends partial, const float* bias, TensorView residual,
                            const float* weight, float epsilon, TensorView activation) = 0;

  /// Each row of the activation `qkv` holds query heads, then `cache.kv_heads` keys, then as many
  /// values. Turns the queries in place, and stores the turned keys and the values in `cache`. The
  /// keys may be overwritten.
  virtual void rotate_and_store(const Batch& batch, TensorView qkv, const Rotation& rotation,
                                const KvCache& cache) = 0;

  /// Causal attention of each row over its sequence's pages. Both views are activations.
  virtual void attend(const Batch& batch, TensorView queries, const HeadGroups& groups,
                      const KvCache& cache, float scale, TensorView out) = 0;

  /// Replaces each row of an activation with RMSNorm(row) * weight.
  virtual void norm(TensorView activation, const float* weight, float epsilon) = 0;

  /// `norm` and then `linear`, but `activation` may or may not change.
  virtual void normed_linear(TensorView activation, const float* norm_weight, float epsilon,
                             const Matrix& weight, TensorView out) {
    norm(activation, norm_weight, epsilon);
    linear(activation, weight, nullptr, out);
  }

  /// Both activations are cut into `weights.count` equal heads. Each head of `out` is the first
  /// `weights.cols` elements of that head of `input`, times that weightᵀ.
  virtual void per_head_linear(TensorView input, const Matrix& weights, TensorView out) = 0;

  /// Normalises the latent of each row of `keys` [cache.head_dim], turns its rotary part, and
  /// stores both in `cache`; `keys` may be overwritten. Turns in place the rotary part that ends
  /// each of the `heads` heads of `queries`. Both are activations.
  virtual void rotate_and_store_latent(const Batch& batch, TensorView queries, int32_t heads,
                                       TensorView keys, const MlaRotation& rotation,
                                       const KvCache& cache) = 0;

  /// Causal attention over a latent cache. A head's query is its part of `absorbed`
  /// [heads × latent], followed by the rotary part that ends its part of `queries`. `out` is
  /// [heads × latent]. All are activations.
  virtual void attend_absorbed(const Batch& batch, TensorView absorbed, TensorView queries,
                               const KvCache& cache, float scale, TensorView out) = 0;

  /// All of MLA, from turned `queries` [heads × (plain + rotary)] to `out`
  /// [heads × value]. `scratch` is [2 × heads × latent]. A backend may expand the cache instead.
  virtual void attend_mla(const Batch& batch, TensorView queries, const MlaWeights& weights,
                          const KvCache& cache, float scale, TensorView scratch, TensorView out) {
    if (out.empty()) return;
    const TensorView absorbed = scratch.slice_cols({0, scratch.cols / 2});
    const TensorView mixed = scratch.slice_cols({scratch.cols / 2, scratch.cols});
    per_head_linear(queries, weights.keys, absorbed);
    attend_absorbed(batch, absorbed, queries, cache, scale, mixed);
    per_head_linear(mixed, weights.values, out);
  }

  /// `rotate_and_store_latent` and then `attend_mla`.
  virtual void store_and_attend_mla(const Batch& batch, TensorView queries, TensorView keys,
                                    const MlaRotation& rotation, const MlaWeights& weights,
                                    const KvCache& cache, float scale, TensorView scratch,
                                    TensorView out) {
    rotate_and_store_latent(batch, queries, static_cast<int32_t>(weights.keys.count), keys,
                            rotation, cache);
    attend_mla(batch, queries, weights, cache, scale, scratch, out);
  }

  /// Turns the activation `queries` in place, and stores each row of `keys` in the indexer's cache;
  /// `keys` may be overwritten.
  virtual void rotate_and_store_index(const Batch& batch, TensorView queries, TensorView keys,
                                      const Indexer& indexer) = 0;

  /// `attend_absorbed`, over only the tokens that the indexer chooses for each row.
  virtual void attend_sparse(const Batch& batch, const IndexQueries& index, const Indexer& indexer,
                             TensorView absorbed, TensorView queries, const KvCache& cache,
                             float scale, TensorView out) = 0;

  /// All of Gated DeltaNet between its projections, on activations. A row of `qkvz` holds the
  /// convolution's channels and then z, and a row of `ba` every value head's b and then its a.
  /// `scratch` is [channels]. For each value head, with its matrix S:
  ///
  ///     q, k, v = silu(convolution), with q and k scaled to length 1, and q by 1 / sqrt(key_dim)
  ///     S *= exp(-exp(log_rate) * softplus(a + step_bias))
  ///     S += k · (sigmoid(b) * (v - Sᵀk))ᵀ
  ///     out = RMSNorm(Sᵀq) * norm * silu(z)
  ///
  /// A sequence's `start` must lie within the drafts of its last step, or just after them.
  virtual void delta_rule(const Batch& batch, TensorView qkvz, TensorView ba,
                          const DeltaWeights& weights, const RecurrentCache& cache,
                          TensorView scratch, TensorView out) = 0;

  /// values *= sigmoid(gates), both activations. `gates` has as many columns, or one.
  virtual void gate(TensorView values, TensorView gates) = 0;

  /// Fills `choices` [rows, router.chosen], best first, from fp32 `logits` [rows, experts]. A row
  /// with a NaN gets distinct, valid experts, and NaN weights.
  virtual void route(const Batch& batch, TensorView logits, const Router& router,
                     ExpertChoice* choices) = 0;

  /// partial[row] += weight * down(silu(gate(x)) * up(x)), where x is that row of `activation`, for
  /// each of its `chosen` choices that is among `experts`. It reads each expert once, and an
  /// unchosen one never. The order of a row's additions depends on no other row.
  virtual void add_experts(TensorView activation, const ExpertChoice* choices, int32_t chosen,
                           const Experts& experts, TensorView partial) = 0;

  /// `route`, and then partial = the `shared` expert, if there is one, plus `add_experts`.
  virtual void mix_experts(const Batch& batch, TensorView activation, const Routing& routing,
                           const Experts& experts, const SharedExpert* shared, TensorView partial) {
    route(batch, routing.logits, routing.router, routing.choices);
    if (shared != nullptr) {
      gated_linear(activation, shared->gate_up, nullptr, shared->scratch, shared->gated);
      linear(shared->gated, shared->down, nullptr, partial);
    } else {
      zero(partial);
    }
    add_experts(activation, routing.choices, routing.router.chosen, experts, partial);
  }

  /// out = silu(gate) * up, all activations.
  virtual void swiglu(TensorView gate, TensorView up, TensorView out) = 0;

  /// to[i] = from[rows[i]], both activations.
  virtual void gather_rows(TensorView from, const int32_t* rows, TensorView to) = 0;

  /// Adds the batch's tokens but for drafts, and those that it skipped, to the history of each
  /// penalised sequence. A stale history is cleared first.
  virtual void record_history(const Batch& batch, const SamplerState& state) = 0;

  /// Reports on fp32 `logits` [logit_count, n], which begin at `first_id`; n may be 0. `scores` is
  /// scratch of the same shape. A row that `needs_whole_row` must be given whole.
  ///
  /// The candidate is the token that wins the draw within the shard, of those that `batch.targets`
  /// allows. But if n < vocab_size, a row that `keeps_few` gets the shard's top-k by score, and one
  /// that `needs_masses` its *contenders*: the winner without filters, the winner among the tokens
  /// likelier than that, and so on up to the likeliest. Wherever the filters cut, the first
  /// contender that they keep wins. There are at most ln(n) + 1 on average.
  virtual void propose(const Batch& batch, const SamplerState& state, TensorView logits,
                       int64_t first_id, TensorView scores, Proposal* proposals) = 0;

  /// For each row that `needs_masses`: finds the contenders among `proposals` [shards,
  /// logit_count], and weighs against them the `scores` that `propose` left.
  virtual void weigh(const Batch& batch, const Proposal* proposals, int shards, TensorView scores,
                     Masses* masses) = 0;

  /// Filters and draws among the candidates of `proposals` [shards, logit_count]. `masses` has that
  /// shape too, unless there is one shard or no row needs them. Writes `tokens` [logit_count], and
  /// `last_output` for each sequence whose last row is a logit row.
  virtual void decide(const Batch& batch, const SamplerState& state, const Proposal* proposals,
                      const Masses* masses, int shards, SampledToken* tokens) = 0;

  // Speculation. With these a step can follow one with drafts before the host has read its result.

  /// Makes each anchored sequence's `start` its true position. It must run once on every copy of a
  /// batch's sequences, and before `load_tokens`.
  virtual void anchor_sequences(const Batch& batch, const SamplerState& state) = 0;

  /// Copies the batch's tokens, and those that it skipped, to their slots' texts, and replaces each
  /// kLastOutput from there. Moves the logit rows of Anchor::kVerified.
  virtual void load_tokens(const Batch& batch, const SamplerState& state) = 0;

  /// Takes the `tokens` that `decide` gave. A drafter's become drafts. The target's verify each
  /// sequence's drafts: those that were drawn, and the token after them, join its text.
  virtual void keep_tokens(const Batch& batch, const SamplerState& state,
                           const SampledToken* tokens) = 0;

  /// For each sequence whose last row is a logit row, drafts what followed the longest earlier
  /// match of the end of its text.
  virtual void draft_ngrams(const Batch& batch, const SamplerState& state) = 0;
};

/// An NVTX range, where the backend has them.
class ProfilerRange {
 public:
  ProfilerRange(Backend& backend, const char* name) : backend_(backend) {
    backend.push_range(name);
  }
  ~ProfilerRange() { backend_.pop_range(); }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;

 private:
  Backend& backend_;
};

}  // namespace tandem
