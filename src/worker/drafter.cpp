#include "worker/drafter.hpp"

namespace tandem {

BatchEntry Drafter::first_entry(const BatchEntry& verified, const DraftRequest& request) const {
  BatchEntry entry{.sequence = verified.sequence, .dp_group = verified.dp_group};
  BatchSequence& sequence = entry.sequence;
  // A draft need not be exact, and so ranks exchange only their candidates.
  if (sequence.sampling.filtered() && !sequence.sampling.keeps_few())
    sequence.sampling.top_k = kMaxCandidates;
  sequence.sampling.top_logprobs = sequence.skipped_count = sequence.drafts = 0;
  if (request.count > 0) entry.targets = {kSampled};
  entry.tokens.assign(mtp() ? verified.tokens.size() : request.rows, kLastOutput);
  if (!mtp()) {
    sequence.anchor = request.count > 0 ? Anchor::kNewest : Anchor::kNone;
    sequence.start = request.count > 0 ? 1 - request.rows : request.start;
  } else if (verified.sequence.drafts > 0 || sequence.anchor != Anchor::kNone) {
    // The rows after a wrong draft are wrong too, and the next step replaces what they store.
    sequence.anchor = Anchor::kVerified;
    sequence.start = 0;
    entry.rows_after_logits = verified.sequence.drafts;
  } else {
    entry.tokens.back() = request.next_token;
  }
  return entry;
}

bool Drafter::enqueue(BatchWriter& writer, std::span<const BatchEntry> entries,
                      const PlacedBatch& step, std::span<const DraftRequest> requests) const {
  std::vector<BatchEntry> pass;
  std::vector<int32_t> counts;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (!mtp() && (entries[i].dp_group != dp_group_ || requests[i].rows == 0)) continue;
    pass.push_back(first_entry(entries[i], requests[i]));
    pass.back().first_source = step.first_rows[i];
    counts.push_back(requests[i].count);
  }

  bool settled = true;
  for (int32_t made = 1; !pass.empty(); ++made) {
    const bool first = made == 1;
    const StepKind kind{
        .bucket = parts_.backend.info().graphs ? bucket_of(pass, parts_.role, limits_) : Bucket{},
        .part = first && mtp() ? StepKind::Part::kFirstDraft : StepKind::Part::kNextDraft};
    const PlacedBatch placed = writer.upload_derived(pass, kind.bucket, parts_.role, 0);
    settled &= parts_.graphs.run(kind, [&] { run_pass(placed, first); });

    size_t kept = 0;
    for (size_t i = 0; i < pass.size(); ++i) {
      if (counts[i] <= made) continue;
      BatchEntry next{pass[i].sequence,
                      pass[i].dp_group,
                      {kLastOutput},
                      {kSampled},
                      placed.first_logit_rows[i]};
      next.sequence.anchor = Anchor::kNewest;
      next.sequence.start = mtp() ? made - 1 : made;
      pass[kept] = std::move(next);
      counts[kept++] = counts[i];
    }
    pass.resize(kept);
  }
  return settled;
}

void Drafter::run_pass(const PlacedBatch& placed, bool first) const {
  Backend& backend = parts_.backend;
  const ProfilerRange range(backend, "draft");
  const Batch& batch = placed.batch;
  complete_batch(backend, placed, parts_.state);
  const Pass pass = parts_.activations.pass(backend, parts_.group, parts_.self, placed,
                                            parts_.state, parts_.residual);
  if (mtp()) {
    parts_.model.forward_mtp(pass, first ? parts_.activations.normed : parts_.head_input,
                             placed.sources);
  } else {
    backend.zero(pass.residual);
    parts_.model.forward({&pass, 1});
  }
  if (batch.logit_count == 0) return;
  const TensorView input = parts_.head_input.first_rows(batch.logit_count);
  backend.gather_rows(pass.normed, batch.logit_rows, input);
  parts_.model.compute_logits(backend, input, parts_.sampler.logits(batch.logit_count));
  parts_.sampler.sample(backend, parts_.group, batch, parts_.state, 0, SampledFrom::kCandidates);
  backend.keep_tokens(batch, parts_.state, parts_.sampler.tokens());
}

}  // namespace tandem
