#include "kernels/cpu/sampling.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numbers>

namespace tandem::cpu {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

/// Fills `best` with the highest values and their indices: best first, the earliest on a tie.
int select_best(std::span<const float> values, std::span<RankedToken> best) {
  if (best.empty()) return 0;
  size_t count = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    if (count == best.size() && !(values[i] > best.back().value)) continue;
    count = std::min(count + 1, best.size());
    size_t place = count - 1;
    for (; place > 0 && best[place - 1].value < values[i]; --place) best[place] = best[place - 1];
    best[place] = {static_cast<int32_t>(i), values[i]};
  }
  return static_cast<int>(count);
}

/// The earliest on a tie. std::max_element has each step wait for a load, and is far slower.
size_t index_of_highest(std::span<const float> values) {
  RankedToken best[1];
  select_best(values, best);
  return best[0].id;
}

/// `scores` begin at `first_id`. Most of a mask's words allow all or nothing.
void rule_out(const AllowedTokens& allowed, int32_t first_id, std::span<float> scores) {
  for (size_t at = 0; at < scores.size();) {
    const size_t id = first_id + at;
    if (allowed.mask == nullptr || id % 32 != 0 || at + 32 > scores.size()) {
      if (!allowed.has(static_cast<int32_t>(id))) scores[at] = kMasked;
      ++at;
      continue;
    }
    const uint32_t word = allowed.mask[id / 32];
    if (word == 0) std::fill_n(&scores[at], 32, kMasked);
    for (uint32_t banned = word == 0 ? 0 : ~word; banned != 0; banned &= banned - 1) {
      scores[at + std::countr_zero(banned)] = kMasked;
    }
    at += 32;
  }
}

/// The index that wins the draw among the scores from `cutoff` up. Ids must ascend on a tie.
size_t winner(std::span<const float> scores, float cutoff, const Draw& draw, auto id_of) {
  if (draw.settings.greedy()) return index_of_highest(scores);
  const uint64_t key = draw_key(draw.settings.seed, draw.position);
  size_t best = 0;
  float best_total = kMinusInfinity;
  for (size_t i = 0; i < scores.size(); ++i) {
    if (scores[i] < cutoff) continue;
    const uint32_t bits = noise_bits(key, id_of(i));
    // The noise is below this bound, which spares nearly every token its two logarithms.
    const float bound = static_cast<float>(std::countl_zero(bits) + 2) * std::numbers::ln2_v<float>;
    if (scores[i] + bound < best_total) continue;
    const float total = scores[i] + gumbel(bits);
    if (total > best_total) {
      best = i;
      best_total = total;
    }
  }
  return best;
}

/// Calls visit(place, index) for each contender, as Backend::propose defines them, until it returns
/// true. Returns the last one's index.
size_t for_contenders(std::span<const float> scores, const Draw& draw, auto id_of, auto visit) {
  const float best = scores[index_of_highest(scores)];
  size_t index = winner(scores, kMinusInfinity, draw, id_of);
  for (int place = 0; !visit(place, index) && scores[index] < best && place + 1 < kMaxCandidates;
       ++place) {
    index = winner(scores, std::nextafter(scores[index], best), draw, id_of);
  }
  return index;
}

}  // namespace

float Sampler::cutoff(std::span<const float> scores, const SamplingSettings& settings) {
  if (!settings.filtered()) return kMinusInfinity;
  const float max = std::ranges::max(scores);
  float lowest = kMinusInfinity;
  if (settings.top_k > 0 && static_cast<size_t>(settings.top_k) < scores.size()) {
    sorted_.resize(settings.top_k);
    std::ranges::partial_sort_copy(scores, sorted_, std::greater());
    lowest = sorted_.back();
  }
  if (settings.top_p < 1) {
    double total = 0;
    for (const float score : scores) total += score >= lowest ? std::exp(score - max) : 0;
    // The tokens below this hold less than 1 - top_p between them, so they need no sorting.
    const double negligible = (1 - settings.top_p) * total / static_cast<double>(scores.size());
    lowest = std::max(lowest, max + static_cast<float>(std::log(negligible / 2)));
    sorted_.clear();
    std::ranges::copy_if(scores, std::back_inserter(sorted_), [&](float s) { return s >= lowest; });
    std::ranges::sort(sorted_, std::greater());
    double likelier = 0;
    for (const float score : sorted_) {
      lowest = score;
      likelier += std::exp(score - max);
      if (likelier >= settings.top_p * total) break;
    }
  }
  return settings.min_p > 0 ? std::max(lowest, max + std::log(settings.min_p)) : lowest;
}

