#include <algorithm>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include "kernels/cuda/decode_attention.cuh"
#include "kernels/cuda/fast_attention.hpp"
#include "kernels/cuda/prefill_attention.cuh"

namespace tandem::cuda {
namespace {

template <typename T, int kDim>
constexpr size_t kPrefillShared = sizeof(prefill::Shared<T, kDim>);
template <typename T, int kDim>
constexpr size_t kDecodeShared = decode::kWarps * sizeof(decode::WarpShared<T, kDim>);

/// Splits times bands are at most the blocks aimed at, and a band has at most 16 heads.
template <int kDim>
size_t partials_bytes(int64_t query_heads, int sm_count) {
  return sizeof(PartialRow<kDim>) * std::min<int64_t>(query_heads, kSquare) *
         decode::partials_for(decode::kBlocksPerSm * sm_count);
}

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
                            int largest_group) {
  const Batch& batch = arguments.batch;
  const int tiles = prefill::Tile::count_in(batch, largest_group);
  const LaunchShape shape{dim3(arguments.cache.kv_heads, tiles), dim3(prefill::kThreads),
                          kPrefillShared<T, kDim>};
  return launch(prefill::attention_kernel<T, kDim>, shape, stream, arguments);
}

template <typename T, int kDim>
cudaError_t attend_decodes(cudaStream_t stream, const AttentionArguments<T>& arguments,
                           int largest_group, int query_heads, void* memory, int sm_count) {
  const Batch& batch = arguments.batch;
  const auto bands = static_cast<int>(ceil_div(largest_group, kSquare));
  const int blocks_per_split = arguments.cache.kv_heads * bands;
  const int target = std::max(decode::kBlocksPerSm * sm_count / blocks_per_split, 1);
  void* splits = static_cast<std::byte*>(memory) + partials_bytes<kDim>(query_heads, sm_count);
  const decode::Workspace<kDim> workspace{static_cast<PartialRow<kDim>*>(memory),
                                          static_cast<decode::Splits*>(splits), query_heads};

  const LaunchShape split{dim3(blocks_per_split, decode::most_splits(batch.sequence_count, target)),
                          dim3(decode::kThreads), kDecodeShared<T, kDim>};
  const cudaError_t status =
      launch(decode::split_kernel<T, kDim>, split, stream, arguments, bands, target, workspace);
  if (status != cudaSuccess || target == 1) return status;
  const LaunchShape merge{dim3(batch.sequence_count, query_heads), dim3(decode::kMergeThreads)};
  return launch(decode::merge_kernel<T, kDim>, merge, stream, batch.sequences, workspace,
                arguments.out);
}

template <typename T, int kDim>
cudaError_t attend_all(cudaStream_t stream, const AttentionArguments<T>& arguments,
                       int largest_group, int64_t cols, void* workspace, int sm_count) {
  const Batch& batch = arguments.batch;
  if (batch.row_count > batch.sequence_count) {
    const cudaError_t status = attend_prefills<T, kDim>(stream, arguments, largest_group);
    if (status != cudaSuccess || batch.sequence_count == 1) return status;
  }
  return attend_decodes<T, kDim>(stream, arguments, largest_group, static_cast<int>(cols / kDim),
                                 workspace, sm_count);
}

}  // namespace

bool fast_attention_serves(TensorView queries, const KvCache& cache, TensorView out) {
  return (cache.head_dim == 64 || cache.head_dim == 128) && cache.type != DType::kFloat32 &&
         queries.type == cache.type && out.type == cache.type && starts_a_run(cache.data) &&
         is_aligned(queries) && is_aligned(out);
}

size_t fast_attention_workspace_bytes(int64_t max_rows, int64_t query_heads, int64_t head_dim,
                                      int sm_count) {
  const auto partials = head_dim <= 64 ? partials_bytes<64> : partials_bytes<128>;
  return partials(query_heads, sm_count) + max_rows * sizeof(decode::Splits);
}

cudaError_t prepare_fast_attention() {
  for (const auto allow :
       {allow_shared_memory<__nv_bfloat16, 64>, allow_shared_memory<__nv_bfloat16, 128>,
        allow_shared_memory<__half, 64>, allow_shared_memory<__half, 128>}) {
    if (const cudaError_t status = allow(); status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

cudaError_t fast_attend(cudaStream_t stream, const Batch& batch, TensorView queries,
                        const HeadGroups& groups, const KvCache& cache, float scale, TensorView out,
                        void* workspace, int sm_count) {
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
    const auto run = cache.head_dim == 64 ? attend_all<T, 64> : attend_all<T, 128>;
    return run(stream, arguments, groups.largest, out.cols, workspace, sm_count);
  });
}

}  // namespace tandem::cuda
