#pragma once

#include <random>
#include <vector>

#include "backend/cuda/reserved_bytes.hpp"
#include "core/arena.hpp"
#include "core/error.hpp"
#include "util/poll.hpp"
#include "util/strings.hpp"

namespace tandem::cuda {

using Results = std::vector<std::vector<float>>;  // the rows of all outputs

/// Device memory for the start-up check's trials, in one allocation, as each costs a call into the
/// driver.
class Bench {
 public:
  Bench(Backend& backend, void* workspace)
      : backend_(backend),
        workspace_(workspace),
        device_(backend.allocate(kMiB)),
        host_(backend.allocate_staging(kMiB)) {}

  Backend* operator->() const { return &backend_; }
  DType type() const { return backend_.info().activation_type; }

  /// Runs `trial`, which gets the same inputs each time, and reads the views that it returns.
  template <typename Trial>
  Results run(Trial trial) {
    arena_ = Arena(device_.get());
    random_.seed();
    // What the last run left there would hide a kernel that fails to write it.
    backend_.zero(TensorView::dense(workspace_, DType::kFloat32, 1,
                                    kSelfCheckWorkspaceBytes / sizeof(float)));
    const std::vector<TensorView> outputs = trial(*this);
    backend_.download(host_.get(), device_.get(), arena_.used());
    const Fence fence = backend_.fence();
    if (!poll_until([&] { return backend_.reached(fence); }, Seconds(0.01), kDeadline)) {
      fail(ErrorKind::kDevice, "a kernel has not ended in {:g} s; check the GPU with nvidia-smi",
           kDeadline.count());
    }
    Results results;
    for (const TensorView& view : outputs) {
      for (int64_t row = 0; row < view.rows; ++row) {
        convert(host_.get() + (view.row(row) - device_.get()), view.type,
                results.emplace_back(view.cols).data(), DType::kFloat32, view.cols);
      }
    }
    return results;
  }

  template <typename T>
  T* put(const std::vector<T>& values) {
    T* device = arena_.take<T>(values.size());
    backend_.write(device, values.data(), values.size() * sizeof(T));
    return device;
  }

  /// Outputs start as noise too, so that a value left unwritten shows.
  TensorView noise(DType type, int64_t rows, int64_t cols) {
    const std::vector<float> values = host_noise(rows * cols, 1);
    std::vector<std::byte> bytes(values.size() * size_of(type));
    convert(values.data(), DType::kFloat32, bytes.data(), type, values.size());
    return TensorView::dense(put(bytes), type, rows, cols);
  }

  const float* floats(int64_t count) { return put(host_noise(count, 1)); }

  const Matrix& matrix(DType stored, int64_t rows, int64_t cols, int64_t count = 1) {
    if (WeightFormat(stored).grouped()) return grouped_matrix(stored, rows, cols, count);
    // Small scale blocks, so that a small matrix has several.
    Matrix& matrix =
        *matrices_.emplace_back(backend_.create_matrix({rows, cols, {stored, 8, 64}, count}));
    if (matrix.weight.quantized()) {
      std::vector<uint8_t> codes(count * rows * cols);
      for (uint8_t& code : codes) code = random_() >> 8 & 0xbf;  // below 2, subnormals included
      backend_.write_rows(matrix, 0, TensorView::dense(codes.data(), stored, count * rows, cols));
      backend_.write_scales(matrix, host_noise(matrix.scale_count(), 0.2F).data());
    } else {
      std::vector<float> values = host_noise(count * rows * cols, 0.1F);
      backend_.write_rows(matrix, 0, TensorView::dense(values.data(), stored, count * rows, cols));
    }
    return matrix;
  }

 private:
  static constexpr Seconds kDeadline{60};

  const Matrix& grouped_matrix(DType type, int64_t rows, int64_t cols, int64_t count) {
    const WeightFormat format = type == DType::kFloat4 ? WeightFormat(type, 1, 16, DType::kFloat8)
                                                       : WeightFormat(type, 1, 32, DType::kFloat16);
    Matrix& matrix = *matrices_.emplace_back(backend_.create_matrix({rows, cols, format, count}));
    const int levels = 1 << bits_of(type);
    const int64_t stride = cols * bits_of(type) / 8;
    std::vector<uint8_t> codes(count * rows * stride);
    std::vector<uint8_t> zeros(matrix.scale_count());
    for (uint8_t& code : codes) code = random_() >> 8;
    for (uint8_t& zero : zeros) zero = (random_() >> 8) % levels;
    const std::vector<float> scales = host_noise(matrix.scale_count(), 0.5F / levels);
    backend_.write_groups(matrix, 0,
                          {type, count * rows, cols, codes.data(), stride, format.scale_cols, 0,
                           scales.data(), zeros.data()});
    return matrix;
  }

  std::vector<float> host_noise(int64_t count, float bound) {
    std::uniform_real_distribution<float> uniform(-bound, bound);
    std::vector<float> values(count);
    for (float& value : values) value = uniform(random_);
    return values;
  }

  Backend& backend_;
  void* workspace_;
  Buffer device_;
  Buffer host_;
  Arena arena_;
  std::minstd_rand random_;
  std::vector<std::unique_ptr<Matrix>> matrices_;
};

}  // namespace tandem::cuda
