#include "scheduler/speculator.hpp"

#include <algorithm>
#include <utility>

namespace tandem {
namespace {

/// As many of `wanted` more tokens as the sequence can have pages for.
int32_t within_pages(const Sequence& sequence, int32_t wanted, const PagePool& pages) {
  while (wanted > 0 && sequence.pages_short(wanted) > pages.available()) --wanted;
  return wanted;
}

/// The rows up to its newest token with which a draft model catches up, once `step` has sampled.
int32_t unread_after(const Sequence& sequence, const SequenceStep& step) {
  const int32_t made = sequence.drafter.requested;
  // It has read each of its own drafts but the last.
  if (made > 0) return step.drafts < made ? 1 : 2;
  return sequence.length() - sequence.drafter.position;
}

}  // namespace

Speculator::Speculator(const SchedulerLimits& limits)
    : settings_(limits.drafts), step_tokens_(limits.step_tokens), policy_(limits.drafts) {}

double Speculator::usual_chance(const Sequence& sequence) const {
  const double first_guess = settings_.source == Speculation::kNgram ? 0.3 : 0.7;
  return sequence.acceptance.rate(acceptance_.rate(first_guess));
}

/// The step's own token is scheduled already.
DraftOffer Speculator::offer_to_verify(const Sequence& sequence) const {
  const bool known = sequence.plans_in_flight == 1;
  const Drafts& made = sequence.drafter.made;
  // All rows share the biases, so none may lie beyond the point where stop tokens are allowed.
  const bool banning = sequence.length() <= sequence.min_length;
  const int32_t room = (banning ? sequence.min_length : sequence.max_length) - sequence.length();
  const int32_t count =
      std::min({sequence.drafter.requested, known ? made.count : kMaxDraftTokens, room});
  DraftOffer offer{std::vector(count, usual_chance(sequence))};
  for (int32_t i = 0; known && i < count; ++i) {
    const float chance = made.chances[i];
    offer.chances[i] = sequence.acceptance.rate_at(chance, acceptance_.rate_at(chance, chance));
  }
  return offer;
}

void Speculator::add_drafts(std::span<const Part> decodes, int32_t rows, int32_t spare_rows,
                            PagePool& pages) const {
  std::vector<DraftOffer> offers;
  for (const Part& part : decodes) offers.push_back(offer_to_verify(part.sequence));
  const std::vector<int32_t> counts = policy_.to_verify(offers, rows, spare_rows);
  for (size_t i = 0; i < decodes.size(); ++i) {
    const auto& [sequence, step] = decodes[i];
    step.drafts = within_pages(sequence, counts[i], pages);
    sequence.take_pages(pages, step.drafts, step);
    for (int32_t at = 0; at < step.drafts; ++at) {
      const bool known = step.anchor == Anchor::kNone;
      step.tokens.push_back(known ? sequence.drafter.made.ids[at] : kLastOutput);
    }
    step.logit_rows += step.drafts;
    sequence.scheduled += step.drafts;
    sequence.awaited += step.drafts;
    sequence.unverified += step.drafts;
  }
}

void Speculator::request_drafts(std::span<const Part> decodes, PagePool& pages) const {
  const bool reads = settings_.source == Speculation::kDraftModel;
  std::vector<DraftOffer> offers;
  for (const auto& [sequence, step] : decodes) {
    const int32_t left = sequence.max_length - sequence.length();
    // A draft model reads the prompt only after the first token, which so comes no later.
    const bool first = reads && sequence.length() == sequence.prompt_tokens + 1;
    const int32_t most = first ? 0 : std::clamp(left - 1, 0, settings_.most);
    const bool behind = reads && sequence.drafter.requested == 0;
    offers.push_back({std::vector(most, usual_chance(sequence)),
                      behind ? unread_after(sequence, step) : 0, left});
  }
  const std::vector<int32_t> counts =
      policy_.to_make(offers, step_tokens_ - static_cast<int32_t>(decodes.size()));

  int32_t rows_left = step_tokens_;
  for (size_t i = 0; i < decodes.size(); ++i) {
    const auto& [sequence, step] = decodes[i];
    DraftRequest& request = step.next_drafts;
    request.count = within_pages(sequence, counts[i], pages);
    if (reads && request.count > 0) {
      int32_t& position = sequence.drafter.position;
      const int32_t least_length = sequence.length() - sequence.unverified;
      request.rows = unread_after(sequence, step);
      if (request.rows > std::min(rows_left, least_length)) {
        const int32_t known = static_cast<int32_t>(sequence.tokens.size()) - position;
        request = {.rows = std::clamp(known, 0, rows_left), .start = position};
      }
      position = request.count > 0 ? least_length : position + request.rows;
      rows_left -= request.rows;
    }
    sequence.take_pages(pages, request.count, step);
  }
}

DraftPolicy::Passes Speculator::passes_of(std::span<const Part> parts) const {
  DraftPolicy::Passes passes;
  if (settings_.source == Speculation::kNgram) return passes;
  for (const auto& [sequence, step] : parts) {
    const DraftRequest& request = step.next_drafts;
    const int32_t first = settings_.source == Speculation::kMtp
                              ? static_cast<int32_t>(step.tokens.size())
                              : request.rows;
    if (first == 0) continue;
    passes.count = std::max({passes.count, request.count, 1});
    passes.rows += first + std::max(request.count - 1, 0);
  }
  return passes;
}

DraftPolicy::Passes Speculator::plan(std::span<const Part> parts, int32_t rows, int32_t spare_rows,
                                     PagePool& pages) {
  std::vector<Part> sampled;
  std::vector<Part> decodes;
  for (const Part& part : parts) {
    const auto& [sequence, step] = part;
    if (!step.draws()) step.next_drafts.next_token = sequence.tokens[sequence.scheduled];
    if (step.draws()) sampled.push_back(part);
    if (step.draws() && step.tokens.size() == 1) decodes.push_back(part);
  }
  add_drafts(decodes, rows, spare_rows, pages);
  if (settings_.source == Speculation::kNgram) {  // they cost next to nothing to make
    for (const Part& part : sampled) part.step.next_drafts.count = settings_.most;
  } else {
    request_drafts(sampled, pages);
  }
  for (const auto& [sequence, step] : parts) sequence.drafter.requested = step.next_drafts.count;
  return passes_of(parts);
}

void Speculator::land(Sequence& sequence, std::span<const SampledToken> tokens, const Drafts& made,
                      bool offered, bool drafted, PagePool& pages) {
  DraftProgress& drafter = sequence.drafter;
  if (offered) {
    sequence.acceptance.learn(drafter.made, tokens);
    acceptance_.learn(drafter.made, tokens);
    learnt_ = true;
  } else {
    sequence.acceptance.fade();
  }
  drafter.made = made;
  if (settings_.source != Speculation::kDraftModel || sequence.ended) return;
  const auto known = static_cast<int32_t>(sequence.tokens.size());
  if (drafted) drafter.position = std::max(drafter.position, known);
  const int32_t full_pages = std::min(drafter.position, known) / kPageTokens;
  for (int32_t& page = drafter.marked_pages; page < full_pages; ++page) {
    pages.mark_drafted(sequence.pages[page]);
  }
}

void Speculator::measure(const StepResult& result, int32_t rows, DraftPolicy::Passes passes) {
  if (!std::exchange(learnt_, false)) acceptance_.fade();
  policy_.measure(result, rows, passes);
}

}  // namespace tandem
