#pragma once

// The ops, written naively in double precision. Each also bounds the error of fp32 arithmetic on
// its inputs; `stored_as` then adds the rounding of the result.

#include <vector>

#include "core/sampling.hpp"
#include "kernels/common/op_arguments.hpp"
#include "tests/backend/grid.hpp"

namespace tandem::test::reference {

/// `bias` is one row.
Bounded linear(const Grid& activation, const Grid& weight, const Grid& bias);
Bounded linear(const Bounded& activation, const Grid& weight);

Bounded add(const Grid& residual, const Grid& sum, const Grid& bias);

/// Normalises each run of `weight.cols` values.
Bounded rms_norm(const Grid& x, const Grid& weight, double epsilon);

Bounded swiglu(const Grid& gate, const Grid& up);
/// SwiGLU of the two halves of each row.
Bounded gated(const Bounded& both);

/// Turns each head of rows at the positions from `start` on. `frequencies` is one row.
Bounded rotate(const Bounded& heads, int start, const Grid& frequencies, double amplitude,
               bool neighbours = false);
/// Turns only as much of each head as `frequencies` covers.
Bounded rotate_first(Bounded heads, int64_t head_dim, int start, const Grid& frequencies,
                     double amplitude);

/// `queries` are at the positions from `start` on, and `keys` and `values` from 0. The softmax's
/// weights, of which the largest is 1, may be rounded to `weight_type` before they meet the values.
Bounded attend(const Bounded& queries, int start, const Bounded& keys, const Bounded& values,
               const std::vector<int32_t>& first_query, double scale, DType weight_type);

/// `logits` is one row, and `bias` one row or empty. It stands in for `router.bias`.
std::vector<ExpertChoice> route(const Grid& logits, const Router& router, const Grid& bias);

struct History {
  std::vector<int32_t> prompt;
  std::vector<int32_t> output;
};

/// After penalties and temperature; -infinity where a filter drops the token. `logits` is one row.
std::vector<double> filtered_scores(const Grid& logits, const SamplingSettings& settings,
                                    const History& history = {});

int32_t sample(const Grid& logits, const SamplingSettings& settings, int position,
               const History& history = {});

Bounded log_softmax(const Grid& logits);

/// Ids from the highest value down, the lowest id first on a tie.
std::vector<int32_t> ranking(const std::vector<double>& values);

}  // namespace tandem::test::reference
