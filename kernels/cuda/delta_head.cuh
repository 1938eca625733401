#pragma once

// One value head of Gated DeltaNet, in a block. Its matrix stays in registers for the whole step,
// transposed to [value, key], as the accumulators of GEMMs: a warp holds 16 values of every key.
//
// A chunk of up to 16 tokens runs on tensor cores. With g the running sum of log decays and S the
// matrix before the chunk, the corrections u solve a triangular system:
//
//     u[i] = beta[i] (v[i] - exp(g[i]) Sᵀk[i] - sum over j < i of exp(g[i] - g[j]) k[i]·k[j] u[j])
//     out[i] = exp(g[i]) Sᵀq[i] + sum over j <= i of exp(g[i] - g[j]) q[i]·k[j] u[j]

#include "kernels/common/delta_rule.hpp"
#include "kernels/cuda/tiles.cuh"

namespace tandem::cuda::delta {

inline constexpr int kSquares = kMaxDeltaDim / kSquare;
inline constexpr int kWarps = kSquares;
inline constexpr int kThreads = kWarps * kWarpSize;
/// Fewer tokens are quicker one by one.
inline constexpr int kLeastChunk = 4;

static_assert(kPageTokens % kSquare == 0, "snapshots lie between chunks");

template <typename T>
struct Arguments {
  Batch batch;
  Rows<const T> convolved;
  Rows<const T> z;
  Rows<const T> ba;
  DeltaWeights weights;
  RecurrentCache cache;
  Rows<T> out;
};

/// A run of tokens. Those past its end are zeros, and so change nothing.
template <typename T>
struct alignas(16) Shared {
  // As the convolution left them. Their scales are apart, which saves a rounding.
  ColumnTile<T, kSquare, kMaxDeltaDim> queries;
  ColumnTile<T, kSquare, kMaxDeltaDim> keys;
  ColumnTile<T, kSquare, kSquare> solution;  // the inverse of the triangular system
  ColumnTile<T, kSquare, kSquare> mixing;    // of the corrections into the outputs
  float values[kSquare][kMaxDeltaDim + 4];   // and then the outputs
  float system[kSquare][kSquare];
  float query_scales[kSquare];
  float key_scales[kSquare];
  float betas[kSquare];
  float log_decays[kSquare];
  float summed_decays[kSquare];
};

/// The whole block calls each function.
template <typename T>
class Head {
 public:
  __device__ Head(const Arguments<T>& arguments, int index, Shared<T>& shared)
      : arguments_(arguments), cache_(arguments.cache), index_(index), shared_(shared) {}

  __device__ void load(int32_t state) {
    for_runs(state, [](float(&own)[4], const Packed<float, 4>& stored) {
      const Packed<float, 4> run = stored;
#pragma unroll
      for (int i = 0; i < 4; ++i) own[i] = run.values[i];
    });
  }

  __device__ void save(int32_t state, int32_t position) {
    for_runs(state, [](float(&own)[4], Packed<float, 4>& stored) {
      stored = {{own[0], own[1], own[2], own[3]}};
    });
    if (threadIdx.x == 0) cache_.committed_in(state, index_) = position;
  }

  __device__ void replay(const float* entry) {
    if (!has_values()) return;
    const float* correction = entry + cache_.key_dim;
    update([&](int key) { return entry[key]; }, {correction[value_of(0)], correction[value_of(1)]},
           correction[cache_.value_dim]);
  }

  /// Reads `count` rows into shared memory.
  __device__ void stage(int first_row, int count) {
    __syncthreads();  // the last run is finished, and the log is read
    for (int token = this_warp(); token < kSquare; token += kWarps) {
      const bool exists = token < count;
      const int row = first_row + (exists ? token : 0);
      const T* convolved = arguments_.convolved[row];
      const float query_scale =
          stage_head(convolved + cache_.query_channel(index_), exists, token, shared_.queries);
      const float key_scale =
          stage_head(convolved + cache_.key_channel(index_), exists, token, shared_.keys);
      for (int i = this_lane(); i < cache_.value_dim; i += kWarpSize) {
        shared_.values[token][i] =
            exists ? widen(convolved[cache_.value_channel(index_) + i]) : 0.0F;
      }
      if (this_lane() != 0) continue;
      const T* ba = arguments_.ba[row];
      const float step =
          widen(ba[cache_.value_heads + index_]) + arguments_.weights.step_bias[index_];
      const float rate =
          expf(arguments_.weights.log_rates[index_]) * (step > 20 ? step : log1pf(expf(step)));
      shared_.query_scales[token] = query_scale / sqrtf(static_cast<float>(cache_.key_dim));
      shared_.key_scales[token] = key_scale;
      shared_.betas[token] = exists ? 1 / (1 + expf(-widen(ba[index_]))) : 0.0F;
      // Nothing is left after such a decay, and a larger one would round its neighbours away.
      shared_.log_decays[token] = !exists ? 0.0F : rate > 100 ? -100.0F : -rate;
    }
    __syncthreads();
  }

