#include "backend/cuda/expanded_mla.hpp"

#include <algorithm>

#include "backend/cuda/cuda_error.hpp"
#include "backend/cuda/device_matrix.hpp"
#include "kernels/cuda/expanded_mla.hpp"

namespace tandem::cuda {

std::vector<BatchSequence> ExpandedMla::chosen_from(const Batch& batch, const MlaWeights& weights) {
  using Sizes = ExpandedMlaWorkspace;
  if (batch.host_sequences == nullptr || batch.row_count < kFewestRows ||
      weights.keys.rows != Sizes::kLatent || weights.keys.cols != Sizes::kHead ||
      weights.values.rows != Sizes::kHead) {
    return {};
  }
  std::vector<BatchSequence> chosen;
  for (const BatchSequence& sequence : std::span(batch.host_sequences, batch.sequence_count)) {
    if (sequence.rows < kFewestRows) continue;
    if (sequence.anchor != Anchor::kNone) return {};  // only the device knows its context
    chosen.push_back(sequence);
  }
  return chosen;
}

void ExpandedMla::run(std::span<const BatchSequence> sequences, const Batch& batch,
                      TensorView queries, const MlaWeights& weights, const KvCache& cache,
                      float scale, TensorView out) {
  constexpr std::string_view kAction = "run MLA in the expanded form";
  constexpr int64_t kHead = ExpandedMlaWorkspace::kHead;
  // Fewer would spend more on their partial results than on the window.
  constexpr int64_t kLeastSplitTokens = 256;
  cudaStream_t stream = queue_.stream();
  const int64_t all_heads = weights.keys.count;
  check(join_up_projection(stream, stack_of(weights.keys), stack_of(weights.values),
                           workspace_.weights),
        kAction);
  for (const BatchSequence& sequence : sequences) {
    const Range rows{sequence.first_row, sequence.first_row + sequence.rows};
    const int64_t context = sequence.start + sequence.rows;
    const int64_t window = std::min(context, workspace_.latents.rows);
    const int64_t partial_heads = workspace_.partial_rows / rows.size();
    const int64_t passes =
        ceil_div(all_heads, std::min(workspace_.expanded.rows / window, partial_heads));
    for (int64_t pass = 0; pass < passes; ++pass) {
      const Range heads{all_heads * pass / passes, all_heads * (pass + 1) / passes};
      // Few heads would leave a card idle, so blocks share each window.
      const int64_t blocks = heads.size() * ceil_div(rows.size(), kExpandedTileRows);
      const int64_t splits = std::min({int64_t{kBlocksPerSm} * sms_.count / blocks,
                                       partial_heads / heads.size(), window / kLeastSplitTokens});
      const ExpandedChunk chunk{
          .queries = queries.slice_rows(rows).slice_cols(heads.scaled(queries.cols / all_heads)),
          .out = out.slice_rows(rows).slice_cols(heads.scaled(kHead)),
          .start = sequence.start,
          .heads = static_cast<int>(heads.size()),
          .splits = std::max(static_cast<int>(splits), 1),
          .scale = scale,
          .partials = workspace_.partials};
      for (int first = 0; first < context; first += static_cast<int>(window)) {
        const TensorView latents = workspace_.latents.first_rows(std::min(window, context - first));
        const auto expanded = TensorView::dense(workspace_.expanded.data, latents.type,
                                                latents.rows, heads.size() * 2 * kHead);
        check(gather_latents(stream, cache, batch.pages + sequence.first_page, first, latents),
              kAction);
        matmul_.multiply(latents.slice_cols({0, cache.latent_dim}),
                         workspace_.weights.slice_rows(heads.scaled(2 * kHead)), expanded);
        check(attend_window(stream, chunk, first, latents, expanded, sms_), kAction);
      }
      check(merge_windows(stream, chunk), kAction);
    }
  }
}

}  // namespace tandem::cuda
