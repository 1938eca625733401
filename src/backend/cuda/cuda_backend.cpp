#include "backend/cuda/cuda_backend.hpp"

#include <algorithm>

// Only the headers are needed, which the smallest installations of the toolkit lack.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

#include "backend/cuda/cuda_error.hpp"
#include "backend/cuda/cuda_timeline.hpp"
#include "backend/cuda/device_matrix.hpp"
#include "backend/cuda/gpu.hpp"
#include "backend/cuda/graph.hpp"
#include "backend/cuda/matmul.hpp"
#include "backend/cuda/mla.hpp"
#include "backend/cuda/queue.hpp"
#include "backend/cuda/self_check.hpp"
#include "backend/cuda/uploader.hpp"
#include "core/error.hpp"
#include "kernels/cuda/experts.hpp"
#include "kernels/cuda/fast_attention.hpp"
#include "kernels/cuda/fast_dense.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/mla.hpp"
#include "util/process.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace cuda {
namespace {

FastKernels kernels_asked_for() {
  const std::string choice = environment("TANDEM_CUDA_KERNELS").value_or("fast");
  if (choice != "fast" && choice != "plain") {
    refuse("TANDEM_CUDA_KERNELS is \"{}\"; set it to fast or plain", choice);
  }
  const bool fast = choice == "fast";
  return {.gemv = fast,
          .norm = fast,
          .attention = fast,
          .grouped = fast,
          .experts = fast,
          .delta = fast,
          .fused = fast,
          .expanded = fast};
}

/// For an integrated GPU, whose driver counts the page cache as used. The KV cache takes all that
/// it is offered at once, so the host keeps a share.
DeviceMemory memory_shared_with_host() {
  DeviceMemory memory = host_memory();
  memory.free -= std::min(memory.free, std::max<size_t>(memory.total / 8, 2048 * kMiB));
  return memory;
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(Gpu gpu, DType type)
      : gpu_(std::move(gpu)),
        type_(type),
        fast_(kernels_asked_for()),
        queue_(gpu_.index),
        timeline_(queue_),
        uploader_(queue_),
        matmul_(queue_, gpu_, fast_),
        latent_(queue_, matmul_, gpu_.sms, fast_) {}

  DeviceInfo info() const override {
    return {.kind = "cuda",
            .description = gpu_.name,
            .id = gpu_.uuid,
            .activation_type = type_,
            .asynchronous = true,
            .graphs = true};
  }

  DeviceMemory memory() const override {
    if (gpu_.integrated) return memory_shared_with_host();
    queue_.make_current();
    DeviceMemory memory;
    check(cudaMemGetInfo(&memory.free, &memory.total), "measure free memory");
    return memory;
  }

  void* native_stream() const override { return queue_.stream(); }
  Timeline* timeline() override { return &timeline_; }

#ifdef NVTX_VERSION
  void push_range(const char* name) override { nvtxRangePushA(name); }
  void pop_range() override { nvtxRangePop(); }
#endif

  void reserve(const OpLimits& limits) override {
    Mla::require_support(limits);
    if (limits.latent_dim == 0 &&
        (limits.head_dim % kHeadDimStep != 0 || limits.head_dim > kMaxHeadDim)) {
      refuse(
          "the CUDA backend does not support head size {}, only multiples of {} up to {}; pass "
          "--device cpu",
          limits.head_dim, kHeadDimStep, kMaxHeadDim);
    }
    if (limits.delta_key_dim % 16 != 0 || limits.delta_value_dim % 16 != 0) {
      refuse(
          "the CUDA backend does not support linear attention heads of {} by {}, only multiples of "
          "16; pass --device cpu",
          limits.delta_key_dim, limits.delta_value_dim);
    }
    limits_ = limits;
    workspace_.reset();
    workspace_ = queue_.allocate(reserved_bytes(limits));
    // A build that lacks this GPU's architecture should fail now, and not after loading the model.
    zero(TensorView::dense(workspace_.get(), DType::kFloat32, 1, 1));
    matmul_.prepare({workspace_.get(), reserved_bytes(limits)});
    if (limits.latent_dim > 0) latent_.prepare(limits, type_, workspace_.get());
    if (fast_.attention) {
      check(prepare_fast_attention(), "set up attention", "set TANDEM_CUDA_KERNELS=plain");
    }
  }

  size_t reserved_bytes(const OpLimits& limits) const override {
    return cuda::reserved_bytes(limits, gpu_.sms.count);
  }

  std::vector<std::string> check_kernels() override {
    return check_fast_kernels(*this, fast_, limits_, workspace_.get());
  }

  std::unique_ptr<Graph> capture(const std::function<void()>& enqueue) override {
    return capture_graph(queue_, timeline_, enqueue);
  }

  Buffer allocate(size_t bytes) override { return queue_.allocate(bytes); }
  Buffer allocate_staging(size_t bytes) override { return queue_.allocate_pinned(bytes); }
  DType matrix_type(DType stored) const override {
    return WeightFormat(stored).held_as(type_).type;
  }

  std::unique_ptr<Matrix> create_matrix(const MatrixFormat& format) override {
    return make_device_matrix(queue_, format, matrix_type(format.weight.type));
  }

  void write_rows(Matrix& matrix, int64_t first_row, TensorView host_rows) override {
    const TensorView rows = stack_of(matrix).view();
    uploader_.write(rows.row(first_row), rows.type, host_rows);
  }

  void write_groups(Matrix& matrix, int64_t first_row, const QuantizedRows& host_rows) override {
    upload_groups(uploader_, matrix, first_row, host_rows);
  }

  void write_scales(Matrix& matrix, const float* host_scales) override {
    write(stack_of(matrix).scales, host_scales, matrix.scale_count() * sizeof(float));
  }

  void write(void* device, const void* host, size_t bytes) override {
    uploader_.write(device, host, bytes);
  }

  void upload(void* device, const void* staging, size_t bytes) override {
    if (bytes == 0) return;
    check(cudaMemcpyAsync(device, staging, bytes, cudaMemcpyHostToDevice, queue_.stream()),
          "copy to the GPU");
  }

  void download(void* staging, const void* device, size_t bytes) override {
    if (bytes == 0) return;
    check(cudaMemcpyAsync(staging, device, bytes, cudaMemcpyDeviceToHost, queue_.stream()),
          "copy from the GPU");
  }

  void copy(TensorView from, TensorView to) override {
    check(copy_rows(queue_.stream(), from, nullptr, to), "run a copy");
  }

  void zero(TensorView view) override {
    check(fill_rows(queue_.stream(), nullptr, view), "run a kernel");
  }

  Fence fence() override { return queue_.fence(); }
  bool reached(Fence fence) override { return queue_.reached(fence); }

  void embed(const Batch& batch, const SamplerState& state, const Matrix& table, int64_t first_id,
             TensorView partial) override {
    check(cuda::embed(queue_.stream(), batch, state, stack_of(table), type_, first_id, partial),
          "run embed");
  }

  void linear(TensorView activation, const Matrix& weight, const float* bias,
              TensorView partial) override {
    matmul_.linear(activation, weight, bias, partial);
  }

  void gated_linear(TensorView activation, const Matrix& weight, const float* bias,
                    TensorView scratch, TensorView out) override {
    matmul_.gated_linear(activation, weight, bias, scratch, out);
  }

  void per_head_linear(TensorView input, const Matrix& weights, TensorView out) override {
    matmul_.per_head_linear(input, weights, out);
  }

  void route(const Batch& batch, TensorView logits, const Router& router,
             ExpertChoice* choices) override {
    check(cuda::route(queue_.stream(), {batch, logits, router, choices}), "run route");
  }

  void add_experts(TensorView activation, const ExpertChoice* choices, int32_t chosen,
                   const Experts& experts, TensorView partial) override {
    matmul_.add_experts(activation, choices, chosen, experts, partial);
  }

  void mix_experts(const Batch& batch, TensorView activation, const Routing& routing,
                   const Experts& experts, const SharedExpert* shared,
                   TensorView partial) override {
    if (matmul_.try_mix_experts(batch, activation, routing, experts, shared, partial)) return;
    Backend::mix_experts(batch, activation, routing, experts, shared, partial);
  }

  void normed_linear(TensorView activation, const float* norm_weight, float epsilon,
                     const Matrix& weight, TensorView out) override {
    if (matmul_.try_normed_linear(activation, norm_weight, epsilon, weight, out)) return;
    Backend::normed_linear(activation, norm_weight, epsilon, weight, out);
  }

  void add_and_norm(Addends partial, const float* bias, TensorView residual, const float* weight,
                    float epsilon, TensorView activation) override {
    const bool fast = fast_.norm && fast_norm_serves(partial, bias, residual, weight, activation);
    const auto run = fast ? fast_add_and_norm : cuda::add_and_norm;
    check(run(queue_.stream(), partial, bias, residual, weight, epsilon, activation),
          "run add_and_norm");
  }

  void rotate_and_store(const Batch& batch, TensorView qkv, const Rotation& rotation,
                        const KvCache& cache) override {
    check(cuda::rotate_and_store(queue_.stream(), batch, qkv, rotation, cache),
          "run rotate_and_store");
  }

  void attend(const Batch& batch, TensorView queries, const HeadGroups& groups,
              const KvCache& cache, float scale, TensorView out) override {
    if (out.empty()) return;
    cudaStream_t stream = queue_.stream();
    check(fast_.attention && fast_attention_serves(queries, cache, out)
              ? fast_attend(stream, batch, queries, groups, cache, scale, out, workspace_.get(),
                            gpu_.sms)
              : cuda::attend(stream, batch, queries, groups, cache, scale, out),
          "run attend");
  }

  void norm(TensorView activation, const float* weight, float epsilon) override {
    check(rms_norm(queue_.stream(), activation, weight, epsilon), "run norm");
  }

  void rotate_and_store_latent(const Batch& batch, TensorView queries, int32_t heads,
                               TensorView keys, const MlaRotation& rotation,
                               const KvCache& cache) override {
    check(cuda::rotate_and_store_latent(queue_.stream(),
                                        {batch, queries, heads, keys, rotation, cache}),
          "run rotate_and_store_latent");
  }

  void attend_absorbed(const Batch& batch, TensorView absorbed, TensorView queries,
                       const KvCache& cache, float scale, TensorView out) override {
    latent_.attend_absorbed(batch, absorbed, queries, cache, scale, out);
  }

  void attend_mla(const Batch& batch, TensorView queries, const MlaWeights& weights,
                  const KvCache& cache, float scale, TensorView scratch, TensorView out) override {
    latent_.attend(nullptr, batch, queries, weights, cache, scale, scratch, out);
  }

  void store_and_attend_mla(const Batch& batch, TensorView queries, TensorView keys,
                            const MlaRotation& rotation, const MlaWeights& weights,
                            const KvCache& cache, float scale, TensorView scratch,
                            TensorView out) override {
    const LatentStore store{batch, queries,  static_cast<int>(weights.keys.count),
                            keys,  rotation, cache};
    latent_.attend(&store, batch, queries, weights, cache, scale, scratch, out);
  }

  void rotate_and_store_index(const Batch& batch, TensorView queries, TensorView keys,
                              const Indexer& indexer) override {
    check(cuda::rotate_and_store_index(queue_.stream(), batch, queries, keys, indexer),
          "run rotate_and_store_index");
  }

  void attend_sparse(const Batch& batch, const IndexQueries& index, const Indexer& indexer,
                     TensorView absorbed, TensorView queries, const KvCache& cache, float scale,
                     TensorView out) override {
    latent_.attend_sparse(batch, index, indexer, absorbed, queries, cache, scale, out);
  }

  void delta_rule(const Batch& batch, TensorView qkvz, TensorView ba, const DeltaWeights& weights,
                  const RecurrentCache& cache, TensorView scratch, TensorView out) override {
    check(cuda::delta_rule(queue_.stream(), batch, qkvz, ba, weights, cache, scratch, out,
                           fast_.delta),
          "run delta_rule");
  }

  void gate(TensorView values, TensorView gates) override {
    check(cuda::gate(queue_.stream(), values, gates), "run gate");
  }

  void swiglu(TensorView gate, TensorView up, TensorView out) override {
    check(cuda::swiglu(queue_.stream(), gate, up, out), "run swiglu");
  }

  void gather_rows(TensorView from, const int32_t* rows, TensorView to) override {
    check(copy_rows(queue_.stream(), from, rows, to), "run gather_rows");
  }

  void record_history(const Batch& batch, const SamplerState& state) override {
    check(cuda::record_history(queue_.stream(), batch, state), "run record_history");
  }

  void propose(const Batch& batch, const SamplerState& state, TensorView logits, int64_t first_id,
               TensorView scores, Proposal* proposals) override {
    check(cuda::propose(queue_.stream(), batch, state, logits, first_id, scores, proposals,
                        workspace_.get()),
          "run propose");
  }

  void weigh(const Batch& batch, const Proposal* proposals, int shards, TensorView scores,
             Masses* masses) override {
    check(cuda::weigh(queue_.stream(), batch, proposals, shards, scores, masses), "run weigh");
  }

  void decide(const Batch& batch, const SamplerState& state, const Proposal* proposals,
              const Masses* masses, int shards, SampledToken* tokens) override {
    check(cuda::decide(queue_.stream(), batch, state, proposals, masses, shards, tokens),
          "run decide");
  }

  void anchor_sequences(const Batch& batch, const SamplerState& state) override {
    check(cuda::anchor_sequences(queue_.stream(), batch, state), "run anchor_sequences");
  }

  void load_tokens(const Batch& batch, const SamplerState& state) override {
    check(cuda::load_tokens(queue_.stream(), batch, state), "run load_tokens");
  }

  void keep_tokens(const Batch& batch, const SamplerState& state,
                   const SampledToken* tokens) override {
    check(cuda::keep_tokens(queue_.stream(), batch, state, tokens), "run keep_tokens");
  }

  void draft_ngrams(const Batch& batch, const SamplerState& state) override {
    check(cuda::draft_ngrams(queue_.stream(), batch, state), "run draft_ngrams");
  }

 private:
  Gpu gpu_;
  DType type_;
  FastKernels fast_;
  OpLimits limits_;
  Queue queue_;
  CudaTimeline timeline_;
  Uploader uploader_;
  Matmul matmul_;
  Mla latent_;
  Buffer workspace_;  // of one op at a time
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(int local_rank, DType type) {
  if (type == DType::kFloat32) {
    refuse("float32 runs only on the CPU; pass --dtype bfloat16 or float16, or --device cpu");
  }
  return std::make_unique<cuda::CudaBackend>(cuda::choose_gpu(local_rank), type);
}

}  // namespace tandem