  /// The recurrent form. `log` is null, or takes an entry for each token.
  __device__ void run_tokens(int count, float* log) {
    if (!has_values()) return;
#pragma unroll 1
    for (int token = 0; token < count; ++token) {
      const auto key_at = [&](int key) { return widen(element(shared_.keys, token, key)); };
      const float decay = expf(shared_.log_decays[token]);
      const float scale = shared_.key_scales[token];
      RowPair corrections = multiply(key_at);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float error =
            shared_.values[token][value_of(row)] - decay * scale * corrections.values[row];
        corrections.values[row] = shared_.betas[token] * scale * error;
      }
      update(key_at, corrections, decay);
      const RowPair out =
          multiply([&](int key) { return widen(element(shared_.queries, token, key)); });
      __syncwarp();
      float* entry = log != nullptr ? log + token * cache_.update_floats() : nullptr;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        if (col_of_pair(0) != 0) continue;
        shared_.values[token][value_of(row)] = out.values[row] * shared_.query_scales[token];
        if (entry != nullptr) entry[cache_.key_dim + value_of(row)] = corrections.values[row];
      }
      if (entry == nullptr || this_warp() != 0) continue;
      for (int key = this_lane(); key < cache_.key_dim; key += kWarpSize) entry[key] = key_at(key);
      if (this_lane() == 0) entry[cache_.key_dim + cache_.value_dim] = decay;
    }
  }

  /// The chunked form. Its squares are [value, token].
  __device__ void run_chunk() {
    if (threadIdx.x < kSquare) {
      float sum = 0;
      for (unsigned token = 0; token <= threadIdx.x; ++token) sum += shared_.log_decays[token];
      shared_.summed_decays[threadIdx.x] = sum;
    }
    __syncthreads();
    if (this_warp() == 0) solve();
    if (this_warp() == 1) {
      const AccSquare mixing = decayed_products(shared_.queries, shared_.query_scales);
      store_square(round_square<T>(mixing), shared_.mixing, 0, 0);
    }
    AccSquare errors = {};
    AccSquare out = {};
    for_squares([&](AccSquare& square, int key) {
      const LeftSquare rounded = round_square<T>(square);
      multiply_add<T>(rounded, load_right(shared_.keys, 0, key), errors);
      multiply_add<T>(rounded, load_right(shared_.queries, 0, key), out);
    });
    __syncthreads();
    if (!has_values()) return;

    for_values([&](int pair, int i, int token) {
      const float decay = expf(shared_.summed_decays[token]);
      const float known = decay * shared_.key_scales[token] * errors.at(pair, i);
      errors.at(pair, i) =
          shared_.betas[token] * (shared_.values[token][value_of(pair % 2)] - known);
      out.at(pair, i) *= decay * shared_.query_scales[token];
    });
    AccSquare corrections = {};
    multiply_add<T>(round_square<T>(errors), load_right(shared_.solution, 0, 0), corrections);
    multiply_add<T>(round_square<T>(corrections), load_right(shared_.mixing, 0, 0), out);
    const float total = shared_.summed_decays[kSquare - 1];
    for_values([&](int pair, int i, int token) {
      shared_.values[token][value_of(pair % 2)] = out.at(pair, i);
      corrections.at(pair, i) *=
          expf(total - shared_.summed_decays[token]) * shared_.key_scales[token];
    });
    const LeftSquare rounded = round_square<T>(corrections);
    const float decay = expf(total);
    for_squares([&](AccSquare& square, int key) {
      for_values([&](int pair, int i, int /*col*/) { square.at(pair, i) *= decay; });
      multiply_add<T>(rounded, load_right_transposed(shared_.keys, 0, key), square);
    });
  }

  /// The gated norm of the run's outputs.
  __device__ void finish(int first_row, int count) {
    __syncthreads();
    const int dim = cache_.value_dim;
    for (int token = this_warp(); token < count; token += kWarps) {
      const float* values = shared_.values[token];
      float squares = 0;
      for (int i = this_lane(); i < dim; i += kWarpSize) squares += values[i] * values[i];
      const float scale =
          1 / sqrtf(warp_reduce(squares, Sum{}) / dim + arguments_.weights.norm_epsilon);
      for (int i = this_lane(); i < dim; i += kWarpSize) {
        const float gate = silu(widen(arguments_.z[first_row + token][index_ * dim + i]));
        store(values[i] * scale * arguments_.weights.norm[i] * gate,
              arguments_.out[first_row + token][index_ * dim + i]);
      }
    }
  }

 private:
  using Tile = ColumnTile<T, kSquare, kMaxDeltaDim>;
  /// For this lane's upper and lower row.
  using RowPair = Packed<float, 2>;

  __device__ bool has_values() const { return this_warp() * kSquare < cache_.value_dim; }
  __device__ static int value_of(int row) { return this_warp() * kSquare + row_of_pair(row); }

  template <typename AnyTile>
  __device__ static T& element(AnyTile& tile, int row, int col) {
    return tile.at(row, col / kRunValues).values[col % kRunValues];
  }

  /// Calls `visit(square, its first key)` for this warp's part of the matrix.
  template <typename Visit>
  __device__ __forceinline__ void for_squares(Visit visit) {
#pragma unroll
    for (int n = 0; n < kSquares; ++n) {
      if (n * kSquare < cache_.key_dim && has_values()) visit(matrix_[n], n * kSquare);
    }
  }

  /// Calls `visit(pair, i, column)` for this lane's part of a square.
  template <typename Visit>
  __device__ __forceinline__ static void for_values(Visit visit) {
#pragma unroll
    for (int n = 0; n < 2 * kPairs; ++n) visit(n / 2, n % 2, col_of_pair(n / 2) + n % 2);
  }

  /// In memory the matrix lies as the lanes hold it, so that they move whole lines.
  template <typename Visit>
  __device__ __forceinline__ void for_runs(int32_t state, Visit visit) {
    auto* runs = reinterpret_cast<Packed<float, 4>*>(cache_.matrix(state, index_));
    for_squares([&](AccSquare& square, int key) {
      const int first = (this_warp() * cache_.key_dim + key) * kSquare / 4 + this_lane();
      visit(square.halves[0], runs[first]);
      visit(square.halves[1], runs[first + kWarpSize]);
    });
  }

  /// By a warp. Returns what gives the head a length of 1.
  __device__ float stage_head(const T* head, bool exists, int token, Tile& tile) const {
    float squares = 0;
    for (int i = this_lane(); i < cache_.key_dim; i += kWarpSize) {
      const float value = exists ? widen(head[i]) : 0.0F;
      store(value, element(tile, token, i));
      squares += value * value;
    }
    return 1 / sqrtf(warp_reduce(squares, Sum{}) + kDeltaNormEpsilon);
  }

  template <typename Vector>
  __device__ __forceinline__ RowPair multiply(Vector vector) {
    RowPair sums = {};
    for_squares([&](AccSquare& square, int key) {
      for_values([&](int pair, int i, int col) {
        sums.values[pair % 2] += square.at(pair, i) * vector(key + col);
      });
    });
    return {{row_reduce(sums.values[0], Sum{}), row_reduce(sums.values[1], Sum{})}};
  }

  /// The roundings are spelt out, so that a replay gives the same bits.
  template <typename Key>
  __device__ __forceinline__ void update(Key key_at, RowPair corrections, float decay) {
    for_squares([&](AccSquare& square, int key) {
      for_values([&](int pair, int i, int col) {
        square.at(pair, i) = fmaf(key_at(key + col), corrections.values[pair % 2],
                                  __fmul_rn(decay, square.at(pair, i)));
      });
    });
  }

  /// By a warp: scales[i] exp(g[i] - g[j]) left[i]·k[j] where j <= i, and else 0.
  __device__ __forceinline__ AccSquare decayed_products(Tile& left, const float* scales) const {
    AccSquare products = {};
    for (int key = 0; key < cache_.key_dim; key += kSquare) {
      multiply_add<T>(load_left(left, 0, key), load_right(shared_.keys, 0, key), products);
    }
    for_values([&](int pair, int i, int col) {
      const int row = row_of_pair(pair);
      const float decay =
          col <= row ? expf(shared_.summed_decays[row] - shared_.summed_decays[col]) : 0.0F;
      products.at(pair, i) *= decay * scales[row] * shared_.key_scales[col];
    });
    return products;
  }

  /// By a warp, with a lane for each column of the inverse.
  __device__ __forceinline__ void solve() const {
    AccSquare products = decayed_products(shared_.keys, shared_.key_scales);
    for_values([&](int pair, int i, int col) {
      shared_.system[row_of_pair(pair)][col] =
          shared_.betas[row_of_pair(pair)] * products.at(pair, i);
    });
    __syncwarp();
    if (this_lane() >= kSquare) return;
    float column[kSquare];
#pragma unroll
    for (int row = 0; row < kSquare; ++row) {
      column[row] = row == this_lane() ? 1.0F : 0.0F;
#pragma unroll
      for (int j = 0; j < row; ++j) column[row] -= shared_.system[row][j] * column[j];
      store(column[row], element(shared_.solution, row, this_lane()));
    }
  }

  const Arguments<T>& arguments_;
  const RecurrentCache& cache_;
  int index_;
  Shared<T>& shared_;
  AccSquare matrix_[kSquares] = {};
};

}  // namespace tandem::cuda::delta
