// A block multiplies one band of up to 64 rows by 128 rows of that band's weight. The blocks of a
// band are neighbours, as are the bands of a weight, so what they share comes from L2. A row's sums
// do not depend on its place in a band.

#include "kernels/cuda/grouped_product.hpp"
#include "kernels/cuda/stack_product.cuh"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTileSquares = kGroupedTileRows / kSquare;
constexpr int kWarpSquares = kTileSquares / (kThreads / kWarpSize);
constexpr int kBandSquares = kBandRows / kSquare;
constexpr int kStageColumns = kScaledColumns;
constexpr int kStageSquares = kStageColumns / kSquare;

template <typename T, typename W>
struct Arguments : Product<T, W> {
  Grouping grouping;
  int tiles;  // in a weight
  // Of a product by heads.
  int rows;
  int head_stride;
};

/// A block's share of the work.
template <typename T, typename W>
struct Share {
  __device__ explicit Share(const Arguments<T, W>& arguments)
      : p(arguments), first_square(static_cast<int>(blockIdx.x % p.tiles) * kTileSquares) {
    const auto index = static_cast<int>(blockIdx.x / p.tiles);
    if (p.grouping.bands != nullptr) {
      band = p.grouping.bands[index];
    } else {
      const int bands = (p.rows + kBandRows - 1) / kBandRows;
      const int first = index % bands * kBandRows;
      band = {index / bands, first, min(p.rows - first, kBandRows)};
    }
  }

  __device__ int head() const { return p.grouping.bands != nullptr ? 0 : band.weight; }
  __device__ int out_row(int row) const {
    return p.grouping.bands != nullptr ? p.grouping.order[band.first + row] : band.first + row;
  }
  __device__ const T* input(int row) const {
    return p.input[out_row(row) / p.grouping.outputs_per_input] + head() * p.head_stride;
  }

  const Arguments<T, W>& p;
  int first_square;
  Band band;
};

/// Rows of 4 runs, permuted so that a column of 8 runs touches every bank once.
struct Float8Tile {
  __device__ uint4& at(unsigned row, unsigned run) { return runs[row][(run ^ row / 2) % 4]; }

  uint4 runs[kGroupedTileRows][kStageColumns / kRunAlignment];
};

template <typename T, typename W>
struct Stage {
  /// Against FP8, half a warp reads two runs from each of 4 rows. Even rows keep those in different
  /// banks.
  __device__ static int place_of(int row) {
    return kIsFloat8<W> ? row / 8 * 8 + row % 4 * 2 + row % 8 / 4 : row;
  }

  __device__ void load_weights(int row, LeftSquare (&squares)[kStageSquares]) {
    // The codes of two squares load as one square of 16-bit values.
    constexpr int kPerLoad = kIsFloat8<W> ? 2 : 1;
#pragma unroll
    for (int k = 0; k < kStageSquares; k += kPerLoad) {
      const LeftSquare loaded = load_left(weights, row, k / kPerLoad * kSquare);
      if constexpr (kIsFloat8<W>) {
        widen_operand<T>(loaded.pairs[0], loaded.pairs[1], squares[k].pairs);
        widen_operand<T>(loaded.pairs[2], loaded.pairs[3], squares[k + 1].pairs);
      } else {
        squares[k] = loaded;
      }
    }
  }

  __device__ RightSquare load_inputs(int row, int k) {
    if constexpr (kIsFloat8<W>) {
      const int place = row + place_of(this_lane() / kLanesPerRow);
      const int quarter = this_lane() % kLanesPerRow;
      const auto four_of = [&](int at) {
        return reinterpret_cast<const uint2*>(&inputs.at(at, 2 * k + quarter / 2))[quarter % 2];
      };
      const uint2 first = four_of(place);
      const uint2 second = four_of(place + kHalfSquare);
      return {first.x, first.y, second.x, second.y};
    } else {
      return load_right(inputs, row, k * kSquare);
    }
  }

  std::conditional_t<kIsFloat8<W>, Float8Tile, SwizzledTile<T, kGroupedTileRows, kStageColumns>>
      weights;
  SwizzledTile<T, kBandRows, kStageColumns> inputs;
};

template <typename W>
constexpr int kStages = kIsFloat8<W> ? 4 : 3;
template <typename T, typename W>
constexpr size_t kSharedBytes = kStages<W> * sizeof(Stage<T, W>);

/// A thread's part in filling the stages: one run of a row in each pass. What lies past an edge
/// becomes zeros.
template <typename T, typename W>
class Fetcher {
 public:
  __device__ explicit Fetcher(const Share<T, W>& share) : cols_(share.p.weights.cols) {
    const Product<T, W>& p = share.p;
    const int row = weight_row();
    const int output = (share.first_square + row / kSquare) * p.outputs_per_square() +
                       row % p.outputs_per_square();
    const bool is_up = p.gated && row % kSquare >= kHalfSquare;
    const int outputs_per_pass = kWeightPassRows / kSquare * p.outputs_per_square();
    weights_ = p.weight_row(share.band.weight, p.first_row + output + (is_up ? p.outputs : 0));
    pass_stride_ = outputs_per_pass * cols_;
    weight_passes_ = (p.outputs - output + outputs_per_pass - 1) / outputs_per_pass;
    input_passes_ = (share.band.rows - input_row() + kInputPassRows - 1) / kInputPassRows;
#pragma unroll
    for (int pass = 0; pass < kBandRows / kInputPassRows; ++pass) {
      inputs_[pass] = share.input(min(input_row() + pass * kInputPassRows, share.band.rows - 1));
    }
  }

