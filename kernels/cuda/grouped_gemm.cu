// A block multiplies one band of up to 64 rows by 128 rows of that band's weight. The blocks of a
// band are neighbours, as are the bands of a weight, so what they share comes from L2. A row's
// accumulators do not depend on its place in a band.

#include "kernels/cuda/grouped_gemm.hpp"
#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/stack_gemm.cuh"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTileSquares = kGroupedTileRows / kSquare;
constexpr int kWarpSquares = kTileSquares / (kThreads / kWarpSize);
constexpr int kBandSquares = kBandRows / kSquare;
constexpr int kStageColumns = kScaledColumns;
constexpr int kStageSquares = kStageColumns / kSquare;

template <typename T, typename W>
struct Arguments : Gemm<T, W> {
  Grouping grouping;
  int tiles;  // in a weight
  // Of a GEMM by heads.
  int rows;
  int band_rows;
  int head_stride;
  const float* bias;

  __device__ void finish_biased(int row, int head, int output, float upper, float lower) const {
    if (bias != nullptr) {
      const RowPair pair = this->rows_of(output);
      upper += bias[pair.upper];
      lower += bias[pair.lower];
    }
    this->finish(row, head * this->outputs, output, upper, lower);
  }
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
      const int bands = (p.rows + p.band_rows - 1) / p.band_rows;
      const int first = index % bands * p.band_rows;
      band = {index / bands, first, min(p.rows - first, p.band_rows)};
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
        dequantize_operand<T>(loaded.pairs[0], loaded.pairs[1], squares[k].pairs);
        dequantize_operand<T>(loaded.pairs[2], loaded.pairs[3], squares[k + 1].pairs);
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

/// Of grouped codes, a lane takes 16 neighbouring columns, which lie in one group. Square k has the
/// k-th four of each lane's, and the inputs follow suit.
template <typename T, DType kType>
struct Stage<T, Codes<kType>> {
  using W = Codes<kType>;
  static constexpr int kWords = Dequantizer<W>::kRunWords;

  struct CodeTile {
    __device__ uint4& at(unsigned row, unsigned run) { return runs[row][run]; }

    uint4 runs[kGroupedTileRows][kStageColumns / kColumnsIn<W> / kRunAlignment];
  };

  __device__ static int place_of(int row) { return row; }

  /// Half 0 is the lane's upper row.
  __device__ void load_weights(int row, int half, const Dequantizer<W>& group,
                               LeftSquare (&squares)[kStageSquares]) {
    using Words = Packed<uint32_t, 2 * kWords>;
    const Words words = reinterpret_cast<const Words*>(
        &weights.at(row + row_of_pair(half), 0))[this_lane() % kLanesPerRow];
#pragma unroll
    for (int k = 0; k < kStageSquares; k += 2) {
      const uint4 run = group.template run<T>(words.values + k / 2 * kWords);
      squares[k].pairs[half] = run.x;
      squares[k].pairs[half + 2] = run.y;
      squares[k + 1].pairs[half] = run.z;
      squares[k + 1].pairs[half + 2] = run.w;
    }
  }

  __device__ RightSquare load_inputs(int row, int k) {
    const auto run_of = [&](int half) {
      return reinterpret_cast<const uint4&>(
          inputs.at(row + row_of_pair(half), this_lane() % kLanesPerRow * 2 + k / 2));
    };
    const uint4 first = run_of(0);
    const uint4 second = run_of(1);
    if (k % 2 == 0) return {first.x, first.y, second.x, second.y};
    return {first.z, first.w, second.z, second.w};
  }

