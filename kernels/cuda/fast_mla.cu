#include <algorithm>
#include <numbers>
#include <type_traits>
#include <utility>

#include "kernels/cuda/mla.hpp"
#include "kernels/cuda/mla_attention.cuh"

namespace tandem::cuda {
namespace {

template <typename T, int kCols>
constexpr size_t kPrefillShared = sizeof(latent::Shared<T, kCols, latent::kPrefillBands>);
template <typename T, int kCols>
constexpr size_t kDecodeShared = sizeof(latent::Shared<T, kCols, 1>);

/// The stages that suit the card, and the dynamic shared memory that holds them.
template <typename Shared>
std::pair<int, size_t> ring_for(Multiprocessors sms) {
  constexpr size_t kStageBytes = sizeof(Shared::stages) / Shared::kStages;
  const int stages = sms.stages_for(
      kStageBytes, sizeof(Shared::scores) + sizeof(latent::PrefillTile), Shared::kStages);
  return {stages, sizeof(Shared::scores) + stages * kStageBytes};
}

/// Calls `run` with the columns that one warp takes, as a constant.
template <typename Run>
auto with_warp_cols(int64_t latent_dim, Run run) {
  if (latent_dim <= 64) return run(std::integral_constant<int, 64 / latent::kWarps>{});
  if (latent_dim <= 128) return run(std::integral_constant<int, 128 / latent::kWarps>{});
  return run(std::integral_constant<int, kMaxLatentDim / latent::kWarps>{});
}

/// Calls `run` with a value of `type` and that constant.
template <typename Run>
cudaError_t with_instance(DType type, int64_t latent_dim, Run run) {
  return with_activation_type(type, [&](auto value) {
    return with_warp_cols(latent_dim, [&](auto cols) { return run(value, cols); });
  });
}

template <typename T, int kCols>
cudaError_t allow_shared_memory() {
  static_assert(std::max(kPrefillShared<T, kCols>, kDecodeShared<T, kCols>) <= kSharedLimit);
  constexpr cudaFuncAttribute kLimit = cudaFuncAttributeMaxDynamicSharedMemorySize;
  const cudaError_t status =
      cudaFuncSetAttribute(latent::prefill_kernel<T, kCols>, kLimit, kPrefillShared<T, kCols>);
  if (status != cudaSuccess) return status;
  return cudaFuncSetAttribute(latent::split_kernel<T, kCols>, kLimit, kDecodeShared<T, kCols>);
}

template <int kCols, typename T>
cudaError_t attend_decodes(cudaStream_t stream, const latent::Arguments<T>& arguments, void* memory,
                           Multiprocessors sms) {
  const auto [stages, shared_bytes] = ring_for<latent::Shared<T, kCols, 1>>(sms);
  const Batch& batch = arguments.batch;
  const int target = kBlocksPerSm * sms.count;
  static_assert(latent::kWarps == kMlaWarps);
  const auto workspace = decode::workspace_in<kCols>(
      memory, partials_bytes(latent::kWarps * sizeof(PartialRow<kCols>), sms.count), latent::kWarps,
      arguments.heads);

  const LaunchShape split{dim3(decode::most_splits(batch, arguments.heads, target)),
                          dim3(latent::kThreads), shared_bytes};
  const cudaError_t status =
      launch(latent::split_kernel<T, kCols>, split, stream, arguments, stages, target, workspace);
  if (status != cudaSuccess) return status;
  return decode::merge(stream, batch, nullptr, workspace, arguments.out);
}

template <int kCols, typename T>
cudaError_t attend_all(cudaStream_t stream, const latent::Arguments<T>& arguments, void* workspace,
                       Multiprocessors sms) {
  const Batch& batch = arguments.batch;
  if (may_have_prefills(batch)) {
    const auto [stages, shared_bytes] =
        ring_for<latent::Shared<T, kCols, latent::kPrefillBands>>(sms);
    const LaunchShape shape{dim3(latent::PrefillTile::count_in(batch, arguments.heads)),
                            dim3(latent::kThreads), shared_bytes};
    const cudaError_t status =
        launch(latent::prefill_kernel<T, kCols>, shape, stream, arguments, stages);
    if (status != cudaSuccess || !may_have_splits(batch)) return status;
  }
  return attend_decodes<kCols>(stream, arguments, workspace, sms);
}

}  // namespace

bool fast_mla_serves(TensorView absorbed, TensorView queries, const KvCache& cache,
                     TensorView out) {
  return has_mla_kernels(cache.latent_dim, cache.head_dim - cache.latent_dim) && !out.empty() &&
         suits_activations(cache, out.type) && starts_a_run(cache.data) && is_aligned(absorbed) &&
         is_aligned(queries) && is_aligned(out) &&
         queries.cols / (out.cols / cache.latent_dim) % 2 == 0;
}

cudaError_t prepare_fast_mla() {
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    for (const int latent_dim : {64, 128, kMaxLatentDim}) {
      const cudaError_t status = with_instance(type, latent_dim, [](auto value, auto cols) {
        return allow_shared_memory<decltype(value), decltype(cols)::value>();
      });
      if (status != cudaSuccess) return status;
    }
  }
  return cudaSuccess;
}

cudaError_t fast_attend_absorbed(cudaStream_t stream, const Batch& batch, TensorView absorbed,
                                 TensorView queries, const KvCache& cache, float scale,
                                 TensorView out, void* workspace, Multiprocessors sms,
                                 int most_rows) {
  if (out.empty()) return cudaSuccess;
  if (!fast_mla_serves(absorbed, queries, cache, out)) return cudaErrorInvalidValue;
  const auto heads = static_cast<int>(out.cols / cache.latent_dim);
  const float scale_in_log2 = scale * std::numbers::log2e_v<float>;
  return with_instance(out.type, cache.latent_dim, [&](auto value, auto cols) {
    using T = decltype(value);
    const latent::Arguments<T> arguments{batch,
                                         Rows<const T>(absorbed),
                                         Rows<const T>(queries),
                                         heads,
                                         static_cast<int>(queries.cols / heads),
                                         MlaPages<T>(cache),
                                         scale_in_log2,
                                         Rows<T>(out),
                                         most_rows};
    return attend_all<decltype(cols)::value>(stream, arguments, workspace, sms);
  });
}

}  // namespace tandem::cuda