  /// The tiles' permutations repeat within a pass, so a thread's runs are kThreads apart.
  __device__ void fetch(int step, Stage<T, W>& stage) const {
    const unsigned weight_run = threadIdx.x % kWeightRuns;
    const unsigned weight_col = step * kStageColumns + weight_run * (kStageColumns / kWeightRuns);
    const W* from = weights_ + weight_col;
    const int weight_passes = weight_col < cols_ ? weight_passes_ : 0;
    auto* weights = &stage.weights.at(weight_row(), weight_run);
#pragma unroll
    for (int pass = 0; pass < kGroupedTileRows / kWeightPassRows; ++pass, from += pass_stride_) {
      ptx::copy_async(weights + pass * kThreads, from, pass < weight_passes);
    }
    const unsigned input_run = threadIdx.x % kInputRuns;
    const unsigned input_col = step * kStageColumns + input_run * kRunValues;
    const int input_passes = input_col < cols_ ? input_passes_ : 0;
    auto* inputs = &stage.inputs.at(stage.place_of(input_row()), input_run);
#pragma unroll
    for (int pass = 0; pass < kBandRows / kInputPassRows; ++pass) {
      ptx::copy_async(inputs + pass * kThreads, inputs_[pass] + input_col, pass < input_passes);
    }
  }

 private:
  static constexpr int kWeightRuns = kStageColumns * sizeof(W) / kRunAlignment;
  static constexpr int kWeightPassRows = kThreads / kWeightRuns;
  static constexpr int kInputRuns = kStageColumns / kRunValues;
  static constexpr int kInputPassRows = kThreads / kInputRuns;

  // In the first pass.
  __device__ static int weight_row() { return static_cast<int>(threadIdx.x / kWeightRuns); }
  __device__ static int input_row() { return static_cast<int>(threadIdx.x / kInputRuns); }

  unsigned cols_;
  unsigned pass_stride_;
  int weight_passes_;
  int input_passes_;
  const W* weights_;
  const T* inputs_[kBandRows / kInputPassRows];
};

using WarpSums = SumSquare[kBandSquares][kWarpSquares];

/// Each warp has its own weight rows and the whole band, so a short band leaves none idle.
template <typename T, typename W>
__device__ void multiply_stage(Stage<T, W>& stage, int rows, const float2 (&scales)[kWarpSquares],
                               WarpSums& sums) {
  LeftSquare weights[kWarpSquares][kStageSquares];
#pragma unroll
  for (int m = 0; m < kWarpSquares; ++m) {
    stage.load_weights((this_warp() * kWarpSquares + m) * kSquare, weights[m]);
  }
#pragma unroll
  for (int n = 0; n < kBandSquares; ++n) {
    if (n * kSquare >= rows) break;
    SumSquare unscaled[kWarpSquares] = {};
#pragma unroll
    for (int k = 0; k < kStageSquares; ++k) {
      const RightSquare inputs = stage.load_inputs(n * kSquare, k);
#pragma unroll
      for (int m = 0; m < kWarpSquares; ++m) {
        multiply_add<T>(weights[m][k], inputs, kIsFloat8<W> ? unscaled[m] : sums[n][m]);
      }
    }
    if constexpr (kIsFloat8<W>) {
#pragma unroll
      for (int m = 0; m < kWarpSquares; ++m) {
        add_scaled(unscaled[m].halves[0], scales[m].x, scales[m].y, sums[n][m].halves[0]);
        add_scaled(unscaled[m].halves[1], scales[m].x, scales[m].y, sums[n][m].halves[1]);
      }
    }
  }
}