  CodeTile weights;
  SwizzledTile<T, kBandRows, kStageColumns> inputs;
};

template <typename W>
constexpr int kStages = sizeof(W) == 1 ? 4 : 3;
template <typename T, typename W>
constexpr size_t kSharedBytes = kStages<W> * sizeof(Stage<T, W>);

/// A thread's part in filling the stages: one run of a row in each pass. What lies past an edge
/// becomes zeros.
template <typename T, typename W>
class Fetcher {
 public:
  __device__ explicit Fetcher(const Share<T, W>& share) : cols_(share.p.weights.cols) {
    const Gemm<T, W>& p = share.p;
    const int row = weight_row();
    const int output = (share.first_square + row / kSquare) * p.outputs_per_square() +
                       row % p.outputs_per_square();
    const bool is_up = p.gated && row % kSquare >= kHalfSquare;
    const int outputs_per_pass = kWeightPassRows / kSquare * p.outputs_per_square();
    weights_ = p.weight_row(share.band.weight, p.first_row + output + (is_up ? p.outputs : 0));
    pass_stride_ = outputs_per_pass * cols_ / kColumnsIn<W>;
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
    const W* from = weights_ + weight_col / kColumnsIn<W>;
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
  static constexpr int kWeightRuns = kStageColumns * sizeof(W) / kColumnsIn<W> / kRunAlignment;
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

using WarpAcc = AccSquare[kBandSquares][kWarpSquares];

/// What goes with a stage's codes, in a lane's two rows of a square.
template <typename W>
struct Scales {
  /// `rows` count through the stack if they are grouped, and else give their first scales.
  __device__ void load(const WeightStack& weights, RowPair rows, int step) {
    if constexpr (kIsFloat8<W>) {
      const float* block = weights.scales + (step * kStageColumns >> weights.col_shift);
      upper = __ldg(block + rows.upper);
      lower = __ldg(block + rows.lower);
    } else if constexpr (kIsGrouped<W>) {
      // Past the edge the inputs are zeros, and any finite weight will do.
      const int col =
          min(step * kStageColumns + this_lane() % kLanesPerRow * (kStageColumns / kLanesPerRow),
              weights.cols - 1);
      upper = load_group<W>(weights, rows.upper, col);
      lower = load_group<W>(weights, rows.lower, col);
    }
  }

  std::conditional_t<kIsGrouped<W>, StoredGroup, float> upper{}, lower{};
};

/// Each warp has its own weight rows and the whole band, so a short band leaves none idle.
template <typename T, typename W>
__device__ void multiply_stage(Stage<T, W>& stage, int rows, const WeightStack& stack,
                               const Scales<W> (&scales)[kWarpSquares], WarpAcc& acc) {
  LeftSquare weights[kWarpSquares][kStageSquares];
#pragma unroll
  for (int m = 0; m < kWarpSquares; ++m) {
    const int row = (this_warp() * kWarpSquares + m) * kSquare;
    if constexpr (kIsGrouped<W>) {
      stage.load_weights(row, 0, {stack, scales[m].upper}, weights[m]);
      stage.load_weights(row, 1, {stack, scales[m].lower}, weights[m]);
    } else {
      stage.load_weights(row, weights[m]);
    }
  }
#pragma unroll
  for (int n = 0; n < kBandSquares; ++n) {
    if (n * kSquare >= rows) break;
    AccSquare unscaled[kWarpSquares] = {};
#pragma unroll
    for (int k = 0; k < kStageSquares; ++k) {
      const RightSquare inputs = stage.load_inputs(n * kSquare, k);
#pragma unroll
      for (int m = 0; m < kWarpSquares; ++m) {
        multiply_add<T>(weights[m][k], inputs, kIsFloat8<W> ? unscaled[m] : acc[n][m]);
      }
    }
    if constexpr (kIsFloat8<W>) {
#pragma unroll
      for (int m = 0; m < kWarpSquares; ++m) {
        add_scaled(unscaled[m].halves[0], scales[m].upper, scales[m].lower, acc[n][m].halves[0]);
        add_scaled(unscaled[m].halves[1], scales[m].upper, scales[m].lower, acc[n][m].halves[1]);
      }
    }
  }
}

template <typename T, typename W>
__global__ void __launch_bounds__(kThreads, 3)
    tiled_kernel(Turn turn, Arguments<T, W> p, int stages) {
  turn.take();
  const Share<T, W> share(p);
  if (share.band.rows == 0) return;
  Stage<T, W>* ring = dynamic_shared<Stage<T, W>>();
  const Fetcher<T, W> fetcher(share);
  const int steps = (p.weights.cols + kStageColumns - 1) / kStageColumns;
  const auto fetch = [&](int step) {
    if (step < steps) fetcher.fetch(step, ring[stage_of(step, stages)]);
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < stages - 1; ++step) fetch(step);

  const int first_square = share.first_square + this_warp() * kWarpSquares;
  RowPair scale_rows[kWarpSquares];
#pragma unroll
  for (int m = 0; m < kWarpSquares; ++m) {
    const RowPair pair = p.rows_of(p.output_in(first_square + m));
    const auto place_of = [&](int row) {
      return kIsGrouped<W> ? share.band.weight * p.weights.rows + row
                           : p.weights.first_scale(share.band.weight, row);
    };
    scale_rows[m] = {place_of(pair.upper), place_of(pair.lower)};
  }

  WarpAcc acc = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    Scales<W> scales[kWarpSquares];
#pragma unroll
    for (int m = 0; m < kWarpSquares; ++m) scales[m].load(p.weights, scale_rows[m], step);
    wait_for_copies(stages - 2);
    __syncthreads();
    fetch(step + stages - 1);
    if (first_square < p.squares()) {
      multiply_stage(ring[stage_of(step, stages)], share.band.rows, p.weights, scales, acc);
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
        p.finish_biased(out_row, share.head(), p.output_in(first_square + m),
                        acc[n][m].at(pair, i % 2), acc[n][m].at(pair + 1, i % 2));
      }
    }
  }
}

/// For any shape, alignment and size of scale block. A warp takes a square, and four lanes a row.
template <typename T, typename W>
__global__ void plain_grouped_kernel(Turn turn, Arguments<T, W> p) {
  turn.take();
  const Share<T, W> share(p);
  const int square = share.first_square + this_warp();
  if (square >= p.squares()) return;
  const int output = p.output_in(square);
  const RowPair pair = p.rows_of(output);
  const auto dot = [&](const T* input, int weight_row) {
    float sum = 0;
    for (int col = this_lane() % kLanesPerRow; col < p.weights.cols; col += kLanesPerRow) {
      sum += weight_value<T, W>(p.weights, share.band.weight, weight_row, col) * widen(input[col]);
    }
    return row_reduce(sum, Sum{});
  };
  for (int row = 0; row < share.band.rows; ++row) {
    const T* input = share.input(row);
    const float upper = dot(input, pair.upper);
    const float lower = dot(input, pair.lower);
    if (this_lane() % kLanesPerRow == 0) {
      p.finish_biased(share.out_row(row), share.head(), output, upper, lower);
    }
  }
}

}  // namespace

