#include "kernels/cpu/scalar_kernels.hpp"

#include <algorithm>
#include <cmath>

namespace tandem::cpu {
namespace {

/// Returns their sum, which is NaN if any is.
float write_scores(std::span<const float> logits, bool sigmoid, float* scores) {
  const float max = *std::ranges::max_element(logits);
  float total = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    scores[i] = sigmoid ? 1 / (1 + std::exp(-logits[i])) : std::exp(logits[i] - max);
    total += scores[i];
  }
  for (size_t i = 0; i < logits.size() && !sigmoid; ++i) scores[i] /= total;
  return total;
}

/// Closes the best entry that is open, and returns its index.
int take_best(const float* merits, bool* open, int count) {
  int best = static_cast<int>(std::find(open, open + count, true) - open);
  for (int i = best + 1; i < count; ++i) {
    if (open[i] && merits[i] > merits[best]) best = i;
  }
  open[best] = false;
  return best;
}

float group_merit(std::span<const float> merits, int leaders) {
  float first = -INFINITY;
  float second = -INFINITY;
  for (const float merit : merits) {
    second = std::max(second, std::min(first, merit));
    first = std::max(first, merit);
  }
  return leaders == 1 ? first : first + second;
}

/// Opens the experts of the best groups, and closes the others.
void open_kept_groups(std::span<const float> merits, const Router& router, bool* open) {
  const size_t size = merits.size() / router.groups;
  float group_merits[kMaxExperts];
  bool group_open[kMaxExperts];
  for (int group = 0; group < router.groups; ++group) {
    group_merits[group] = group_merit(merits.subspan(group * size, size), router.group_leaders);
    group_open[group] = true;
  }
  std::fill_n(open, merits.size(), false);
  for (int i = 0; i < router.kept_groups; ++i) {
    std::fill_n(open + take_best(group_merits, group_open, router.groups) * size, size, true);
  }
}

}  // namespace

void route(std::span<const float> logits, const Router& router, ExpertChoice* choices) {
  const auto experts = static_cast<int>(logits.size());
  float scores[kMaxExperts];
  if (std::isnan(write_scores(logits, router.sigmoid, scores))) {
    for (int i = 0; i < router.chosen; ++i) choices[i] = {i, NAN};
    return;
  }
  float merits[kMaxExperts];
  for (int i = 0; i < experts; ++i) {
    merits[i] = router.bias != nullptr ? scores[i] + router.bias[i] : scores[i];
  }
  bool open[kMaxExperts];
  open_kept_groups({merits, logits.size()}, router, open);

  float total = 0;
  for (int i = 0; i < router.chosen; ++i) {
    const int expert = take_best(merits, open, experts);
    choices[i] = {expert, scores[expert]};
    total += scores[expert];
  }
  const float divisor = router.normalise ? total + 1e-20F : 1;
  for (int i = 0; i < router.chosen; ++i) {
    choices[i].weight = choices[i].weight / divisor * router.scale;
  }
}

}  // namespace tandem::cpu
