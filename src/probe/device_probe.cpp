#include "probe/device_probe.hpp"

#include <algorithm>
#include <optional>

#include "base/median.hpp"
#include "base/units.hpp"
#include "base/wire.hpp"
#include "probe/stopwatch.hpp"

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
constexpr double kLongProductSeconds = 0.002;
/// A rate is the median of several windows. The kinds take turns, so that a busy spell touches all
/// alike. Each is longer than a time slice, so that ranks which share a core show it.
constexpr int kWindows = 7;
constexpr double kWindowSeconds = 0.01;

/// Weights that double in size, and activations to multiply them by.
class Rig {
 public:
  Rig(Backend& backend, Control& control, DType stored)
      : backend_(backend), control_(control), stored_(stored) {
    constexpr int64_t kAnyHeadDim = 64;
    backend.reserve({.rows = kMostRows, .linear_inputs = kLargestSide, .head_dim = kAnyHeadDim});
  }

  void grow(size_t most_bytes) {
    MatrixFormat format{kSmallestSide, kSmallestSide, stored_};
    for (;;) {
      add(format);
      if (format.rows < kLargestSide) {
        (format.rows == format.cols ? format.rows : format.cols) *= 2;
      }
      if (bytes_ + format.rows * format.cols * size_of(stored_) > most_bytes) break;
      if (outlasts(kLongPassSeconds, [&] { read(); })) break;
    }
    choose_product();
    // The launches for small weights would count against the read rate.
    while (matrices_[first_read_]->bytes * 8 < matrices_.back()->bytes) {
      bytes_ -= matrices_[first_read_++]->bytes;
    }
  }

  double read_rate() {
    return static_cast<double>(bytes_) * runs_a_second([&] { read(); });
  }

  double product_rate() {
    const double flops = 2.0 * product_rows_ * product_->rows * product_->cols;
    return flops * runs_a_second([&] { multiply(*product_, product_rows_); });
  }

 private:
  void add(const MatrixFormat& format) {
    Matrix& matrix = *matrices_.emplace_back(backend_.create_matrix(format));
    // Memory that was never written may be one shared page. These bytes are small in any type.
    std::vector<std::byte> rows(kFillRows * format.cols * size_of(stored_), std::byte{0x2c});
    for (int64_t first = 0; first < format.rows; first += kFillRows) {
      backend_.write_rows(matrix, first,
                          TensorView::dense(rows.data(), stored_, kFillRows, format.cols));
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

  void choose_product() {
    for (const auto& matrix : matrices_) {
      product_ = matrix.get();
      product_rows_ = std::clamp(2 * product_rows_, kFewestRows, kMostRows);
      make_room_for(*product_, product_rows_);
      if (outlasts(kLongProductSeconds, [&] { multiply(*product_, product_rows_); })) break;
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
  DType stored_;
  DType type_ = backend_.info().activation_type;
  std::vector<std::unique_ptr<Matrix>> matrices_;  // none is wider than it is high
  size_t first_read_ = 0;
  size_t bytes_ = 0;  // of those that are read
  const Matrix* product_ = nullptr;
  int64_t product_rows_ = 0;
  int64_t values_ = 0;  // in each of these two
  Buffer input_;
  Buffer output_;
};

}  // namespace

DeviceSpeed probe_device(Backend& backend, Control& control, DType stored, size_t most_bytes) {
  std::optional<Rig> rig;
  control.together(
      [&] { rig.emplace(backend, control, stored).grow(std::min(most_bytes, kEnoughBytes)); });
  const bool one_host = std::ranges::count(control.hosts(), control.host(0)) == control.size();
  const bool on_first_host = control.host(control.rank()) == control.host(0);
  std::vector<double> reads(kWindows);
  std::vector<double> products(kWindows);
  std::vector<double> lone_gains(kWindows, 1);
  for (int i = 0; i < kWindows; ++i) {
    control.together([&] { products[i] = rig->product_rate(); });
    control.together([&] { reads[i] = rig->read_rate(); });
    if (one_host) continue;
    control.together([&] {
      if (on_first_host) lone_gains[i] = rig->read_rate() / reads[i];
    });
  }
  DeviceSpeed speed{.read_rate = median(reads), .product_rate = median(products)};

  // What rank 0 gains while the other hosts rest stands for all.
  double gain = median(lone_gains);
  std::string message;
  WireWriter(message).values(gain);
  control.broadcast(message);
  WireReader(message).values(gain);
  speed.lone_read_rate *= gain;
  return speed;
}

}  // namespace tandem
