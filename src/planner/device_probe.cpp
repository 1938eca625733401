#include "planner/device_probe.hpp"

#include <algorithm>
#include <optional>

#include "planner/stopwatch.hpp"
#include "util/strings.hpp"
#include "util/wire.hpp"

namespace tandem {
namespace {

constexpr int64_t kSmallestSide = 128;
constexpr int64_t kLargestSide = 8192;
constexpr int64_t kFewestRows = 16;
constexpr int64_t kMostRows = 1024;
constexpr int64_t kFillRows = 128;

/// Weights that take this long to read, or are this many, lie in no cache.
constexpr double kLongPassSeconds = 0.008;
constexpr size_t kEnoughBytes = 512 * kMiB;
constexpr double kLongGemmSeconds = 0.002;
/// A rate is the median of several windows. The kinds take turns, so that a busy spell touches all
/// alike. Each is longer than a time slice, so that ranks which share a core show it.
constexpr int kWindows = 7;
constexpr double kWindowSeconds = 0.01;

/// Weights that double in size, and activations to multiply them by.
class Rig {
 public:
  Rig(Backend& backend, Control& control, WeightFormat stored)
      : backend_(backend), control_(control), stored_(stored) {
    constexpr int64_t kAnyHeadDim = 64;
    backend.reserve({.rows = kMostRows,
                     .linear_inputs = kLargestSide,
                     .head_dim = kAnyHeadDim,
                     .grouped_types = stored.grouped() ? OpLimits::bit_of(stored.type) : 0});
  }

  void grow(size_t most_bytes) {
    MatrixFormat format{kSmallestSide, kSmallestSide, stored_};
    for (;;) {
      add(format);
      if (format.rows < kLargestSide) {
        (format.rows == format.cols ? format.rows : format.cols) *= 2;
      }
      if (bytes_ + static_cast<size_t>(stored_.bytes(format.rows, format.cols)) > most_bytes) break;
      if (outlasts(kLongPassSeconds, [&] { read(); })) break;
    }
    choose_gemm();
    // The launches for small weights would count against the bandwidth.
    while (matrices_[first_read_]->bytes * 8 < matrices_.back()->bytes) {
      bytes_ -= matrices_[first_read_++]->bytes;
    }
  }

  double bandwidth() {
    return static_cast<double>(bytes_) * runs_a_second([&] { read(); });
  }

  double flop_rate() {
    const double flops = 2.0 * gemm_rows_ * gemm_->rows * gemm_->cols;
    return flops * runs_a_second([&] { multiply(*gemm_, gemm_rows_); });
  }

 private:
  void add(const MatrixFormat& format) {
    Matrix& matrix = *matrices_.emplace_back(backend_.create_matrix(format));
    // Memory that was never written may be one shared page. These bytes are small in any type.
    const int64_t row_bytes = format.cols * bits_of(stored_.type) / 8;
    std::vector<uint8_t> rows(kFillRows * row_bytes, 0x2c);
    const std::vector<float> scales(kFillRows, 1);
    for (int64_t first = 0; first < format.rows; first += kFillRows) {
      if (stored_.grouped()) {
        backend_.write_groups(
            matrix, first,
            {stored_.type, kFillRows, format.cols, rows.data(), row_bytes, format.cols, 0,
             scales.data(), std::vector<uint8_t>(kFillRows).data()});
      } else {
        backend_.write_rows(matrix, first,
                            TensorView::dense(rows.data(), stored_.type, kFillRows, format.cols));
      }
    }
    bytes_ += matrix.bytes;
    make_room_for(matrix, 1);
  }

  void make_room_for(const Matrix& matrix, int64_t rows) {
    if (rows * matrix.rows <= values_) return;
    values_ = rows * matrix.rows;
    input_ = backend_.allocate(values_ * size_of(type_));
    output_ = backend_.allocate(values_ * size_of(type_));
    backend_.zero(TensorView::dense(input_.get(), type_, rows, matrix.rows));
  }

  void choose_gemm() {
    for (const auto& matrix : matrices_) {
      gemm_ = matrix.get();
      gemm_rows_ = std::clamp(2 * gemm_rows_, kFewestRows, kMostRows);
      make_room_for(*gemm_, gemm_rows_);
      if (outlasts(kLongGemmSeconds, [&] { multiply(*gemm_, gemm_rows_); })) break;
    }
  }

  void multiply(const Matrix& matrix, int64_t rows) {
    backend_.linear(TensorView::dense(input_.get(), type_, rows, matrix.cols), matrix, nullptr,
                    TensorView::dense(output_.get(), type_, rows, matrix.rows));
  }

  void read() {
    for (size_t i = first_read_; i < matrices_.size(); ++i) multiply(*matrices_[i], 1);
  }

  double time(const std::function<void()>& enqueue) { return time_on(backend_, control_, enqueue); }

  /// Twice, as a kernel's first run may load it.
  bool outlasts(double seconds, const std::function<void()>& enqueue) {
    const bool first = time(enqueue) > seconds;
    return first && time(enqueue) > seconds;
  }

  double runs_a_second(const std::function<void()>& enqueue) {
    int runs = 0;
    double seconds = 0;
    for (; seconds < kWindowSeconds; ++runs) seconds += time(enqueue);
    return runs / seconds;
  }

  Backend& backend_;
  Control& control_;
  WeightFormat stored_;
  DType type_ = backend_.info().activation_type;
  std::vector<std::unique_ptr<Matrix>> matrices_;  // none is wider than it is high
  size_t first_read_ = 0;
  size_t bytes_ = 0;  // of those that are read
  const Matrix* gemm_ = nullptr;
  int64_t gemm_rows_ = 0;
  int64_t values_ = 0;  // in each of these two
  Buffer input_;
  Buffer output_;
};

}  // namespace

DeviceSpeed probe_device(Backend& backend, Control& control, WeightFormat stored,
                         size_t most_bytes) {
  std::optional<Rig> rig;
  control.together(
      [&] { rig.emplace(backend, control, stored).grow(std::min(most_bytes, kEnoughBytes)); });
  const bool one_host = std::ranges::count(control.hosts(), control.host(0)) == control.size();
  const bool on_first_host = control.host(control.rank()) == control.host(0);
  std::vector<double> reads(kWindows);
  std::vector<double> gemm_flops(kWindows);
  std::vector<double> lone_gains(kWindows, 1);
  for (int i = 0; i < kWindows; ++i) {
    control.together([&] { gemm_flops[i] = rig->flop_rate(); });
    control.together([&] { reads[i] = rig->bandwidth(); });
    if (one_host) continue;
    control.together([&] {
      if (on_first_host) lone_gains[i] = rig->bandwidth() / reads[i];
    });
  }
  DeviceSpeed speed{.bandwidth = median(reads), .flop_rate = median(gemm_flops)};

  // What rank 0 gains while the other hosts rest stands for all.
  double gain = median(lone_gains);
  std::string message;
  WireWriter(message).values(gain);
  control.broadcast(message);
  WireReader(message).values(gain);
  speed.lone_bandwidth *= gain;
  return speed;
}

}  // namespace tandem
