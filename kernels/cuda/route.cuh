#pragma once

// The routers. A warp takes a row, and sums in a fixed order, so all ranks choose the same experts.

#include <limits>

#include "kernels/cuda/experts.hpp"
#include "kernels/cuda/tiles.cuh"

namespace tandem::cuda::routing {

static_assert(kMaxChosenExperts <= kWarpSize, "a lane keeps each choice");

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// Orders by value, and then by the lowest index. It is never 0.
using Key = unsigned long long;

__device__ inline Key key_of(float value, int index) {
  return Key{order_key(value)} << 32 | ~static_cast<unsigned>(index);
}

__device__ inline int index_of(Key key) { return static_cast<int>(~static_cast<unsigned>(key)); }

/// Each lane fills, and later reads, every 32nd score.
__device__ inline void score(const float* logits, int experts, bool sigmoid, float* scores) {
  float largest = -kInfinity;
  for (int i = this_lane(); i < experts; i += kWarpSize) {
    const float logit = logits[i];
    scores[i] = sigmoid ? 1 / (1 + expf(-logit)) : logit;
    largest = fmaxf(largest, logit);
  }
  if (sigmoid) return;
  largest = warp_reduce(largest, Max{});
  float sum = 0;
  for (int i = this_lane(); i < experts; i += kWarpSize)
    sum += scores[i] = expf(scores[i] - largest);
  sum = warp_reduce(sum, Sum{});
  for (int i = this_lane(); i < experts; i += kWarpSize) scores[i] /= sum;
}

/// Clears the keys of the experts in all but the best groups.
__device__ inline void drop_groups(const Router& router, int experts, const float* ranks,
                                   Key* group_keys, Key* keys) {
  const int size = experts / router.groups;
  for (int group = this_lane(); group < router.groups; group += kWarpSize) {
    float best = -kInfinity;
    float second = -kInfinity;
    // Each lane starts elsewhere in its group, and so in another bank.
    for (int i = 0, at = group % size; i < size; ++i, at = at + 1 < size ? at + 1 : 0) {
      const float rank = ranks[group * size + at];
      second = fmaxf(second, fminf(best, rank));
      best = fmaxf(best, rank);
    }
    group_keys[group] = key_of(router.group_leaders > 1 && size > 1 ? best + second : best, group);
  }
  __syncwarp();
  for (int i = this_lane(); i < experts; i += kWarpSize) {
    const Key own = group_keys[i / size];
    int better = 0;
    for (int group = 0; group < router.groups; ++group) better += group_keys[group] > own ? 1 : 0;
    if (better >= router.kept_groups) keys[i] = 0;
  }
}

/// The shared memory of one warp.
constexpr size_t shared_bytes(const RouteStep& step) {
  return (step.logits.cols + step.router.groups) * sizeof(Key) +
         2 * step.logits.cols * sizeof(float);
}

/// Fills that row of `choices`.
__device__ inline void route_row(const RouteStep& step, int row, void* shared,
                                 ExpertChoice* choices) {
  const Router& router = step.router;
  const auto experts = static_cast<int>(step.logits.cols);
  Key* keys = static_cast<Key*>(shared);
  Key* group_keys = keys + experts;
  auto* scores = reinterpret_cast<float*>(group_keys + router.groups);
  float* ranks = scores + experts;
  const int lane = this_lane();
  const auto choose = [&](int expert, float weight) {
    if (lane < router.chosen) choices[row * router.chosen + lane] = {expert, weight};
  };
  if (sequence_of(step.batch, row).is_padding()) return choose(-1, 0);

  score(static_cast<const float*>(step.logits.data) + row * step.logits.stride, experts,
        router.sigmoid, scores);
  bool has_nan = false;
  for (int i = lane; i < experts; i += kWarpSize) {
    ranks[i] = scores[i] + (router.bias != nullptr ? router.bias[i] : 0.0F);
    keys[i] = key_of(ranks[i], i);
    has_nan = has_nan || isnan(ranks[i]);
  }
  if (__any_sync(kWholeWarp, has_nan)) return choose(lane, std::numeric_limits<float>::quiet_NaN());
  __syncwarp();
  if (router.kept_groups < router.groups) drop_groups(router, experts, ranks, group_keys, keys);

  int expert = 0;
  Key last = ~Key{0};
  for (int choice = 0; choice < router.chosen; ++choice) {
    Key best = 0;
    for (int i = lane; i < experts; i += kWarpSize) {
      if (keys[i] < last) best = Max{}(best, keys[i]);
    }
    last = warp_reduce(best, Max{});
    if (lane == choice) expert = index_of(last);
  }
  float weight = lane < router.chosen ? scores[expert] : 0.0F;
  if (router.normalise) weight /= warp_reduce(weight, Sum{}) + 1e-20F;
  choose(expert, weight * router.scale);
}

}  // namespace tandem::cuda::routing
