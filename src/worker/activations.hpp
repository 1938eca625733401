#pragma once

#include <algorithm>

#include "core/arena.hpp"
#include "layers/pass.hpp"
#include "parallel/shape.hpp"
#include "worker/batch_arrays.hpp"

namespace tandem {

/// The memory of a model's forward pass, but for its residual.
struct Activations {
  /// `arena` is device memory.
  Activations(Arena& arena, const ModelShape& model, int64_t rows, int64_t scratch_cols,
              DType activation, DType partial_type)
      : partial(arena.take(partial_type, rows, model.hidden)),
        normed(arena.take(activation, rows, model.hidden)),
        scratch(arena.take(activation, rows, std::max(scratch_cols, model.hidden))),
        router_logits(arena.take(DType::kFloat32, rows, model.experts.count)),
        choices(arena.take<ExpertChoice>(rows * model.experts.chosen)) {}

  /// Over the rows from `first_row` on. What lasts only for a sublayer shares its memory with
  /// another micro-batch.
  Pass pass(Backend& backend, Communicator& group, const DpMember& self, const PlacedBatch& placed,
            const SamplerState& sampler, TensorView residual, int64_t first_row = 0) const {
    const Range rows{first_row, first_row + placed.batch.row_count};
    return {.backend = backend,
            .group = group,
            .batch = placed.batch,
            .dp_group = placed.dp_group,
            .sampler = sampler,
            .residual = residual.slice_rows(rows),
            .partial = partial.slice_rows(rows),
            .normed = normed.slice_rows(rows),
            .scratch = scratch.first_rows(rows.size()),
            .router_logits = router_logits.first_rows(rows.size()),
            .choices = choices,
            .shares = {group, self, placed.dp_rows}};
  }

  TensorView partial;
  TensorView normed;
  TensorView scratch;
  TensorView router_logits;
  ExpertChoice* choices;
};

/// Readies a batch under speculation, and its DP group's copy.
inline void complete_batch(Backend& backend, const PlacedBatch& placed, const SamplerState& state) {
  backend.anchor_sequences(placed.batch, state);
  if (placed.dp_group.batch.sequences != placed.batch.sequences) {
    backend.anchor_sequences(placed.dp_group.batch, state);
  }
  backend.load_tokens(placed.batch, state);
}

}  // namespace tandem
