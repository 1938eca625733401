#pragma once

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "tests/backend/attention_layer.hpp"

namespace tandem::test {

struct MlaShape {
  int32_t heads;
  int32_t latent;  // a multiple of 8
  int32_t rotary;
  int32_t plain;
  int32_t value;
  AttentionStorage storage;
  DType stored = DType::kBFloat16;  // of the up projection
  int64_t scale_rows = 0;
  int64_t scale_cols = 0;

  MatrixFormat keys() const { return {latent, plain, {stored, scale_rows, scale_cols}, heads}; }
  MatrixFormat values() const { return {value, latent, {stored, scale_rows, scale_cols}, heads}; }
  OpLimits limits(int64_t rows) const;
};

std::string describe(const MlaShape& shape);

/// Drives MLA's ops over random sequences, in a cache whose pages are shuffled and
/// start as NaN. Until `turn` is called the cache's contents are known exactly, for tight bounds.
class MlaLayer {
 public:
  using Part = AttentionLayer::Part;

  enum class Op { kNone, kAttendAbsorbed, kAttendLatent };

  /// Takes the arguments of Backend::attend_absorbed.
  using Attend =
      std::function<void(const Batch&, TensorView, TensorView, const KvCache&, float, TensorView)>;

  struct Result {
    Grid queries;  // as turned
    Grid out;
  };

  MlaLayer(Device& device, const MlaShape& shape, const std::vector<int>& lengths,
           std::mt19937 random);

  /// Gives the rotation and the norm something to do. Precedes any step.
  void turn(bool neighbours);

  /// Calls `attend` from now on, in place of the backend's attend_absorbed.
  void attend_with(Attend attend) { attend_ = std::move(attend); }

  /// Stores the keys and runs `op`, and returns the rows of each part.
  std::vector<Result> step(Op op, const std::vector<Part>& parts);

  /// For a backend that expands the cache, and so rounds each head's keys and values.
  void expect_expansion() { expands_ = true; }

  /// Runs one step, and compares both ops with the reference. Padding must give zeros.
  testing::AssertionResult step_matches(Op op, const std::vector<Part>& parts);

 private:
  struct Sequence {
    Grid queries;   // [positions, heads × (plain + rotary)]
    Grid absorbed;  // [positions, heads × latent]
    Grid keys;      // [positions, latent + rotary]
    std::vector<int32_t> pages;
  };

  TensorView put(Grid Sequence::*input, const std::vector<Part>& parts, int64_t rows);
  int margin() const;
  Bounded turned(const Grid& rotary, int start) const;
  Bounded expected_queries(const Part& part) const;
  Bounded expected_keys(const Part& part) const;
  Bounded expected_out(Op op, const Part& part, const Grid& queries) const;

  Device& device_;
  MlaShape shape_;
  std::mt19937 random_;
  std::vector<Sequence> sequences_;
  Stack keys_;
  Stack values_;
  MlaWeights weights_;
  float scale_;
  bool turns_ = false;
  bool expands_ = false;
  Grid frequencies_;
  Grid norm_;
  MlaRotation rotation_;
  KvCache cache_;
  Attend attend_ = [this](const auto&... arguments) { device_->attend_absorbed(arguments...); };
};

}  // namespace tandem::test
