#pragma once

#include <functional>
#include <memory>
#include <random>
#include <vector>

#include "backend/backend.hpp"

namespace tandem::bench {

/// How much memory and time a measurement takes.
struct Effort {
  size_t pool_bytes;  // several times any L2 cache
  int calls;          // in one graph
  int rounds;         // to take the median of
};

/// 0, 1, 2 and so on.
std::vector<int32_t> counting(int64_t count);

/// Random operands, and a clock, for timing ops as a model's step meets them: in a graph, and with
/// nothing of theirs in the L2 cache. Each request for an operand gives memory that is new to it.
class Rig {
 public:
  Rig(Backend& backend, Effort effort);

  const Effort& effort() const { return effort_; }
  std::mt19937& random() { return random_; }

  TensorView activations(int64_t rows, int64_t cols);
  TensorView floats(int64_t rows, int64_t cols);
  TensorView output(int64_t rows, int64_t cols, DType type = DType::kBFloat16);
  /// Returns copies of a random matrix in turn. They live as long as the function does.
  std::function<const Matrix&()> matrices(const MatrixFormat& format);
  const float* vector(int64_t size) { return floats(1, size).row<float>(0); }
  const float* frequencies(int rotary_dim);
  /// A step in which each of `count` sequences runs the last `rows` of its `context` tokens, on
  /// scattered pages.
  Batch batch(int count, int rows, int context, int vocab = 1,
              const SamplingSettings& settings = {});

  template <typename T>
  T* put(const std::vector<T>& values) {
    std::byte* device = kept_.emplace_back(backend_.allocate(values.size() * sizeof(T))).get();
    backend_.write(device, values.data(), values.size() * sizeof(T));
    return reinterpret_cast<T*>(device);
  }

  /// What one more call of `op` adds to a graph, which leaves out the cost of starting the graph.
  double seconds_in_graph(const std::function<void()>& op);
  /// The same for calls queued one by one, for work so long that queueing keeps ahead of it.
  double seconds_in_queue(const std::function<void()>& op);

 private:
  struct Pool {
    Buffer memory;
    size_t used = 0;
  };

  TensorView take(Pool& pool, int64_t rows, int64_t cols, DType type) const;
  double seconds_a_call(const std::function<void()>& one, const std::function<void()>& all);
  double cold_seconds(const std::function<void()>& enqueue);
  void wait();

  Backend& backend_;
  Effort effort_;
  std::vector<uint16_t> noise_;  // bfloat16. A pair of them is also an ordinary float.
  std::vector<uint8_t> float8_noise_;
  std::mt19937 random_{0};
  // Apart, as ops that work in place would leave bits that are NaN in the other type.
  Pool activations_;
  Pool floats_;
  Pool outputs_;
  Buffer evictor_;
  std::vector<Buffer> kept_;
  std::vector<std::vector<BatchSequence>> host_sequences_;
};

}  // namespace tandem::bench
