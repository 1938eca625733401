#include "backend/cpu/cpu_backend.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "backend/cpu/host_memory.hpp"
#include "backend/cpu/thread_pool.hpp"
#include "base/error.hpp"
#include "kernels/cpu/kv_page.hpp"
#include "kernels/cpu/rotary.hpp"
#include "kernels/cpu/sampling.hpp"
#include "kernels/cpu/vector_kernels.hpp"

namespace tandem {
namespace {

/// Several tasks a thread even out cores that differ in speed or are shared.
constexpr int64_t kTasksPerThread = 4;
/// Less work than this, in elements, is not worth handing to another thread.
constexpr int64_t kSmallestTask = 16384;

struct CpuMatrix final : Matrix {
  cpu::PackedMatrix packed{};
};

const cpu::PackedMatrix& packed(const Matrix& matrix) {
  return static_cast<const CpuMatrix&>(matrix).packed;
}

const BatchSequence& sequence_of(const Batch& batch, int64_t row) {
  return batch.sequences[batch.sequence_of_row[row]];
}

int32_t token_of(const Batch& batch, const SamplerState& state, int64_t row) {
  const int32_t token = batch.tokens[row];
  return token == kLastOutput ? state.last_output[sequence_of(batch, row).slot] : token;
}

uint32_t* history_of(const SamplerState& state, const BatchSequence& sequence) {
  return state.history + int64_t{sequence.slot} * state.vocab_size;
}

cpu::Draw draw_at(const Batch& batch, int32_t row) {
  const BatchSequence& sequence = sequence_of(batch, row);
  return {sequence.sampling, sequence.position_of(row),
          std::span(batch.biases + sequence.first_bias, sequence.bias_count)};
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : pool_(threads) {}

  DeviceInfo info() const override {
    return {.kind = "cpu",
            .description = fmt::format("{}, {} thread{}", kernels_.instruction_set, pool_.size(),
                                       pool_.size() == 1 ? "" : "s"),
            .id = "cpu",
            .activation_type = DType::kFloat32,
            .asynchronous = false};
  }
  DeviceMemory memory() const override { return host_memory(); }
  void* native_stream() const override { return nullptr; }

  void reserve(const OpLimits& limits) override {
    if (limits.head_dim > cpu::kMaxHeadDim) {
      refuse("head size {} is not supported; the CPU runs sizes up to {}", limits.head_dim,
             cpu::kMaxHeadDim);
    }
    samplers_.clear();
    for (int i = 0; i < pool_.size(); ++i) samplers_.emplace_back(limits.vocab_size);
  }

  Buffer allocate(size_t bytes) override { return map_lazily(bytes); }
  Buffer allocate_staging(size_t bytes) override { return map_lazily(bytes); }
  DType matrix_type(DType stored) const override { return stored; }

  std::unique_ptr<Matrix> create_matrix(const MatrixFormat& format) override {
    auto matrix = std::make_unique<CpuMatrix>();
    matrix->packed = {nullptr, format.stored, format.rows, format.cols, kernels_.block_rows};
    static_cast<MatrixFormat&>(*matrix) = format;
    matrix->bytes = matrix->packed.bytes();
    matrix->packed.data = weights_.take(matrix->bytes);
    return matrix;
  }

  void write_rows(Matrix& matrix, int64_t first_row, TensorView host_rows) override {
    for_ranges(host_rows.rows, host_rows.cols, [&](Range rows) {
      cpu::pack_rows(host_rows.slice_rows(rows), first_row + rows.begin, packed(matrix));
    });
  }

  void write(void* device, const void* host, size_t bytes) override {
    if (bytes != 0) std::memcpy(device, host, bytes);
  }
  void upload(void* device, const void* staging, size_t bytes) override {
    write(device, staging, bytes);
  }
  void download(void* staging, const void* device, size_t bytes) override {
    write(staging, device, bytes);
  }
  void copy(TensorView from, TensorView to) override {
    for_rows(to, [&](int64_t row) { std::memcpy(to.row(row), from.row(row), to.row_bytes()); });
  }
  void zero(TensorView view) override {
    for_rows(view, [&](int64_t row) { std::memset(view.row(row), 0, view.row_bytes()); });
  }
  Fence fence() override { return 0; }
  bool reached(Fence /*fence*/) override { return true; }

  void embed(const Batch& batch, const SamplerState& state, const Matrix& table, int64_t first_id,
             TensorView sum) override {
    for_rows(sum, [&](int64_t row) {
      const int64_t index = token_of(batch, state, row) - first_id;
      if (Range{0, table.rows}.contains(index)) {
        cpu::unpack_row(packed(table), index, sum.row<float>(row));
      } else {
        std::fill_n(sum.row<float>(row), sum.cols, 0.0F);
      }
    });
  }

  void linear(TensorView activation, const Matrix& weight, const float* bias,
              TensorView sum) override {
    if (sum.empty()) return;
    const cpu::PackedMatrix& matrix = packed(weight);
    const int64_t block_work = matrix.block_rows * (matrix.cols + 1) * sum.rows;
    for_ranges(matrix.blocks(), block_work,
               [&](Range blocks) { kernels_.multiply(activation, matrix, blocks, bias, sum); });
  }

  void add_and_norm(TensorView sum, const float* bias, TensorView residual, const float* weight,
                    float epsilon, TensorView activation) override {
    for_rows(residual, [&](int64_t row) {
      float* total = residual.row<float>(row);
      kernels_.add(sum.row<float>(row), total, residual.cols);
      if (bias != nullptr) kernels_.add(bias, total, residual.cols);
      kernels_.rms_norm(total, weight, epsilon, activation.row<float>(row), residual.cols);
    });
  }

  void rotate_and_store(const Batch& batch, TensorView qkv, const Rotation& rotation,
                        const KvCache& cache) override {
    for_rows(qkv, [&](int64_t row) {
      const BatchSequence& sequence = sequence_of(batch, row);
      const int32_t position = sequence.position_of(row);
      const int32_t page = batch.pages[sequence.first_page + position / kPageTokens];
      cpu::rotate_and_store(kernels_, std::span(qkv.row<float>(row), qkv.cols), position, page,
                            rotation, cache);
    });
  }

  void attend(const Batch& batch, TensorView queries, const HeadGroups& groups,
              const KvCache& cache, float scale, TensorView out) override {
    if (out.empty()) return;
    // A task is a run of (row, query head) pairs under one KV head. Long runs share their reads
    // of the cache, so they are cut shorter only to give every thread one.
    const int64_t pairs = out.rows * groups.largest;
    const int64_t run = std::min<int64_t>(ceil_div(pairs, ceil_div(pool_.size(), cache.kv_heads)),
                                          cpu::kMaxTileQueries);
    const int64_t runs = ceil_div(pairs, run);
    pool_.run(runs * cache.kv_heads, [&](int64_t task, int) {
      const auto kv_head = static_cast<int32_t>(task % cache.kv_heads);
      const int64_t begin = (runs - 1 - task / cache.kv_heads) * run;  // the longest rows first
      const Range heads{groups.first_query[kv_head], groups.first_query[kv_head + 1]};
      cpu::Query tile[cpu::kMaxTileQueries];
      size_t count = 0;
      for (int64_t pair = begin, end = std::min(begin + run, pairs); pair < end; ++pair) {
        const int64_t row = pair / groups.largest;
        const int64_t head = heads.begin + pair % groups.largest;
        const BatchSequence& sequence = sequence_of(batch, row);
        if (heads.contains(head)) {
          tile[count++] = {queries.row<float>(row) + head * cache.head_dim,
                           out.row<float>(row) + head * cache.head_dim,
                           sequence.position_of(row) + 1};
        }
        const int64_t sequence_end = int64_t{sequence.first_row + sequence.rows} * groups.largest;
        if (count > 0 && pair + 1 == std::min(end, sequence_end)) {
          kernels_.attend({{tile, count}, batch.pages + sequence.first_page, kv_head, scale},
                          cache);
          count = 0;
        }
      }
    });
  }

  // TRANSITIONAL: replace each with the real op.
  size_t reserved_bytes(const OpLimits&) const override { return 0; }
  void write_scales(Matrix&, const float*) override { throw 0; }
  void norm(TensorView, const float*, float) override { throw 0; }
  void per_head_linear(TensorView, const Matrix&, TensorView) override { throw 0; }
  void rotate_and_store_latent(const Batch&, TensorView, int32_t, TensorView, const LatentRotation&,
                               const KvCache&) override { throw 0; }
  void attend_absorbed(const Batch&, TensorView, TensorView, const KvCache&, float, TensorView) override { throw 0; }
  void route(const Batch&, TensorView, const Router&, ExpertChoice*) override { throw 0; }
  void add_experts(TensorView, const ExpertChoice*, int32_t, const Experts&, TensorView) override { throw 0; }

  void swiglu(TensorView gate, TensorView up, TensorView out) override {
    for_rows(out, [&](int64_t row) {
      kernels_.swiglu(gate.row<float>(row), up.row<float>(row), out.row<float>(row), out.cols);
    });
  }

  void gather_rows(TensorView from, const int32_t* rows, TensorView to) override {
    for_rows(to, [&](int64_t i) { std::memcpy(to.row(i), from.row(rows[i]), to.row_bytes()); });
  }

  void record_history(const Batch& batch, const SamplerState& state) override {
    for (const BatchSequence& sequence : std::span(batch.sequences, batch.sequence_count)) {
      if (!sequence.sampling.penalised()) continue;
      uint32_t* history = history_of(state, sequence);
      if (sequence.history_is_stale()) std::fill_n(history, state.vocab_size, 0);
      const auto record = [&](int32_t token, int32_t position) {
        uint32_t& entry = history[token];
        entry = position < sequence.prompt_tokens ? entry | kInPrompt : entry + 1;
      };
      for (int32_t at = 0; at < sequence.skipped_count; ++at) {
        record(batch.skipped[sequence.first_skipped + at], at);
      }
      for (int32_t row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
        record(token_of(batch, state, row), sequence.position_of(row));
      }
    }
  }

  void propose(const Batch& batch, const SamplerState& state, TensorView logits, int64_t first_id,
               TensorView scores, Proposal* proposals) override {
    pool_.run(batch.logit_count, [&](int64_t i, int thread) {
      const int32_t row = batch.logit_rows[i];
      const BatchSequence& sequence = sequence_of(batch, row);
      const cpu::LogitShard shard{.logits = std::span(logits.row<float>(i), logits.cols),
                                  .first_id = static_cast<int32_t>(first_id),
                                  .whole = logits.cols == state.vocab_size,
                                  .history = sequence.sampling.penalised()
                                                 ? history_of(state, sequence) + first_id
                                                 : nullptr};
      samplers_[thread].propose(kernels_, shard, draw_at(batch, row), scores.row<float>(i),
                                proposals[i]);
    });
  }

  void decide(const Batch& batch, const SamplerState& state, const Proposal* proposals, int shards,
              SampledToken* tokens) override {
    for (int32_t i = 0; i < batch.logit_count; ++i) {
      const int32_t row = batch.logit_rows[i];
      const BatchSequence& sequence = sequence_of(batch, row);
      tokens[i] =
          samplers_[0].decide(proposals + i, shards, batch.logit_count, draw_at(batch, row));
      if (row + 1 == sequence.first_row + sequence.rows) {
        state.last_output[sequence.slot] = tokens[i].id;
      }
    }
  }

 private:
  /// Shares [0, count) between the threads, where each unit is `unit_work` elements of work.
  void for_ranges(int64_t count, int64_t unit_work, const auto& body) {
    if (count == 0 || unit_work == 0) return;
    const int64_t most = std::min(count, pool_.size() == 1 ? 1 : pool_.size() * kTasksPerThread);
    const int64_t tasks = std::clamp<int64_t>(count * unit_work / kSmallestTask, 1, most);
    pool_.run(tasks, [&](int64_t task, int) {
      body(Range{count * task / tasks, count * (task + 1) / tasks});
    });
  }

  void for_rows(TensorView view, const auto& body) {
    for_ranges(view.rows, view.cols, [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end; ++row) body(row);
    });
  }

  const cpu::VectorKernels kernels_ = cpu::select_vector_kernels();
  WeightArena weights_;
  std::vector<cpu::Sampler> samplers_;  // one a thread
  ThreadPool pool_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(int threads) {
  return std::make_unique<CpuBackend>(threads);
}

}  // namespace tandem
