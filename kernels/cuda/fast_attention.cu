#include <algorithm>
#include <cstdint>
#include <numbers>

#include "kernels/cuda/decode_attention.cuh"
#include "kernels/cuda/fast_attention.hpp"
#include "kernels/cuda/prefill_attention.cuh"

namespace tandem::cuda {
namespace {

template <typename T, int kDim>
constexpr size_t kPrefillShared = sizeof(prefill::Shared<T, kDim>);
template <typename T, int kDim>
constexpr size_t kDecodeShared = decode::kWarps * sizeof(decode::WarpShared<T, kDim>);

template <typename T, int kDim>
cudaError_t allow_shared_memory() {
  static_assert(std::max(kPrefillShared<T, kDim>, kDecodeShared<T, kDim>) <= kSharedLimit);
  constexpr cudaFuncAttribute kLimit = cudaFuncAttributeMaxDynamicSharedMemorySize;
  const cudaError_t status =
      cudaFuncSetAttribute(prefill::attention_kernel<T, kDim>, kLimit, kPrefillShared<T, kDim>);
  if (status != cudaSuccess) return status;
  return cudaFuncSetAttribute(decode::split_kernel<T, kDim>, kLimit, kDecodeShared<T, kDim>);
}

template <typename T, int kDim>
cudaError_t attend_prefills(cudaStream_t stream, const AttentionArguments<T>& arguments,
                            int largest_group, Multiprocessors sms) {
  using Shared = prefill::Shared<T, kDim>;
  constexpr size_t kStageBytes = sizeof(Shared::stages) / Shared::kStages;
  const int stages = sms.stages_for(kStageBytes, sizeof(Shared::queries), Shared::kStages);
  const Batch& batch = arguments.batch;
  const int tiles = prefill::Tile<kDim>::count_in(batch, largest_group);
  const LaunchShape shape{dim3(arguments.cache.kv_heads, tiles), dim3(prefill::kThreads),
                          sizeof(Shared::queries) + stages * kStageBytes};
  return launch(prefill::attention_kernel<T, kDim>, shape, stream, arguments, stages);
}

template <typename T, int kDim>
cudaError_t attend_decodes(cudaStream_t stream, const AttentionArguments<T>& arguments,
                           int largest_group, void* memory, Multiprocessors sms) {
  using Shared = decode::WarpShared<T, kDim>;
  const int stages = sms.stages_for(decode::kWarps * sizeof(PageTile<T, kDim>), 0, Shared::kStages);
  const Batch& batch = arguments.batch;
  const int kv_heads = arguments.cache.kv_heads;
  const int target = std::max(kBlocksPerSm * sms.count / kv_heads, 1);
  const auto workspace = decode::workspace_in<kDim>(
      memory, partials_bytes(sizeof(PartialRow<kDim>), sms.count), kv_heads, largest_group);

  const LaunchShape split{dim3(decode::most_splits(batch, largest_group, target), kv_heads),
                          dim3(decode::kThreads), decode::kWarps * Shared::bytes_with(stages)};
  const cudaError_t status =
      launch(decode::split_kernel<T, kDim>, split, stream, arguments, stages, target, workspace);
  if (status != cudaSuccess || target == 1) return status;
  return decode::merge(stream, batch, arguments.first_query, workspace, arguments.out);
}

template <typename T, int kDim>
cudaError_t attend_all(cudaStream_t stream, const AttentionArguments<T>& arguments,
                       int largest_group, void* workspace, Multiprocessors sms) {
  if (may_have_prefills(arguments.batch)) {
    const cudaError_t status = attend_prefills<T, kDim>(stream, arguments, largest_group, sms);
    if (status != cudaSuccess || !may_have_splits(arguments.batch)) return status;
  }
  return attend_decodes<T, kDim>(stream, arguments, largest_group, workspace, sms);
}

}  // namespace

bool fast_attention_serves(TensorView queries, const KvCache& cache, TensorView out) {
  return (cache.head_dim == 64 || cache.head_dim == 128 || cache.head_dim == 256) &&
         suits_activations(cache, out.type) && queries.type == out.type &&
         starts_a_run(cache.data) && is_aligned(queries) && is_aligned(out);
}

cudaError_t prepare_fast_attention() {
  for (const auto allow :
       {allow_shared_memory<__nv_bfloat16, 64>, allow_shared_memory<__nv_bfloat16, 128>,
        allow_shared_memory<__half, 64>, allow_shared_memory<__half, 128>,
        allow_shared_memory<__nv_bfloat16, 256>, allow_shared_memory<__half, 256>}) {
    if (const cudaError_t status = allow(); status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

cudaError_t fast_attend(cudaStream_t stream, const Batch& batch, TensorView queries,
                        const HeadGroups& groups, const KvCache& cache, float scale, TensorView out,
                        void* workspace, Multiprocessors sms) {
  if (out.empty()) return cudaSuccess;
  if (!fast_attention_serves(queries, cache, out)) return cudaErrorInvalidValue;
  return with_activation_type(out.type, [&](auto value) {
    using T = decltype(value);
    const AttentionArguments<T> arguments{batch,
                                          Rows<const T>(queries),
                                          groups.first_query,
                                          KvPages<T>(cache),
                                          scale * std::numbers::log2e_v<float>,
                                          Rows<T>(out)};
    const auto run = cache.head_dim == 64    ? attend_all<T, 64>
                     : cache.head_dim == 128 ? attend_all<T, 128>
                                             : attend_all<T, 256>;
    return run(stream, arguments, groups.largest, workspace, sms);
  });
}

}  // namespace tandem::cuda
