#include "worker/worker.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "worker/micro_batches.hpp"

namespace tandem {

Worker::Workspace::Workspace(Arena& arena, const WorkerShape& shape, const SchedulerLimits& limits)
    : link(arena, shape.layout, shape.rank, max_rows(limits), shape.model.hidden),
      partial(
          arena.take(shape.layout.parallelism.tensor > 1 ? shape.types.activation : DType::kFloat32,
                     max_rows(limits), shape.model.hidden)),
      normed(arena.take(shape.types.activation, max_rows(limits), shape.model.hidden)),
      scratch(arena.take(normed.type, max_rows(limits),
                         std::max(shape.scratch_cols, shape.model.hidden))),
      router_logits(arena.take(DType::kFloat32, max_rows(limits), shape.model.experts.count)),
      choices(arena.take<ExpertChoice>(max_rows(limits) * shape.model.experts.chosen)),
      sampler(arena, shape.layout, shape.rank, limits),
      batch(arena.take<std::byte>(batch_block_bytes(limits))) {}

TensorView Worker::Workspace::lm_head_input(int64_t logit_rows) const {
  return TensorView::dense(scratch.data, scratch.type, logit_rows, normed.cols);
}

size_t Worker::workspace_bytes(const WorkerShape& shape, const SchedulerLimits& limits) {
  Arena measure;
  const Workspace unplaced(measure, shape, limits);
  return measure.used();
}

Worker::Worker(const RankParts& parts, const WorkerShape& shape, const SchedulerLimits& limits,
               bool eager, const Reporter& reporter)
    : parts_(parts),
      shape_(shape),
      limits_(limits),
      pads_(parts.backend.info().graphs),
      asynchronous_(parts.backend.info().asynchronous),
      eager_(eager),
      workspace_block_(parts.backend.allocate(workspace_bytes(shape, limits))),
      arena_(workspace_block_.get()),
      workspace_(arena_, shape, limits),
      page_tables_(max_slots(limits)),
      timeline_(parts.backend.timeline()),
      times_(parts.control, shape.layout.group_of(0)),
      graphs_(parts.backend, parts.control, shape.layout.group_of(shape.rank), reporter) {
  if (timeline_ != nullptr) {
    ProgressTracker& tracker = parts.control.progress();
    tracker.use_device([this] { return timeline_->progress(); });
    watched_ = {nullptr, [&tracker](void*) { tracker.use_device({}); }};
  }
  Backend& backend = parts.backend;
  const size_t mask_bytes = mask_words(shape.model.vocab) * sizeof(uint32_t);
  // A second one lets the next step be queued while the device still runs this one.
  for (int i = 0; i < (asynchronous_ ? 2 : 1); ++i) {
    stagings_.push_back({backend.allocate_staging(batch_block_bytes(limits)),
                         backend.allocate_staging(max_logit_rows(limits) * mask_bytes),
                         backend.allocate_staging(max_rows(limits) * sizeof(SampledToken))});
  }
}

void Worker::start(const StepPlan& plan) {
  if (busy() && !in_flight_.back().done) throw std::logic_error("a step still waits for its masks");
  Flight flight{.step = plan.step,
                .staging = &stagings_[started_++ % stagings_.size()],
                .kind = pads_ ? kind_of(plan, limits_) : StepKind{}};
  const ProfilerRange range(parts_.backend, flight.kind.sequences > 0 ? "decode step" : "step");
  for (const SequenceStep& sequence : plan.sequences) {
    std::vector<int32_t>& table = page_tables_[sequence.slot];
    table.resize(sequence.kept_pages);
    table.insert(table.end(), sequence.pages.begin(), sequence.pages.end());
  }
  const Lineup lineup = line_up(plan, limits_.dp_groups, shape_.layout.coords[shape_.rank].dp_group,
                                flight.kind.sequences);
  int64_t logit_row = 0;
  for (const SequenceStep* sequence : lineup.sequences) {
    const int64_t begin =
        std::exchange(logit_row, logit_row + (sequence ? sequence->logit_rows : 1));
    if (sequence == nullptr || !workspace_.link.last()) continue;
    flight.logit_rows.push_back({begin, logit_row});
    // A lone rank has them, and needs one graph.
    flight.kind.whole_rows |= shape_.layout.parallelism.tensor > 1 && logit_row > begin &&
                              sequence->sampling.needs_whole_row();
  }
  flight.filled = fill_batch(lineup, page_tables_, flight.staging->batch.get(), workspace_.batch);
  flight.filled.batch.masks = workspace_.sampler.masks();

  if (timeline_ != nullptr) timeline_->begin_step();
  // The copies stay outside the graph, as their sizes and staging memory change with each step.
  parts_.backend.upload(workspace_.batch, flight.staging->batch.get(), flight.filled.bytes);
  workspace_.link.receive(parts_.pipeline, parts_.group, flight.filled.batch.row_count);
  const bool waits = flight.filled.masks > 0 && workspace_.link.last();
  enqueue(flight, waits ? StepKind::Part::kForward : StepKind::Part::kWhole);
  in_flight_.push_back(std::move(flight));
}

void Worker::sample(const SampleCommand& command) {
  if (!workspace_.link.last()) return;
  Flight& flight = in_flight_.at(in_flight_.size() - 1);
  if (flight.done || flight.filled.masks > max_logit_rows(limits_) ||
      std::ssize(command.masks) != flight.filled.masks * mask_words(shape_.model.vocab)) {
    throw std::logic_error("these masks are not those that the latest step waits for");
  }
  std::ranges::copy(command.masks, data_of<uint32_t>(flight.staging->masks));
  parts_.backend.upload(workspace_.sampler.masks(), flight.staging->masks.get(),
                        std::span(command.masks).size_bytes());
  enqueue(flight, StepKind::Part::kSample);
}

void Worker::enqueue(Flight& flight, StepKind::Part part) {
  const Batch& batch = flight.filled.batch;
  const auto calls = [&] {
    if (part != StepKind::Part::kSample) run_forward(flight.filled);
    if (part != StepKind::Part::kForward) run_sampling(batch, flight.kind.whole_rows);
  };
  flight.kind.part = part;
  flight.kind.sequences > 0 && !eager_ ? graphs_.run(flight.kind, calls) : calls();
  if (part == StepKind::Part::kForward) return;

  workspace_.link.send(parts_.pipeline, batch.row_count);
  if (workspace_.link.last()) {
    parts_.backend.download(flight.staging->tokens.get(), workspace_.sampler.tokens(),
                            flight.logit_rows.back().end * sizeof(SampledToken));
  }
  if (timeline_ != nullptr) timeline_->end_step();
  flight.done = parts_.backend.fence();
}

void Worker::run_forward(const FilledBatch& filled) {
  const Batch& batch = filled.batch;
  const Pass pass{.backend = parts_.backend,
                  .group = parts_.group,
                  .batch = batch,
                  .dp_group = filled.dp_group,
                  .sampler = workspace_.sampler.state(),
                  .residual = workspace_.link.residual(batch.row_count),
                  .partial = workspace_.partial.first_rows(batch.row_count),
                  .normed = workspace_.normed.first_rows(batch.row_count),
                  .scratch = workspace_.scratch.first_rows(batch.row_count),
                  .router_logits = workspace_.router_logits.first_rows(batch.row_count),
                  .choices = workspace_.choices};
  if (workspace_.link.first()) pass.backend.zero(pass.residual);
  if (uses_micro_batches(shape_.model, shape_.layout.parallelism, asynchronous_, batch.row_count)) {
    parts_.model.forward(MicroBatches(pass).passes());
  } else {
    parts_.model.forward({&pass, 1});
  }
  if (!workspace_.link.last()) return;
  pass.backend.record_history(batch, pass.sampler);
  pass.backend.gather_rows(pass.normed, batch.logit_rows,
                           workspace_.lm_head_input(batch.logit_count));
  compute_logits(batch, 0);  // while any masks are still being made
}

/// The LM head takes the rows in chunks, so that scoring a prompt needs no more memory.
void Worker::compute_logits(const Batch& batch, int32_t first) {
  const ProfilerRange range(parts_.backend, "LM head");
  const Range rows{first, std::min(first + max_logit_rows(limits_), batch.logit_count)};
  parts_.model.compute_logits(parts_.backend, workspace_.lm_head_input(rows.end).slice_rows(rows),
                              workspace_.sampler.logits(rows.size()));
}

void Worker::run_sampling(const Batch& batch, bool whole_rows) {
  if (!workspace_.link.last()) return parts_.group.settle_times();
  const ProfilerRange range(parts_.backend, "LM head and sampling");
  for (int32_t first = 0; first < batch.logit_count; first += max_logit_rows(limits_)) {
    if (first > 0) compute_logits(batch, first);
    Batch chunk = batch;
    chunk.logit_count = std::min(max_logit_rows(limits_), batch.logit_count - first);
    chunk.logit_rows += first;
    chunk.targets += first;
    workspace_.sampler.sample(parts_.backend, parts_.group, chunk, first, whole_rows);
  }
}

bool Worker::finished() {
  if (!busy()) return false;
  const std::optional<Fence> done = in_flight_.front().done;
  const bool reached = done && parts_.backend.reached(*done);
  // Afterwards, as a step also ends, with wrong values, when its collectives are aborted.
  parts_.control.check();
  parts_.group.check();
  parts_.pipeline.check();
  return reached;
}

StepResult Worker::collect() {
  parts_.control.wait(Awaited::device(), [&] { return finished(); });
  const Flight& flight = in_flight_.front();
  StepResult result{.step = flight.step};
  const auto* tokens = data_of<SampledToken>(flight.staging->tokens);
  for (const Range rows : flight.logit_rows) {
    result.tokens.emplace_back(tokens + rows.begin, tokens + rows.end);
  }
  in_flight_.pop_front();
  if (timeline_ != nullptr) times_.add(timeline_->take_step());
  return result;
}

void Worker::finish() {
  while (busy()) collect();
  times_.finish();
}

}  // namespace tandem
