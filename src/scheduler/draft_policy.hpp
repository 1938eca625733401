#pragma once

// How many drafts pay, from what earlier ones gained and cost.

#include <array>
#include <deque>
#include <map>
#include <span>
#include <vector>

#include "scheduler/step.hpp"

namespace tandem {

/// The time of a pass over a model by its rows, from recent measurements.
class CostCurve {
 public:
  explicit CostCurve(double doubling_rows) : doubling_rows_(doubling_rows) {}

  /// `step` counts up. Old measurements are dropped, as contexts and other loads change.
  void add(double rows, double seconds, int64_t step);
  bool empty() const { return points_.empty(); }
  /// Whether passes of about so many rows have been measured.
  bool knows(double rows) const;
  /// It must not be empty.
  double operator()(double rows) const;

 private:
  struct Point {
    double rows;
    double seconds;
  };
  struct Bucket {
    std::deque<Point> latest;
    int64_t step;
  };

  double doubling_rows_;
  std::map<int, Bucket> buckets_;
  std::vector<Point> points_;  // one for each bucket
};

/// How often recent drafts were right, given that those before them were.
class Acceptance {
 public:
  /// About the last `window` drafts count, beside a prior that is worth `prior_weight` of them.
  Acceptance(double window, double prior_weight) : window_(window), prior_weight_(prior_weight) {}

  /// `tokens` are those that followed. Drafts that no row verified count too, as far as known.
  void learn(const Drafts& drafts, std::span<const SampledToken> tokens);
  /// In a step with no drafts. It lets them be tried again some day.
  void fade();

  double rate(double prior) const { return rate_of(all_, prior); }
  /// Of drafts to which their drafter gave about that chance.
  double rate_at(float chance, double prior) const;

 private:
  static constexpr int kBins = 8;

  struct Count {
    double right = 0;
    double all = 0;
  };

  static int bin_of(float chance);
  double rate_of(Count count, double prior) const;
  void add(Count& count, bool right) const;

  double window_;
  double prior_weight_;
  Count all_;
  std::array<Count, kBins> by_chance_;
};

/// The drafts that one decoding sequence could have.
struct DraftOffer {
  std::vector<double> chances;  // each given that those before it are right
  int32_t unread = 0;           // tokens that a draft model would first have to read
  int32_t tokens_left = 0;      // at most
};

/// Picks the drafts that give the most tokens a second, and none where they would lose.
class DraftPolicy {
 public:
  explicit DraftPolicy(const DraftSettings& settings);

  /// What the drafter ran in a step.
  struct Passes {
    int32_t count = 0;
    int32_t rows = 0;  // in all
  };
  void measure(const StepResult& result, int32_t rows, Passes passes);

  // Both take an offer for each decoding sequence and return a count for each, `budget` at most in
  // all.

  /// Of drafts that exist, for a step that has `rows` without them.
  std::vector<int32_t> to_verify(std::span<const DraftOffer> offers, int32_t rows,
                                 int32_t budget) const;
  /// For the next step.
  std::vector<int32_t> to_make(std::span<const DraftOffer> offers, int32_t budget) const;

 private:
  double pass_seconds(double rows) const;
  double catch_up_seconds(const DraftOffer& offer) const;

  DraftSettings settings_;
  CostCurve target_;
  CostCurve drafter_;
};

}  // namespace tandem