cudaError_t prepare_grouped_gemm() {
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    for (const DType held : {type, DType::kFloat8, DType::kFloat4, DType::kUInt4, DType::kUInt8}) {
      const cudaError_t status = with_weight_type(type, held, [](auto value, auto weight) {
        using T = decltype(value);
        using W = decltype(weight);
        return cudaFuncSetAttribute(tiled_kernel<T, W>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    kSharedBytes<T, W>);
      });
      if (status != cudaSuccess) return status;
    }
  }
  return cudaSuccess;
}

bool tensor_cores_serve(TensorView input, const WeightStack& weights) {
  return is_in_runs(input) && suits_tensor_cores(weights);
}

cudaError_t grouped_gemm(cudaStream_t stream, const GroupedGemm& gemm, bool fast,
                         Multiprocessors sms) {
  const WeightStack& weights = gemm.weights;
  const bool by_heads = gemm.grouping.bands == nullptr;
  const int heads = by_heads ? weights.count : 1;
  const auto rows = static_cast<int>(gemm.out.rows);
  const auto head_stride = static_cast<int>(gemm.input.cols / heads);
  const bool tiled =
      fast && head_stride % kRunValues == 0 && tensor_cores_serve(gemm.input, weights);
  return with_weight_type(gemm.input.type, weights.type, [&](auto value, auto weight) {
    using T = decltype(value);
    using W = decltype(weight);
    Gemm<T, W> slab = make_product<T, W>(gemm.input, weights, gemm.gated, gemm.out);
    slab.outputs = static_cast<int>(gemm.out.cols / heads);
    slab.first_row = gemm.first_row;
    const auto tiles = static_cast<int>(ceil_div(slab.squares(), kTileSquares));
    // A narrow weight has too few tiles to fill a card, and then takes shorter bands.
    int band_rows = kBandRows;
    const auto bands = [&] { return heads * ceil_div(rows, band_rows); };
    while (band_rows > kSquare && 2 * bands() * tiles <= sms.count) band_rows /= 2;
    const Arguments<T, W> arguments{slab,      gemm.grouping, tiles,    rows,
                                    band_rows, head_stride,   gemm.bias};
    const dim3 grid((by_heads ? bands() : gemm.grouping.band_count) * tiles);
    const int stages = std::max(sms.stages_for(sizeof(Stage<T, W>), 0, kStages<W>), 2);
    return tiled ? launch(tiled_kernel<T, W>, {grid, dim3(kThreads), stages * sizeof(Stage<T, W>)},
                          stream, arguments, stages)
                 : launch(plain_grouped_kernel<T, W>, {grid, dim3(kTileSquares * kWarpSize)},
                          stream, arguments);
  });
}

}  // namespace tandem::cuda
