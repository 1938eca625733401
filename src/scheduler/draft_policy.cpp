#include "scheduler/draft_policy.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tandem {
namespace {

constexpr int64_t kStepsRemembered = 512;
constexpr size_t kSamplesKept = 3;
/// Drafts must promise this much more than none, as every figure here is an estimate.
constexpr double kLeastGain = 1.03;
/// Of the target's time, until the drafter's is measured.
constexpr double kUsualDrafterCost = 0.1;
/// The steps over which reading a sequence's earlier tokens must pay for itself.
constexpr int32_t kMostPaybackSteps = 128;

struct Pick {
  double gain;  // the tokens that it is expected to add
  size_t offer;
  int32_t depth;
};

/// The likeliest first, so that a sequence's own are in order.
std::vector<Pick> ranked_drafts(std::span<const DraftOffer> offers, int32_t budget) {
  std::vector<Pick> picks;
  for (size_t offer = 0; offer < offers.size(); ++offer) {
    double gain = 1;
    int32_t depth = 0;
    for (const double chance : offers[offer].chances) {
      picks.push_back({gain *= chance, offer, depth++});
    }
  }
  std::ranges::stable_sort(picks, std::greater(), &Pick::gain);
  picks.resize(std::min<size_t>(picks.size(), std::max(budget, 0)));
  return picks;
}

std::vector<int32_t> counts_of(std::span<const Pick> picks, size_t offers) {
  std::vector<int32_t> counts(offers);
  for (const Pick& pick : picks) ++counts[pick.offer];
  return counts;
}

/// The run of first `picks` with the most tokens a second, if that is above `least_rate`.
/// `seconds_with(pick, count)` is called for each in turn.
std::vector<int32_t> best_counts(std::span<const Pick> picks, size_t offers, double least_rate,
                                 const auto& seconds_with) {
  auto tokens = static_cast<double>(offers);
  size_t best = 0;
  for (size_t count = 1; count <= picks.size(); ++count) {
    tokens += picks[count - 1].gain;
    const double rate = tokens / seconds_with(picks[count - 1], static_cast<double>(count));
    if (rate <= least_rate) continue;
    least_rate = rate;
    best = count;
  }
  return counts_of(picks.first(best), offers);
}

}  // namespace

void CostCurve::add(double rows, double seconds, int64_t step) {
  // Each count up to 8 has a bucket of its own.
  Bucket& bucket = buckets_[static_cast<int>(std::lround(6 * std::log2(rows)))];
  bucket.step = step;
  bucket.latest.push_back({rows, seconds});
  if (bucket.latest.size() > kSamplesKept) bucket.latest.pop_front();
  std::erase_if(buckets_,
                [&](const auto& one) { return one.second.step < step - kStepsRemembered; });

  points_.clear();
  for (const auto& [number, one] : buckets_) {
    std::vector<Point> sorted(one.latest.begin(), one.latest.end());
    std::ranges::sort(sorted, {}, &Point::seconds);
    points_.push_back(sorted[(sorted.size() - 1) / 2]);
  }
  // A disturbed measurement is too long, and might never be repeated. But more rows take no less
  // time, nor more for each.
  for (size_t i = points_.size() - 1; i > 0; --i) {
    points_[i - 1].seconds = std::min(points_[i - 1].seconds, points_[i].seconds);
  }
  for (size_t i = 1; i < points_.size(); ++i) {
    const Point& fewer = points_[i - 1];
    points_[i].seconds = std::min(points_[i].seconds, fewer.seconds * points_[i].rows / fewer.rows);
  }
}

bool CostCurve::knows(double rows) const {
  return std::ranges::any_of(points_, [&](Point point) {
    return std::max(point.rows, rows) < 1.5 * std::min(point.rows, rows);
  });
}

double CostCurve::operator()(double rows) const {
  const auto above = std::ranges::lower_bound(points_, rows, {}, &Point::rows);
  if (above == points_.begin() || above == points_.end()) {
    const Point& nearest = above == points_.end() ? points_.back() : *above;
    return nearest.seconds * (rows - 1 + doubling_rows_) / (nearest.rows - 1 + doubling_rows_);
  }
  const Point& below = *std::prev(above);
  return std::lerp(below.seconds, above->seconds, (rows - below.rows) / (above->rows - below.rows));
}

int Acceptance::bin_of(float chance) {
  return chance > 0 ? static_cast<int>(std::min(chance * kBins, kBins - 1.0F)) : 0;
}

