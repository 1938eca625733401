#include "worker/workspace.hpp"

namespace tandem {

Workspace::Workspace(Arena& arena, const WorkerShape& shape, const SchedulerLimits& limits)
    : link(arena, shape.layout, shape.rank, max_rows(limits), shape.model.hidden),
      activations(arena, shape.model, max_rows(limits), shape.scratch_cols, shape.types.activation,
                  shape.layout.parallelism.tensor > 1 ? shape.types.activation : DType::kFloat32),
      sampler(arena, vocab_shards(shape.layout, shape.rank), shape.layout.coords[shape.rank].member,
              max_logit_rows(limits), max_rows(limits), max_masks(limits)),
      state(take_sampler_state(arena, limits, shape.model.vocab)) {
  const DType activation = shape.types.activation;
  const int members = shape.layout.parallelism.tensor;
  const bool gpu = activation != DType::kFloat32;
  if (gpu && (members == 2 || (members > 2 && shape.types.int8_wire))) {
    const size_t bytes = exchange_bytes(max_rows(limits), shape.model.hidden, members);
    exchange = {arena.take<std::byte>(bytes), bytes};
  }
  const int64_t rows = limits.step_tokens;
  const size_t sequences = std::min(limits.sequences, limits.step_tokens);
  if (const ModelShape* draft = shape.draft_model) {
    draft_model.emplace(DraftModel{
        Activations(arena, *draft, rows, shape.draft_scratch_cols, activation, DType::kFloat32),
        arena.take(DType::kFloat32, rows, draft->hidden),
        ShardedSampler(arena, {{0, std::min(draft->vocab, shape.model.vocab)}}, 0, sequences,
                       sequences)});
    draft_head_input = arena.take(activation, static_cast<int64_t>(sequences), draft->hidden);
  }
  if (limits.drafts.source == Speculation::kDraftModel) {
    gathered_drafts = arena.take<DraftSlot>(size_t{1} * members * limits.sequences);
  } else if (limits.drafts.source == Speculation::kMtp) {
    draft_head_input = arena.take(activation, max_slots(limits), shape.model.hidden);
  }
  batch = arena.take<std::byte>(BatchWriter::device_bytes(limits));
}

size_t Workspace::bytes(const WorkerShape& shape, const SchedulerLimits& limits) {
  Arena measure;
  const Workspace unplaced(measure, shape, limits);
  return measure.used();
}

TensorView Workspace::lm_head_input(int64_t logit_rows) const {
  const TensorView& scratch = activations.scratch;
  return TensorView::dense(scratch.data, scratch.type, logit_rows, activations.normed.cols);
}

}  // namespace tandem
