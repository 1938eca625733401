#pragma once

#include <memory>
#include <vector>

#include "backend/backend.hpp"
#include "tests/backend/grid.hpp"
#include "tests/backend/stack.hpp"

namespace tandem::test {

/// One sequence's part of a step.
struct Chunk {
  int32_t slot = 0;
  int32_t start = 0;
  std::vector<int32_t> tokens;  // one a row
  std::vector<int32_t> pages;
  int32_t prompt_tokens = 0;
  std::vector<int32_t> logit_rows;  // counted from the chunk's first row
  SamplingSettings sampling;
  std::vector<RankedToken> biases;
  std::vector<int32_t> skipped;
  int32_t drafts = 0;
  Anchor anchor = Anchor::kNone;
  StateUse state{};
};

/// A backend with conveniences for moving test data. It owns all that it allocates.
class Device {
 public:
  /// Columns on each side of a view. An odd margin leaves rows aligned to one value only.
  static constexpr int kOddMargin = 3;
  static constexpr int kAlignedMargin = 8;
  static constexpr OpLimits kDenseLimits{.rows = 512,
                                         .linear_inputs = 4096,
                                         .head_dim = 256,
                                         .vocab_size = 160'000,
                                         .query_heads = 128};

  /// An offset that no 32-bit index reaches.
  static constexpr int64_t kFarValues = int64_t{1} << 31;

  /// Is told of each view that no kernel may leave. The emulator can enforce that.
  static inline void (*on_view)(const TensorView&) = nullptr;

  explicit Device(std::unique_ptr<Backend> backend, const OpLimits& limits = kDenseLimits);

  Backend& operator*() const { return *backend_; }
  Backend* operator->() const { return backend_.get(); }
  DType activation_type() const { return backend_->info().activation_type; }

  /// From now on, the last row of each view and all pages of each cache lie past kFarValues. The
  /// memory between is allocated but never touched.
  void spread_out() { far_ = true; }
  /// Gives `cache` memory, in which `count` pages are NaN. Returns the number of the first.
  int32_t place_pages(KvCache& cache, int64_t count);

  /// Memory whose bytes are all 0xFF: NaN in every floating type, and -1 as an integer.
  void* poisoned(size_t bytes);

  template <typename T>
  T* put(const std::vector<T>& values) {
    auto* device = static_cast<T*>(poisoned(values.size() * sizeof(T)));
    backend_->write(device, values.data(), values.size() * sizeof(T));
    return device;
  }

  template <typename T>
  std::vector<T> get(const T* device, size_t count) {
    std::vector<T> values(count);
    read(values.data(), device, count * sizeof(T));
    return values;
  }

  /// A view of NaN, inside a frame of NaN that no op may read or write.
  TensorView blank(int64_t rows, int64_t cols, DType type, int margin = kOddMargin);
  TensorView put(const Grid& grid, DType type, int margin = kOddMargin);
  const float* put_floats(const Grid& row);
  Grid get(TensorView view);

  /// Loads `weight` in uneven pieces, last first, from unaligned and strided host memory.
  const Matrix& matrix(const Grid& weight, DType stored);
  const Matrix& matrix(const Stack& stack);
  void write_groups(const Stack& stack, Matrix& matrix, int64_t first_row = 0);

  Batch batch(const std::vector<Chunk>& chunks);

  void wait();
  testing::AssertionResult frames_are_intact();

 private:
  struct Framed {
    TensorView whole;
    int margin;
  };

  void poison(void* device, size_t bytes);
  void read(void* host, const void* device, size_t bytes);

  std::unique_ptr<Backend> backend_;
  std::vector<Buffer> buffers_;
  std::vector<std::unique_ptr<Matrix>> matrices_;
  std::vector<Framed> framed_;
  std::vector<std::vector<BatchSequence>> host_sequences_;
  bool far_ = false;
};

}  // namespace tandem::test
