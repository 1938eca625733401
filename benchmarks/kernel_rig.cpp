#include "benchmarks/kernel_rig.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.hpp"
#include "planner/stopwatch.hpp"
#include "util/poll.hpp"
#include "util/strings.hpp"

namespace tandem::bench {
namespace {

constexpr int64_t kAlignment = 256;
constexpr Seconds kPatience{30};

/// Not zeros, on which a GPU draws less power and runs faster.
std::vector<uint16_t> normal_noise(size_t count) {
  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  std::vector<uint16_t> noise(count);
  convert(values.data(), DType::kFloat32, noise.data(), DType::kBFloat16, count);
  return noise;
}

/// Codes of either sign below 2, so none is NaN.
std::vector<uint8_t> float8_noise(size_t count) {
  std::mt19937 random(0);
  std::vector<uint8_t> noise(count);
  for (uint8_t& code : noise) code = random() & 0xBF;
  return noise;
}

}  // namespace

std::vector<int32_t> counting(int64_t count) {
  std::vector<int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Rig::Rig(Backend& backend, Effort effort)
    : backend_(backend),
      effort_(effort),
      noise_(normal_noise(std::min<size_t>(effort.pool_bytes, 16 * kMiB) / 2)),
      float8_noise_(float8_noise(noise_.size())),
      activations_{backend.allocate(effort.pool_bytes)},
      floats_{backend.allocate(effort.pool_bytes)},
      outputs_{backend.allocate(effort.pool_bytes)},
      evictor_(backend.allocate(effort.pool_bytes)) {
  const size_t step = 2 * noise_.size();
  for (std::byte* pool : {activations_.memory.get(), floats_.memory.get(), evictor_.get()}) {
    for (size_t at = 0; at < effort.pool_bytes; at += step) {
      backend.write(pool + at, noise_.data(), std::min(step, effort.pool_bytes - at));
    }
  }
}

TensorView Rig::take(Pool& pool, int64_t rows, int64_t cols, DType type) const {
  const size_t bytes = round_up(rows * cols * size_of(type), kAlignment);
  if (bytes > effort_.pool_bytes) refuse("an operand of {} exceeds its pool", format_bytes(bytes));
  if (pool.used + bytes > effort_.pool_bytes) pool.used = 0;
  pool.used += bytes;
  return TensorView::dense(pool.memory.get() + pool.used - bytes, type, rows, cols);
}

TensorView Rig::activations(int64_t rows, int64_t cols) {
  return take(activations_, rows, cols, DType::kBFloat16);
}

TensorView Rig::floats(int64_t rows, int64_t cols) {
  return take(floats_, rows, cols, DType::kFloat32);
}

TensorView Rig::output(int64_t rows, int64_t cols, DType type) {
  return take(outputs_, rows, cols, type);
}

std::function<const Matrix&()> Rig::matrices(const MatrixFormat& format) {
  const bool is_float8 = format.weight.type == DType::kFloat8;
  const auto bytes =
      static_cast<int64_t>(format.count * format.weight.bytes(format.rows, format.cols));
  const int64_t step = std::ssize(noise_) / format.cols;
  void* noise = is_float8 ? static_cast<void*>(float8_noise_.data()) : noise_.data();
  const TensorView host = TensorView::dense(noise, format.weight.type, step, format.cols);
  const std::vector<float> scales(format.scale_count(), 0.03F);
  const std::vector<uint8_t> zeros(step, 8);

  std::vector<std::shared_ptr<Matrix>> copies(
      std::min<int64_t>(ceil_div(effort_.pool_bytes / 2, bytes), effort_.calls));
  for (std::shared_ptr<Matrix>& copy : copies) {
    copy = backend_.create_matrix(format);
    for (int64_t weight = 0; weight < format.count; ++weight) {
      for (int64_t row = 0; row < format.rows; row += step) {
        const int64_t first = weight * format.rows + row;
        const int64_t rows = std::min(step, format.rows - row);
        if (format.weight.grouped()) {
          const auto* codes = static_cast<const uint8_t*>(noise);
          backend_.write_groups(*copy, first,
                                {host.type, rows, host.cols, codes, host.cols, host.cols, 0,
                                 scales.data(), zeros.data()});
        } else {
          backend_.write_rows(*copy, first, host.first_rows(rows));
        }
      }
    }
    if (is_float8) backend_.write_scales(*copy, scales.data());
  }
  return [copies, turn = size_t{0}]() mutable -> const Matrix& {
    return *copies[turn++ % copies.size()];
  };
}

const float* Rig::frequencies(int rotary_dim) {
  std::vector<float> values(rotary_dim / 2);
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::pow(1e6F, -2.F * i / rotary_dim);
  return put(values);
}

Batch Rig::batch(int count, int rows, int context, int vocab, const SamplingSettings& settings) {
  const auto pages_each = static_cast<int32_t>(ceil_div(context, kPageTokens));
  std::vector<int32_t> pages = counting(count * pages_each);
  std::ranges::shuffle(pages, random_);
  std::vector<int32_t> tokens(count * rows);
  for (int32_t& token : tokens) token = static_cast<int32_t>(random_() % vocab);
  std::vector<int32_t> sequence_of_row;
  std::vector<int32_t> logit_rows(count);
  std::vector<BatchSequence> sequences(count);
  for (int i = 0; i < count; ++i) {
    sequence_of_row.insert(sequence_of_row.end(), rows, i);
    logit_rows[i] = (i + 1) * rows - 1;
    sequences[i] = {.slot = i,
                    .first_row = i * rows,
                    .rows = rows,
                    .start = context - rows,
                    .prompt_tokens = context,
                    .first_page = i * pages_each,
                    .sampling = settings};
  }
  return {.row_count = count * rows,
          .sequence_count = count,
          .logit_count = count,
          .tokens = put(tokens),
          .sequence_of_row = put(sequence_of_row),
          .logit_rows = put(logit_rows),
          .sequences = put(sequences),
          .pages = put(pages),
          .host_sequences = host_sequences_.emplace_back(sequences).data()};
}

double Rig::seconds_in_graph(const std::function<void()>& op) {
  op();
  wait();
  const std::unique_ptr<Graph> one = backend_.capture(op);
  const std::unique_ptr<Graph> all = backend_.capture([&] {
    for (int call = 0; call < effort_.calls; ++call) op();
  });
  if (!one || !all) fail(ErrorKind::kDevice, "this backend records no graphs");
  return seconds_a_call([&] { one->replay(); }, [&] { all->replay(); });
}

double Rig::seconds_in_queue(const std::function<void()>& op) {
  return seconds_a_call(op, [&] {
    for (int call = 0; call < effort_.calls; ++call) op();
  });
}

double Rig::seconds_a_call(const std::function<void()>& one, const std::function<void()>& all) {
  // The median also drops the first round, which uploads the graphs.
  std::vector<double> extra(effort_.rounds);
  for (double& seconds : extra) seconds = cold_seconds(all) - cold_seconds(one);
  return std::max(median(extra) / (effort_.calls - 1), 1e-9);
}

double Rig::cold_seconds(const std::function<void()>& enqueue) {
  // This copy pushes everything else out of the L2 cache.
  constexpr int64_t kCols = 4096;
  const auto rows = static_cast<int64_t>(effort_.pool_bytes / 2 / sizeof(float) / kCols);
  const TensorView both = TensorView::dense(evictor_.get(), DType::kFloat32, 2 * rows, kCols);
  backend_.copy(both.first_rows(rows), both.slice_rows({rows, 2 * rows}));
  wait();
  const Clock::time_point began = Clock::now();
  enqueue();
  wait();
  return Seconds(Clock::now() - began).count();
}

void Rig::wait() {
  const Fence fence = backend_.fence();
  if (!poll_until([&] { return backend_.reached(fence); }, kPatience, kPatience)) {
    fail(ErrorKind::kDevice, "the GPU did not finish in {} s", kPatience.count());
  }
}

}  // namespace tandem::bench