void Sampler::propose(const VectorKernels& kernels, const LogitShard& shard, const Draw& draw,
                      float* scores, Proposal& proposal) {
  const SamplingSettings& settings = draw.settings;
  const size_t count = shard.logits.size();
  const LogitSummary summary = kernels.summarise(shard.logits.data(), count);
  proposal = {.max_logit = summary.max,
              .exp_sum = summary.exp_sum,
              .finite = std::isfinite(summary.exp_sum) ? 1 : 0};
  if (count == 0 || proposal.finite == 0) return;

  const int wanted = std::min(settings.top_logprobs, kMaxTopLogprobs);
  proposal.top_count = select_best(shard.logits, std::span(proposal.top, wanted));
  for (int i = 0; i < proposal.top_count; ++i) proposal.top[i].id += shard.first_id;

  std::span<const float> scored = shard.logits;
  if (shard.history != nullptr || !settings.greedy() || !draw.biases.empty() ||
      !draw.allowed.all()) {
    const auto score = [&](size_t i, float bias, uint32_t pending) {
      const uint32_t history = shard.history ? shard.history[i] + pending : 0;
      scores[i] = score_of(scored[i] + bias, history, settings);
    };
    const auto rescore = [&](int32_t id, float bias) {
      const size_t i = int64_t{id} - shard.first_id;
      if (i < count) score(i, bias, draw.pending.times(id));
    };
    const bool changed = shard.history != nullptr || !settings.greedy();
    if (!changed) std::ranges::copy(scored, scores);
    for (size_t i = 0; changed && i < count; ++i) score(i, 0, 0);
    for (int32_t i = 0; i < draw.pending.count; ++i) rescore(draw.pending.ids[i], 0);
    for (const RankedToken& bias : draw.biases) rescore(bias.id, bias.value);
    if (!draw.allowed.all()) rule_out(draw.allowed, shard.first_id, {scores, count});
    scored = {scores, count};
  }
  const auto add_candidate = [&](size_t index) {
    const int at = proposal.candidate_count++;
    proposal.ids[at] = shard.first_id + static_cast<int32_t>(index);
    proposal.logits[at] = shard.logits[index];
    proposal.scores[at] = scored[index];
  };
  const auto id_of = [&](size_t index) { return shard.first_id + static_cast<int32_t>(index); };
  if (shard.whole || !settings.filtered()) {
    return add_candidate(winner(scored, cutoff(scored, settings), draw, id_of));
  }
  if (settings.needs_masses()) {
    for_contenders(scored, draw, id_of, [&](int, size_t index) {
      add_candidate(index);
      return false;
    });
    return;
  }
  RankedToken best[kMaxCandidates];
  const int found = select_best(scored, best);
  const float kth = best[std::clamp(settings.top_k, 1, found) - 1].value;
  for (int i = 0; i < found && best[i].value >= kth; ++i) add_candidate(best[i].id);
}

bool Sampler::collect(const Reports& reports) {
  top_.clear();
  ids_.clear();
  logits_.clear();
  scores_.clear();
  for (int shard = 0; shard < reports.shards; ++shard) {
    const Proposal& from = reports.proposals[shard * reports.stride];
    if (from.finite == 0) return false;
    top_.insert(top_.end(), from.top, from.top + from.top_count);
    ids_.insert(ids_.end(), from.ids, from.ids + from.candidate_count);
    logits_.insert(logits_.end(), from.logits, from.logits + from.candidate_count);
    scores_.insert(scores_.end(), from.scores, from.scores + from.candidate_count);
  }
  return true;
}

void Sampler::weigh(const Reports& reports, std::span<const float> scores, const Draw& draw,
                    Masses& masses) {
  masses = {};
  if (!draw.settings.needs_masses() || draw.settings.top_p >= 1 || !collect(reports)) return;
  sorted_.clear();  // the contenders' scores, which ascend
  for_contenders(
      scores_, draw, [&](size_t i) { return ids_[i]; },
      [&](int, size_t index) {
        sorted_.push_back(scores_[index]);
        return false;
      });
  const float best = sorted_.back();
  double between[kMaxCandidates + 1] = {};  // by the number of contenders below
  for (const float score : scores) {
    const size_t below =
        score <= sorted_[0] ? 0 : std::ranges::lower_bound(sorted_, score) - sorted_.begin();
    between[below] += score == best ? 1 : std::exp(score - best);
  }
  double above = 0;
  for (size_t place = sorted_.size(); place > 0; --place) {
    masses.above[place - 1] = static_cast<float>(above += between[place]);
  }
  masses.total = static_cast<float>(above + between[0]);
}

size_t Sampler::first_kept(const Reports& reports, const Masses* masses, const Draw& draw) const {
  const SamplingSettings& settings = draw.settings;
  const float lowest =
      settings.min_p > 0 ? std::ranges::max(scores_) + std::log(settings.min_p) : kMinusInfinity;
  return for_contenders(
      scores_, draw, [&](size_t i) { return ids_[i]; },
      [&](int place, size_t index) {
        double total = 0;
        double above = 0;
        for (int shard = 0; shard < reports.shards; ++shard) {
          total += masses[shard * reports.stride].total;
          above += masses[shard * reports.stride].above[place];
        }
        return scores_[index] >= lowest && (settings.top_p >= 1 || above < settings.top_p * total);
      });
}

SampledToken Sampler::decide(const Reports& reports, const Masses* masses, const Draw& draw) {
  if (!collect(reports)) return {};
  float max = kMinusInfinity;
  for (int shard = 0; shard < reports.shards; ++shard) {
    max = std::max(max, reports.proposals[shard * reports.stride].max_logit);
  }
  float exp_sum = 0;
  for (int shard = 0; shard < reports.shards; ++shard) {
    const Proposal& from = reports.proposals[shard * reports.stride];
    exp_sum += from.exp_sum * std::exp(from.max_logit - max);
  }
  const auto logprob_of = [&](float logit) { return logit - max - std::log(exp_sum); };
  const size_t chosen = draw.settings.needs_masses() && reports.shards > 1
                            ? first_kept(reports, masses, draw)
                            : winner(scores_, cutoff(scores_, draw.settings), draw,
                                     [&](size_t i) { return ids_[i]; });

  SampledToken token{.id = ids_[chosen], .logprob = logprob_of(logits_[chosen]), .finite = 1};
  std::ranges::sort(top_, [](RankedToken a, RankedToken b) {
    return a.value != b.value ? a.value > b.value : a.id < b.id;
  });
  token.top_count =
      std::min({draw.settings.top_logprobs, kMaxTopLogprobs, static_cast<int>(top_.size())});
  for (int i = 0; i < token.top_count; ++i) token.top[i] = {top_[i].id, logprob_of(top_[i].value)};
  return token;
}

}  // namespace tandem::cpu
