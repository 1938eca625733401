#pragma once

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "tests/backend/device.hpp"

namespace tandem::test {

struct AttentionStorage {
  DType kv_type;
  /// Whether rows start on 16 bytes. Only then does a GPU use tensor cores, where it can.
  bool aligned = false;
};

/// The CPU keeps its cache in any type. A GPU keeps it in its activation type, and has two sets of
/// kernels.
std::vector<AttentionStorage> attention_storages(DType activation);

/// Values that an FP8 cache holds exactly: in each `part` of a row's columns, codes of which the
/// largest is 448, times a power of two.
Grid float8_grid(std::mt19937& random, int64_t rows, int64_t cols, int64_t part);

struct AttentionShape {
  int32_t head_dim;
  std::vector<int32_t> first_query;  // as in HeadGroups
  AttentionStorage storage;

  int64_t query_cols() const { return int64_t{first_query.back()} * head_dim; }
  int64_t kv_cols() const { return (std::ssize(first_query) - 1) * head_dim; }
};

std::string describe(const AttentionShape& shape);

/// The arguments of Rotation, on the host. An empty grid turns that part off.
struct Turning {
  Grid frequencies;
  float amplitude = 1;
  Grid query_norm;
  Grid key_norm;
};

/// Drives rotate_and_store and attend over a cache whose pages are shuffled and start as NaN.
class AttentionLayer {
 public:
  /// Positions of the sequence with that index.
  struct Part {
    int sequence;
    Range positions;
  };

  static constexpr Part kPadding{-1, {0, 1}};

  /// Takes the arguments of Backend::attend.
  using Attend = std::function<void(const Batch&, TensorView, const HeadGroups&, const KvCache&,
                                    float, TensorView)>;

  struct Result {
    Grid queries;  // as turned
    Grid out;
  };

  /// Each of `sequences` is [positions, queries then keys then values].
  AttentionLayer(Device& device, AttentionShape shape, std::vector<Grid> sequences,
                 Turning turning = {});

  /// Calls `attend` from now on, in place of the backend's op.
  void attend_with(Attend attend) { attend_ = std::move(attend); }

  /// Puts these parts into the cache, and skips their attention.
  void store(const std::vector<Part>& parts);

  /// Runs one step, and returns the rows of each part.
  std::vector<Result> step(const std::vector<Part>& parts);

  /// Runs one step, and compares both ops with the reference.
  testing::AssertionResult step_matches(const std::vector<Part>& parts);

 private:
  DType weight_type() const;
  Bounded turned(const Grid& heads, int start, const Grid& norm) const;

  Device& device_;
  AttentionShape shape_;
  std::vector<Grid> sequences_;
  Turning turning_;
  float scale_;
  Attend attend_;
  std::vector<std::vector<int32_t>> pages_;  // of each sequence
  KvCache cache_{};
};

/// One row of frequencies, as a model with `rope_theta` 10000 has them.
Grid rotary_frequencies(int head_dim);

}  // namespace tandem::test