double Acceptance::rate_of(Count count, double prior) const {
  return (count.right + prior_weight_ * prior) / (count.all + prior_weight_);
}

double Acceptance::rate_at(float chance, double prior) const {
  return rate_of(by_chance_[bin_of(chance)], prior);
}

void Acceptance::add(Count& count, bool right) const {
  const double kept = 1 - 1 / window_;
  count = {count.right * kept + (right ? 1 : 0), count.all * kept + 1};
}

void Acceptance::learn(const Drafts& drafts, std::span<const SampledToken> tokens) {
  if (drafts.count == 0) add(all_, false);
  for (int32_t i = 0; i < std::min<int64_t>(drafts.count, std::ssize(tokens)); ++i) {
    const bool right = drafts.ids[i] == tokens[i].id;
    add(all_, right);
    add(by_chance_[bin_of(drafts.chances[i])], right);
  }
}

void Acceptance::fade() {
  const double kept = 1 - 0.5 / window_;
  all_ = {all_.right * kept, all_.all * kept};
}

DraftPolicy::DraftPolicy(const DraftSettings& settings)
    : settings_(settings), target_(settings.doubling_rows), drafter_(settings.doubling_rows) {}

void DraftPolicy::measure(const StepResult& result, int32_t rows, Passes passes) {
  if (!(result.seconds > result.drafting_seconds)) return;
  target_.add(rows, result.seconds - result.drafting_seconds, result.step);
  if (passes.count == 0) return;
  drafter_.add(1.0 * passes.rows / passes.count, result.drafting_seconds / passes.count,
               result.step);
}

double DraftPolicy::pass_seconds(double rows) const {
  if (rows == 0 || settings_.source == Speculation::kNgram) return 0;
  return drafter_.empty() ? kUsualDrafterCost * target_(rows) : drafter_(rows);
}

/// Spread over the steps that may follow.
double DraftPolicy::catch_up_seconds(const DraftOffer& offer) const {
  return pass_seconds(offer.unread) / std::clamp(offer.tokens_left / 2, 1, kMostPaybackSteps);
}

std::vector<int32_t> DraftPolicy::to_verify(std::span<const DraftOffer> offers, int32_t rows,
                                            int32_t budget) const {
  const std::vector<Pick> picks = ranked_drafts(offers, budget);
  if (!settings_.adaptive) return counts_of(picks, offers.size());
  const auto decodes = static_cast<double>(offers.size());
  // A step without drafts gives the figure that they have to beat.
  if (picks.empty() || !target_.knows(decodes)) return counts_of({}, offers.size());
  const int32_t passes = std::ranges::max(picks, {}, &Pick::depth).depth + 1;
  const double plain = target_(decodes) + passes * pass_seconds(decodes);
  // Beside a prompt, another row costs what one of the prompt's does.
  return best_counts(
      picks, offers.size(), kLeastGain * decodes / plain,
      [&](const Pick&, double count) { return plain + target_(rows + count) - target_(rows); });
}

std::vector<int32_t> DraftPolicy::to_make(std::span<const DraftOffer> offers,
                                          int32_t budget) const {
  std::vector<Pick> picks = ranked_drafts(offers, budget);
  if (!settings_.adaptive) return counts_of(picks, offers.size());
  const auto decodes = static_cast<double>(offers.size());
  if (!target_.knows(decodes)) return counts_of({}, offers.size());
  std::erase_if(picks, [&](const Pick& pick) {
    const DraftOffer& offer = offers[pick.offer];
    return catch_up_seconds(offer) > offer.chances[0] * target_(decodes) / decodes;
  });

  // An MTP layer's first pass runs in any case.
  const bool mtp = settings_.source == Speculation::kMtp;
  double drafting = mtp ? pass_seconds(decodes) : 0;
  const double plain = target_(decodes) + drafting;
  std::array<double, kMaxDraftTokens> pass_rows{};
  const auto seconds_with = [&](const Pick& pick, double count) {
    double& rows = pass_rows[pick.depth];
    if (pick.depth > 0 || !mtp) drafting += pass_seconds(rows + 1) - pass_seconds(rows);
    if (pick.depth == 0) drafting += catch_up_seconds(offers[pick.offer]);
    ++rows;
    return target_(decodes + count) + drafting;
  };
  return best_counts(picks, offers.size(), kLeastGain * decodes / plain, seconds_with);
}

}  // namespace tandem
