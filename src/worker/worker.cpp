#include "worker/worker.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "worker/micro_batches.hpp"

namespace tandem {

namespace {

/// The slots from the lowest of `entries` to the highest, counted within each `period`.
Range slots_of(std::span<const BatchEntry> entries, int32_t period) {
  Range slots{period, 0};
  for (const BatchEntry& entry : entries) {
    const int64_t slot = entry.sequence.slot % period;
    slots = {std::min(slots.begin, slot), std::max(slots.end, slot + 1)};
  }
  return slots;
}

TensorView words_of(DraftSlot* slots, int64_t count) {
  return TensorView::dense(slots, DType::kFloat32, 1, count * sizeof(DraftSlot) / sizeof(float));
}

}  // namespace

Worker::Worker(const RankParts& parts, const WorkerShape& shape, const SchedulerLimits& limits,
               bool eager, const Reporter& reporter)
    : parts_(parts),
      shape_(shape),
      self_{&parts.dp_group, shape.layout.coords[shape.rank].member,
            shape.layout.parallelism.tensor},
      limits_(limits),
      pads_(parts.backend.info().graphs),
      asynchronous_(parts.backend.info().asynchronous),
      workspace_block_(parts.backend.allocate(Workspace::bytes(shape, limits))),
      arena_(workspace_block_.get()),
      workspace_(arena_, shape, limits),
      page_tables_(max_slots(limits)),
      timeline_(parts.backend.timeline()),
      times_(parts.control, shape.layout.group_of(0)),
      alone_(parts.backend),
      graphs_(parts.backend, parts.control, shape.layout.group_of(shape.rank), eager, reporter),
      draft_model_graphs_(parts.backend, parts.control, {shape.rank}, eager, reporter) {
  if (timeline_ != nullptr) {
    ProgressTracker& tracker = parts.control.progress();
    tracker.use_device([this] { return timeline_->progress(); });
    watched_ = {nullptr, [&tracker](void*) { tracker.use_device({}); }};
  }
  Backend& backend = parts.backend;
  const size_t mask_bytes = mask_words(shape.model.vocab) * sizeof(uint32_t);
  // A second one lets the next step be queued while the device still runs this one.
  for (int i = 0; i < (asynchronous_ ? 2 : 1); ++i) {
    stagings_.push_back({backend.allocate_staging(BatchWriter::staging_bytes(limits)),
                         backend.allocate_staging(max_masks(limits) * mask_bytes),
                         backend.allocate_staging(max_rows(limits) * sizeof(SampledToken)),
                         backend.allocate_staging(max_slots(limits) * sizeof(DraftSlot))});
  }
  parts.group.use_scratch(workspace_.exchange);
  if (!workspace_.link.last()) limits_.drafts.source = Speculation::kNone;
  if (limits_.drafts.on()) backend.zero(words_of(workspace_.state.drafting, max_slots(limits)));
  make_drafter();
}

void Worker::make_drafter() {
  const Workspace& own = workspace_;
  const int32_t dp_group = shape_.layout.coords[shape_.rank].dp_group;
  if (const auto& draft = own.draft_model) {
    drafter_.emplace(Drafter::Parts{BatchRole::kDraftModel,
                                    parts_.backend,
                                    alone_,
                                    {},
                                    *parts_.draft_model,
                                    draft->activations,
                                    draft->residual,
                                    own.draft_head_input,
                                    draft->sampler,
                                    own.state,
                                    draft_model_graphs_},
                     limits_, dp_group);
  } else if (limits_.drafts.source == Speculation::kMtp) {
    drafter_.emplace(
        Drafter::Parts{BatchRole::kMtp, parts_.backend, parts_.group, self_, parts_.model,
                       own.activations, own.link.residual(max_rows(limits_)), own.draft_head_input,
                       own.sampler, own.state, graphs_},
        limits_, dp_group);
  }
}

void Worker::start(const StepPlan& plan) {
  if (busy() && !in_flight_.back().done) throw std::logic_error("a step still waits for its masks");
  const Staging& staging = stagings_[started_ % stagings_.size()];
  Flight flight{.step = plan.step,
                .staging = &staging,
                .writer = {parts_.backend, limits_, shape_.layout.coords[shape_.rank].dp_group,
                           staging.batch.get(), workspace_.batch},
                // A GPU's libraries load their kernels in the first one.
                .settled = started_++ > 0 || !asynchronous_};
  for (const SequenceStep& sequence : plan.sequences) {
    std::vector<int32_t>& table = page_tables_[sequence.slot];
    table.resize(sequence.kept_pages);
    table.insert(table.end(), sequence.pages.begin(), sequence.pages.end());
    flight.requests.push_back(sequence.next_drafts);
    // A lone rank has whole rows, and needs one graph.
    if (workspace_.link.last() && self_.members > 1 && sequence.logit_rows > 0) {
      flight.kind.sampled_from = std::max(flight.kind.sampled_from, needs_of(sequence.sampling));
    }
  }
  flight.masks = flight.writer.read(plan, page_tables_, flight.entries);
  if (pads_) flight.kind.bucket = bucket_of(flight.entries, BatchRole::kTarget, limits_);
  const ProfilerRange range(parts_.backend, flight.kind.bucket.rows > 0 ? "decode step" : "step");

  if (timeline_ != nullptr) timeline_->begin_step();
  // The copies stay outside the graph, as their sizes and staging memory change with each step.
  flight.placed = flight.writer.upload(flight.entries, flight.kind.bucket);
  flight.placed.batch.masks = workspace_.sampler.masks();
  workspace_.link.receive(parts_.pipeline, parts_.group, flight.placed.batch.row_count,
                          shares_of(flight));
  const bool waits = flight.masks > 0 && workspace_.link.last();
  enqueue(flight, waits ? StepKind::Part::kForward : StepKind::Part::kWhole);
  in_flight_.push_back(std::move(flight));
}

void Worker::sample(const SampleCommand& command) {
  if (!workspace_.link.last()) return;
  Flight& flight = in_flight_.at(in_flight_.size() - 1);
  if (flight.done || flight.masks > max_masks(limits_) ||
      std::ssize(command.masks) != flight.masks * mask_words(shape_.model.vocab)) {
    throw std::logic_error("these masks are not those that the latest step waits for");
  }
  std::ranges::copy(command.masks, data_of<uint32_t>(flight.staging->masks));
  parts_.backend.upload(workspace_.sampler.masks(), flight.staging->masks.get(),
                        std::span(command.masks).size_bytes());
  enqueue(flight, StepKind::Part::kSample);
}

void Worker::enqueue(Flight& flight, StepKind::Part part) {
  const Batch& batch = flight.placed.batch;
  flight.kind.part = part;
  flight.settled &= graphs_.run(flight.kind, [&] {
    if (part != StepKind::Part::kSample) run_forward(flight);
    if (part != StepKind::Part::kForward) run_sampling(batch, flight.kind.sampled_from);
  });
  if (part == StepKind::Part::kForward) return;

  workspace_.link.send(parts_.pipeline, batch.row_count, shares_of(flight));
  if (workspace_.link.last()) {
    const int64_t logit_rows =
        flight.placed.first_logit_rows.back() + std::ssize(flight.entries.back().targets);
    parts_.backend.download(flight.staging->tokens.get(), workspace_.sampler.tokens(),
                            logit_rows * sizeof(SampledToken));
  }
  if (limits_.drafts.on()) enqueue_drafts(flight);
  if (timeline_ != nullptr) timeline_->end_step();
  flight.spans.total = Clock::now() - flight.began;
  flight.done = parts_.backend.fence();
}

void Worker::enqueue_drafts(Flight& flight) {
  const Clock::time_point began = Clock::now();
  if (limits_.drafts.source != Speculation::kNgram && timeline_ != nullptr) {
    timeline_->mark(Activity::kDrafting);
  }
  if (drafter_) {
    flight.settled &=
        drafter_->enqueue(flight.writer, flight.entries, flight.placed, flight.requests);
  }
  if (limits_.drafts.source == Speculation::kDraftModel) share_drafts(flight);
  flight.spans.drafting = Clock::now() - began;
  const Range slots = slots_of(flight.entries, max_slots(limits_));
  parts_.backend.download(data_of<DraftSlot>(flight.staging->drafts) + slots.begin,
                          workspace_.state.drafting + slots.begin,
                          slots.size() * sizeof(DraftSlot));
}

/// Gives every member the drafts of each DP group's first. A copy of the draft model on each would
/// save this hop, but different processors could then disagree on a token.
void Worker::share_drafts(const Flight& flight) {
  const int members = shape_.layout.parallelism.tensor;
  const auto drafts = [](const DraftRequest& request) { return request.count > 0; };
  if (members == 1 || std::ranges::none_of(flight.requests, drafts)) return;
  const Range slots = slots_of(flight.entries, limits_.sequences);
  const auto slots_in = [&](int64_t dp_group) {
    return workspace_.state.drafting + dp_group * limits_.sequences + slots.begin;
  };
  parts_.group.all_gather(slots_in(shape_.layout.coords[shape_.rank].dp_group),
                          workspace_.gathered_drafts, slots.size() * sizeof(DraftSlot));
  for (int64_t dp_group = 0; dp_group < limits_.dp_groups; ++dp_group) {
    const int64_t first_member = dp_group * members / limits_.dp_groups;
    parts_.backend.copy(
        words_of(workspace_.gathered_drafts + first_member * slots.size(), slots.size()),
        words_of(slots_in(dp_group), slots.size()));
  }
}

void Worker::run_forward(Flight& flight) {
  Backend& backend = parts_.backend;
  const Batch& batch = flight.placed.batch;
  const SamplerState& state = workspace_.state;
  const TensorView residual = workspace_.link.residual(batch.row_count);
  const auto pass_of = [&](const PlacedBatch& placed, int64_t first_row) {
    return workspace_.activations.pass(backend, parts_.group, self_, placed, state, residual,
                                       first_row);
  };
  if (workspace_.link.first()) backend.zero(residual);
  if (flight.kind.bucket.rows == 0 &&
      uses_micro_batches(shape_.model, shape_.layout.parallelism, asynchronous_, batch.row_count)) {
    const auto halves = upload_micro_batches(flight.writer, flight.entries, batch);
    if (limits_.drafts.on()) {
      for (const PlacedBatch& half : halves) backend.anchor_sequences(half.batch, state);
      complete_batch(backend, flight.placed, state);
    }
    parts_.model.forward(
        std::array{pass_of(halves[0], 0), pass_of(halves[1], halves[0].batch.row_count)});
  } else {
    if (limits_.drafts.on()) complete_batch(backend, flight.placed, state);
    parts_.model.forward(std::array{pass_of(flight.placed, 0)});
  }
  if (!workspace_.link.last()) return;
  backend.record_history(batch, state);
  backend.gather_rows(workspace_.activations.normed.first_rows(batch.row_count), batch.logit_rows,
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

void Worker::run_sampling(const Batch& batch, SampledFrom from) {
  if (limits_.dp_groups > 1) parts_.dp_group.settle_times();
  if (!workspace_.link.last()) return parts_.group.settle_times();
  const ProfilerRange range(parts_.backend, "LM head and sampling");
  for (int32_t first = 0; first < batch.logit_count; first += max_logit_rows(limits_)) {
    if (first > 0) compute_logits(batch, first);
    Batch chunk = batch;
    chunk.logit_count = std::min(max_logit_rows(limits_), batch.logit_count - first);
    chunk.logit_rows += first;
    chunk.targets += first;
    workspace_.sampler.sample(parts_.backend, parts_.group, chunk, workspace_.state, first, from);
  }
  if (!limits_.drafts.on()) return;
  parts_.backend.keep_tokens(batch, workspace_.state, workspace_.sampler.tokens());
  if (limits_.drafts.source == Speculation::kNgram) {
    parts_.backend.draft_ngrams(batch, workspace_.state);
  }
}

bool Worker::finished() {
  if (!busy()) return false;
  const std::optional<Fence> done = in_flight_.front().done;
  const bool reached = done && parts_.backend.reached(*done);
  // Afterwards, as a step also ends, with wrong values, when its collectives are aborted.
  parts_.control.check();
  parts_.group.check();
  parts_.dp_group.check();
  parts_.pipeline.check();
  return reached;
}

StepResult Worker::collect() {
  parts_.control.wait(Awaited::device(), [&] { return finished(); });
  const Flight& flight = in_flight_.front();
  StepResult result{.step = flight.step};
  for (size_t i = 0; workspace_.link.last() && i < flight.entries.size(); ++i) {
    const BatchEntry& entry = flight.entries[i];
    const auto* tokens =
        data_of<SampledToken>(flight.staging->tokens) + flight.placed.first_logit_rows[i];
    int64_t count = std::ssize(entry.targets);
    if (limits_.drafts.on()) {
      const DraftSlot& slot = data_of<DraftSlot>(flight.staging->drafts)[entry.sequence.slot];
      if (entry.sequence.drafts > 0) count -= entry.sequence.drafts - slot.accepted;
      result.drafts.push_back(slot.drafts);
    }
    result.tokens.emplace_back(tokens, tokens + count);
  }
  StepSpans spans = timeline_ != nullptr ? timeline_->take_step() : flight.spans;
  if (flight.settled) {
    result.seconds = spans.total.count();
    result.drafting_seconds = spans.drafting.count();
  }
  in_flight_.pop_front();
  if (timeline_ != nullptr) times_.add(std::move(spans));
  return result;
}

void Worker::finish() {
  while (busy()) collect();
  times_.finish();
}

}  // namespace tandem
