#include "worker/worker.hpp"

#include <algorithm>
#include <utility>

#include "base/error.hpp"
#include "worker/halves.hpp"

namespace tandem {
namespace {

/// A lost rank stalls the others' GPUs too, so the heartbeats get this long to name it first.
constexpr Seconds kGrace{1.5};

}  // namespace

KvCache RankParts::cache() const {
  return {.type = cache_type,
          .kv_heads = static_cast<int32_t>(shard().kv_heads.size()),
          .head_dim = static_cast<int32_t>(shape.head_dim),
          .latent_dim = static_cast<int32_t>(shape.latent.width)};
}

Worker::Workspace::Workspace(Arena& arena, const RankParts& parts, const SchedulerLimits& limits)
    : batch(arena.take<std::byte>(batch_block_bytes(limits))),
      link(arena, parts.layout, parts.control.rank(), max_rows(limits), parts.shape.hidden),
      sum(arena.take(parts.group.sum_type(), max_rows(limits), parts.shape.hidden)),
      normed(
          arena.take(parts.backend.info().activation_type, max_rows(limits), parts.shape.hidden)),
      scratch(arena.take(normed.type, max_rows(limits),
                         std::max(parts.model.scratch_cols(), parts.shape.hidden))),
      router_logits(arena.take(DType::kFloat32, max_rows(limits), parts.shape.experts.count)),
      choices(arena.take<ExpertChoice>(max_rows(limits) * parts.shape.experts.chosen)),
      sampler(arena, parts.layout, parts.control.rank(), limits) {}

TensorView Worker::Workspace::head_input(int64_t logit_rows) const {
  return TensorView::dense(scratch.data, scratch.type, logit_rows, normed.cols);
}

size_t Worker::workspace_bytes(const RankParts& parts, const SchedulerLimits& limits) {
  Arena measure;
  const Workspace unplaced(measure, parts, limits);
  return measure.used();
}

Worker::Worker(const RankParts& parts, const SchedulerLimits& limits, bool eager)
    : parts_(parts),
      limits_(limits),
      pads_(parts.backend.info().graphs),
      asynchronous_(parts.backend.info().asynchronous),
      eager_(eager),
      workspace_block_(parts.backend.allocate(workspace_bytes(parts, limits))),
      arena_(workspace_block_.get()),
      workspace_(arena_, parts, limits),
      graphs_(parts.backend) {
  Backend& backend = parts.backend;
  for (int64_t layer = 0; layer < parts.shape.layers; ++layer) {
    KvCache& cache = caches_.emplace_back(parts.cache());
    if (!parts.shard().layers.contains(layer)) continue;
    cache.data =
        cache_blocks_.emplace_back(backend.allocate(limits.pages * cache.page_bytes())).get();
  }
  const size_t head_input_bytes = max_logit_rows(limits) * workspace_.normed.row_bytes();
  // A second one lets the next step be queued while the device still runs this one.
  for (int i = 0; i < (asynchronous_ ? 2 : 1); ++i) {
    stagings_.push_back(
        {backend.allocate_staging(batch_block_bytes(limits)),
         backend.allocate_staging(max_logit_rows(limits) * sizeof(SampledToken)),
         parts.layout.shares_head ? backend.allocate_staging(head_input_bytes) : Buffer()});
  }
}

void Worker::start(const StepPlan& plan) {
  Backend& backend = parts_.backend;
  const int32_t bucket = pads_ ? bucket_for(plan, limits_).value_or(0) : 0;
  const Lineup lineup =
      line_up(plan, limits_.lanes, parts_.layout.seats[parts_.control.rank()].lane, bucket);
  const Staging& staging = stagings_[started_++ % stagings_.size()];
  Flight flight{.step = plan.step, .staging = &staging};
  bool whole_rows = false;
  int64_t logit_row = 0;
  for (const SequenceStep* sequence : lineup.sequences) {
    const int64_t begin =
        std::exchange(logit_row, logit_row + (sequence ? sequence->logit_rows : 1));
    if (sequence == nullptr || !runs_head(plan.leg)) continue;
    flight.logit_rows.push_back({begin, logit_row});
    whole_rows |= logit_row > begin && sequence->sampling.needs_whole_row();
  }
  whole_rows &= parts_.layout.parallelism.tensor > 1;  // a lone rank has them, and needs one graph

  const FilledBatch filled = fill_batch(lineup, staging.batch.get(), workspace_.batch);
  // The copies stay outside the graph, as their sizes and staging memory change with each step.
  backend.upload(workspace_.batch, staging.batch.get(), filled.bytes);
  take_input(plan, filled.batch, staging);
  const StepKind kind{bucket, whole_rows, plan.leg};
  const auto enqueue = [&] { run(filled, kind); };
  bucket > 0 && !eager_ ? graphs_.run(kind, enqueue) : enqueue();
  give_output(plan.leg, filled.batch, flight);
  flight.done = backend.fence();
  if (!busy()) oldest_began_ = Clock::now();
  in_flight_.push_back(std::move(flight));
}

void Worker::take_input(const StepPlan& plan, const Batch& batch, const Staging& staging) {
  if (plan.leg == Leg::kHead) {
    std::ranges::copy(plan.head_input, data_of<char>(staging.head_input));
    parts_.backend.upload(workspace_.head_input(batch.logit_count).data, staging.head_input.get(),
                          plan.head_input.size());
    return;
  }
  workspace_.link.receive(parts_.pipeline, parts_.group, batch.row_count);
  // The first stage waits for the head's input, which MPI would not move while this thread
  // computes. It does not listen until it has handed over, so this cannot come sooner.
  if (parts_.layout.shares_head && !asynchronous_) parts_.control.flush(Channel::kResults);
}

void Worker::give_output(Leg leg, const Batch& batch, Flight& flight) {
  Backend& backend = parts_.backend;
  if (runs_head(leg)) {
    backend.download(flight.staging->tokens.get(), workspace_.sampler.tokens(),
                     flight.logit_rows.back().end * sizeof(SampledToken));
  } else if (workspace_.link.last()) {
    const TensorView input = workspace_.head_input(batch.logit_count);
    flight.head_input_bytes = input.rows * input.row_bytes();
    backend.download(flight.staging->head_input.get(), input.data, flight.head_input_bytes);
  } else {
    workspace_.link.send(parts_.pipeline, batch.row_count);
  }
}

void Worker::run(const FilledBatch& filled, StepKind kind) {
  const Batch& batch = filled.batch;
  const Pass pass{.backend = parts_.backend,
                  .group = parts_.group,
                  .batch = batch,
                  .lane = filled.lane,
                  .sampler = workspace_.sampler.state(),
                  .caches = caches_,
                  .residual = workspace_.link.residual(batch.row_count),
                  .sum = workspace_.sum.first_rows(batch.row_count),
                  .normed = workspace_.normed.first_rows(batch.row_count),
                  .scratch = workspace_.scratch.first_rows(batch.row_count),
                  .head_input = workspace_.head_input(batch.logit_count),
                  .logits = workspace_.sampler.logits(batch.logit_count),
                  .router_logits = workspace_.router_logits.first_rows(batch.row_count),
                  .choices = workspace_.choices};
  if (kind.leg != Leg::kHead) run_layers(pass);
  if (runs_head(kind.leg)) {
    parts_.model.predict(pass);
    workspace_.sampler.sample(parts_.backend, parts_.group, batch, kind.whole_rows);
  } else {
    parts_.group.settle_times();
  }
}

void Worker::run_layers(const Pass& pass) {
  if (workspace_.link.first()) pass.backend.zero(pass.residual);
  if (runs_in_halves(parts_.shape, parts_.layout.parallelism, asynchronous_, pass.residual.rows)) {
    parts_.model.forward(Halves(pass).passes());
  } else {
    parts_.model.forward({&pass, 1});
  }
  // A stage that samples only some steps must still have seen the tokens of all.
  if (pass.sampler.vocab_size > 0) pass.backend.record_history(pass.batch, pass.sampler);
  if (workspace_.link.last()) {
    pass.backend.gather_rows(pass.normed, pass.batch.logit_rows, pass.head_input);
  }
}

bool Worker::finished() {
  if (!busy()) return false;
  parts_.group.check();
  parts_.pipeline.check();
  if (parts_.backend.reached(in_flight_.front().done)) return true;
  const Control& control = parts_.control;
  if (Clock::now() - oldest_began_ < control.stall_timeout() + kGrace) return false;
  fail(control.size() > 1 ? ErrorKind::kRank : ErrorKind::kDevice,
       "the GPU of {} has not finished a step in {:g} s; check that every rank and link is alive, "
       "or raise --stall-timeout",
       control.describe(control.rank()), control.stall_timeout().count());
}

StepResult Worker::collect() {
  parts_.control.wait(Awaited::device(), [&] { return finished(); });
  const Flight& flight = in_flight_.front();
  StepResult result{.step = flight.step};
  const auto* tokens = data_of<SampledToken>(flight.staging->tokens);
  for (const Range rows : flight.logit_rows) {
    result.tokens.emplace_back(tokens + rows.begin, tokens + rows.end);
  }
  if (flight.head_input_bytes > 0) {
    result.head_input.assign(data_of<char>(flight.staging->head_input), flight.head_input_bytes);
  }
  in_flight_.pop_front();
  oldest_began_ = Clock::now();
  return result;
}

}  // namespace tandem
