#include "worker/worker.hpp"

#include "base/error.hpp"

namespace tandem {

KvCache RankParts::cache() const {
  return {.type = cache_type,
          .kv_heads = static_cast<int32_t>(layout.shards[control.rank()].kv_heads.size()),
          .head_dim = static_cast<int32_t>(shape.head_dim),
          .latent_dim = static_cast<int32_t>(shape.latent.width)};
}

Worker::Workspace::Workspace(Arena& arena, const RankParts& parts, const SchedulerLimits& limits)
    : batch(arena.take<std::byte>(batch_block_bytes(limits))),
      residual(arena.take(DType::kFloat32, limits.step_tokens, parts.shape.hidden)),
      sum(arena.take(parts.group.sum_type(), limits.step_tokens, parts.shape.hidden)),
      normed(
          arena.take(parts.backend.info().activation_type, limits.step_tokens, parts.shape.hidden)),
      scratch(arena.take(normed.type, limits.step_tokens, parts.model.scratch_cols())),
      router_logits(arena.take(DType::kFloat32, limits.step_tokens, parts.shape.experts.count)),
      choices(arena.take<ExpertChoice>(limits.step_tokens * parts.shape.experts.chosen)),
      sampler(arena, parts.layout, parts.control.rank(), limits) {}

size_t Worker::workspace_bytes(const RankParts& parts, const SchedulerLimits& limits) {
  Arena measure;
  const Workspace unplaced(measure, parts, limits);
  return measure.used();
}

Worker::Worker(const RankParts& parts, const SchedulerLimits& limits, bool eager)
    : parts_(parts),
      limits_(limits),
      pads_(parts.backend.info().graphs),
      eager_(eager),
      workspace_block_(parts.backend.allocate(workspace_bytes(parts, limits))),
      arena_(workspace_block_.get()),
      workspace_(arena_, parts, limits),
      graphs_(parts.backend) {
  Backend& backend = parts.backend;
  for (int64_t layer = 0; layer < parts.shape.layers; ++layer) {
    KvCache& cache = caches_.emplace_back(parts.cache());
    cache.data =
        cache_blocks_.emplace_back(backend.allocate(limits.pages * cache.page_bytes())).get();
  }
  // A second stage lets the next step be queued while the device still runs this one.
  for (int i = 0; i < (backend.info().asynchronous ? 2 : 1); ++i) {
    stages_.push_back({backend.allocate_staging(batch_block_bytes(limits)),
                       backend.allocate_staging(max_logit_rows(limits) * sizeof(SampledToken))});
  }
}

void Worker::start(const StepPlan& plan) {
  Flight flight{.step = plan.step};
  bool whole_rows = false;
  for (const SequenceStep& sequence : plan.sequences) {
    flight.logit_rows.push_back(sequence.logit_rows);
    whole_rows |= sequence.logit_rows > 0 && sequence.sampling.needs_whole_row();
  }
  whole_rows &= parts_.control.size() > 1;  // a lone rank has them anyway, and needs one graph
  Backend& backend = parts_.backend;
  const Stage& stage = stage_of(plan.step);
  const std::optional<int32_t> bucket = pads_ ? bucket_for(plan, limits_) : std::nullopt;
  const int32_t padding = bucket ? *bucket - static_cast<int32_t>(plan.sequences.size()) : 0;
  const FilledBatch filled = fill_batch(plan, padding, stage.batch.get(), workspace_.batch);
  // The copies stay outside the graph, as their sizes and staging memory change with each step.
  backend.upload(workspace_.batch, stage.batch.get(), filled.bytes);
  const auto enqueue = [&] { run(filled.batch, whole_rows); };
  bucket && !eager_ ? graphs_.run(*bucket, whole_rows, enqueue) : enqueue();
  backend.download(stage.tokens.get(), workspace_.sampler.tokens(),
                   (filled.batch.logit_count - padding) * sizeof(SampledToken));
  flight.done = backend.fence();
  in_flight_.push_back(std::move(flight));
}

void Worker::run(const Batch& batch, bool whole_rows) {
  parts_.model.forward({.backend = parts_.backend,
                        .group = parts_.group,
                        .batch = batch,
                        .sampler = workspace_.sampler.state(),
                        .caches = caches_,
                        .residual = workspace_.residual.first_rows(batch.row_count),
                        .sum = workspace_.sum.first_rows(batch.row_count),
                        .normed = workspace_.normed.first_rows(batch.row_count),
                        .scratch = workspace_.scratch.first_rows(batch.row_count),
                        .logits = workspace_.sampler.logits(batch.logit_count),
                        .router_logits = workspace_.router_logits.first_rows(batch.row_count),
                        .choices = workspace_.choices});
  workspace_.sampler.sample(parts_.backend, parts_.group, batch, whole_rows);
}

StepResult Worker::collect() {
  const Flight& flight = in_flight_.front();
  wait_for(flight.done);
  StepResult result{.step = flight.step};
  const auto* token = data_of<SampledToken>(stage_of(flight.step).tokens);
  for (const int32_t rows : flight.logit_rows) {
    result.tokens.emplace_back(token, token + rows);
    token += rows;
  }
  in_flight_.pop_front();
  return result;
}

void Worker::wait_for(Fence fence) {
  const auto reached = [&] {
    parts_.group.check();
    return parts_.backend.reached(fence);
  };
  const Control& control = parts_.control;
  if (poll_until(reached, Seconds(0.1), control.stall_timeout())) return;
  fail(control.size() > 1 ? ErrorKind::kRank : ErrorKind::kDevice,
       "the GPU of {} has not finished a step in {:g} s; check that every rank and link is alive, "
       "or raise --stall-timeout",
       control.describe(control.rank()), control.stall_timeout().count());
}

}  // namespace tandem