template <typename T, typename W>
__global__ void __launch_bounds__(kThreads, 3) tiled_kernel(Arguments<T, W> p) {
  take_turn();
  const Share<T, W> share(p);
  if (share.band.rows == 0) return;
  const auto stage_of = [](unsigned step) -> auto& {
    return dynamic_shared<Stage<T, W>>()[step % kStages<W>];
  };
  const Fetcher<T, W> fetcher(share);
  const int steps = (p.weights.cols + kStageColumns - 1) / kStageColumns;
  const auto fetch = [&](int step) {
    if (step < steps) fetcher.fetch(step, stage_of(step));
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < kStages<W> - 1; ++step) fetch(step);

  const int first_square = share.first_square + this_warp() * kWarpSquares;
  RowPair first_scales[kWarpSquares];
#pragma unroll
  for (int m = 0; m < kWarpSquares; ++m) {
    const RowPair pair = p.rows_of(p.output_in(first_square + m));
    first_scales[m] = {p.weights.first_scale(share.band.weight, pair.upper),
                       p.weights.first_scale(share.band.weight, pair.lower)};
  }

  WarpSums sums = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    float2 scales[kWarpSquares] = {};
    if constexpr (kIsFloat8<W>) {
      const float* block = p.weights.scales + (step * kStageColumns >> p.weights.col_shift);
#pragma unroll
      for (int m = 0; m < kWarpSquares; ++m) {
        scales[m] = {__ldg(block + first_scales[m].upper), __ldg(block + first_scales[m].lower)};
      }
    }
    ptx::wait_for_copies<kStages<W> - 2>();
    __syncthreads();
    fetch(step + kStages<W> - 1);
    if (first_square < p.squares()) {
      multiply_stage(stage_of(step), share.band.rows, scales, sums);
    }
  }

#pragma unroll
  for (int n = 0; n < kBandSquares; ++n) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pair = i / 2 * 2;
      const int row = n * kSquare + col_of_pair(pair) + i % 2;
      if (row >= share.band.rows) return;
      const int out_row = share.out_row(row);
#pragma unroll
      for (int m = 0; m < kWarpSquares; ++m) {
        p.finish(out_row, share.head() * p.outputs, p.output_in(first_square + m),
                 sums[n][m].at(pair, i % 2), sums[n][m].at(pair + 1, i % 2));
      }
    }
  }
}

/// For any shape, alignment and size of scale block. A warp takes a square, and four lanes a row.
template <typename T, typename W>
__global__ void plain_grouped_kernel(Arguments<T, W> p) {
  take_turn();
  const Share<T, W> share(p);
  const int square = share.first_square + this_warp();
  if (square >= p.squares()) return;
  const int output = p.output_in(square);
  const RowPair pair = p.rows_of(output);
  const auto dot = [&](const T* input, int weight_row) {
    const W* weights = p.weight_row(share.band.weight, weight_row);
    const int first_scale = p.weights.first_scale(share.band.weight, weight_row);
    float sum = 0;
    for (int col = this_lane() % kLanesPerRow; col < p.weights.cols; col += kLanesPerRow) {
      float weight = widen(weights[col]);
      if (kIsFloat8<W>) weight *= p.weights.scales[first_scale + (col >> p.weights.col_shift)];
      sum += weight * widen(input[col]);
    }
    return row_reduce(sum, Sum{});
  };
  for (int row = 0; row < share.band.rows; ++row) {
    const T* input = share.input(row);
    const float upper = dot(input, pair.upper);
    const float lower = dot(input, pair.lower);
    if (this_lane() % kLanesPerRow == 0) {
      p.finish(share.out_row(row), share.head() * p.outputs, output, upper, lower);
    }
  }
}

template <typename T, typename W>
cudaError_t allow_shared_memory() {
  return cudaFuncSetAttribute(tiled_kernel<T, W>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              kSharedBytes<T, W>);
}

}  // namespace

cudaError_t prepare_grouped_product() {
  for (const auto allow :
       {allow_shared_memory<__nv_bfloat16, __nv_bfloat16>,
        allow_shared_memory<__nv_bfloat16, Float8>, allow_shared_memory<__half, __half>,
        allow_shared_memory<__half, Float8>}) {
    if (const cudaError_t status = allow(); status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

cudaError_t grouped_product(cudaStream_t stream, const GroupedProduct& product, bool fast) {
  const WeightStack& weights = product.weights;
  const bool by_heads = product.grouping.bands == nullptr;
  const int heads = by_heads ? weights.count : 1;
  const auto rows = static_cast<int>(product.out.rows);
  const auto head_stride = static_cast<int>(product.input.cols / heads);
  const int64_t bands = by_heads ? heads * ceil_div(rows, kBandRows) : product.grouping.band_count;
  const bool tiled = fast && is_in_runs(product.input) && head_stride % kRunValues == 0 &&
                     suits_tensor_cores(weights);
  return with_weight_type(product.input.type, weights.type, [&](auto value, auto weight) {
    using T = decltype(value);
    using W = decltype(weight);
    Product<T, W> slab = make_product<T, W>(product.input, weights, product.gated, product.out);
    slab.outputs = static_cast<int>(product.out.cols / heads);
    slab.first_row = product.first_row;
    const auto tiles = static_cast<int>(ceil_div(slab.squares(), kTileSquares));
    const Arguments<T, W> arguments{slab, product.grouping, tiles, rows, head_stride};
    const dim3 grid(bands * tiles);
    return tiled ? launch(tiled_kernel<T, W>, {grid, dim3(kThreads), kSharedBytes<T, W>}, stream,
                          arguments)
                 : launch(plain_grouped_kernel<T, W>, {grid, dim3(kTileSquares * kWarpSize)},
                          stream, arguments);
  });
}

}  // namespace tandem::cuda
