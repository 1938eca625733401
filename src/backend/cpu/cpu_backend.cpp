#include "backend/cpu/cpu_backend.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "backend/cpu/cpu_matrix.hpp"
#include "backend/cpu/delta_rule.hpp"
#include "backend/cpu/expanded_mla.hpp"
#include "backend/cpu/expert_mixer.hpp"
#include "backend/cpu/host_memory.hpp"
#include "backend/cpu/paged_attention.hpp"
#include "backend/cpu/read_ahead.hpp"
#include "backend/cpu/sparse_attention.hpp"
#include "backend/cpu/workers.hpp"
#include "core/error.hpp"
#include "kernels/common/drafting.hpp"
#include "kernels/cpu/kv_page.hpp"
#include "kernels/cpu/sampling.hpp"
#include "kernels/cpu/scalar_kernels.hpp"
#include "kernels/cpu/vector_kernels.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

const BatchSequence& sequence_of(const Batch& batch, int64_t row) {
  return batch.sequences[batch.sequence_of_row[row]];
}

int32_t page_of(const Batch& batch, int64_t row) {
  const BatchSequence& sequence = sequence_of(batch, row);
  return batch.pages[sequence.first_page + sequence.position_of(row) / kPageTokens];
}

int32_t token_of(const Batch& batch, const SamplerState& state, int64_t row) {
  const int32_t token = batch.tokens[row];
  return token == kLastOutput ? state.last_output[sequence_of(batch, row).slot] : token;
}

uint32_t* history_of(const SamplerState& state, const BatchSequence& sequence) {
  return state.history + int64_t{sequence.slot} * state.vocab_size;
}

cpu::Draw draw_at(const Batch& batch, const SamplerState& state, int32_t logit_row) {
  const int32_t row = batch.logit_rows[logit_row];
  const BatchSequence& sequence = sequence_of(batch, row);
  return {sequence.sampling, batch.token_position(row),
          std::span(batch.biases + sequence.first_bias, sequence.bias_count),
          AllowedTokens::of(batch, logit_row, state.vocab_size),
          PendingTokens::of(batch, state, row)};
}

/// The ops that need memory of their own.
struct Scratch {
  ExpertMixer experts;
  ExpandedMla expansion;
  SparseAttention sparse;
  InputRounder round;
};

Scratch lay_out_scratch(const OpLimits& limits, DType precision, Arena& arena) {
  return {ExpertMixer(limits, arena), ExpandedMla(limits, arena), SparseAttention(limits, arena),
          InputRounder(precision, ExpertMixer::most_rows(limits), limits.linear_inputs, arena)};
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(int threads, ProgressTracker* tracker, DType precision)
      : workers_(threads, tracker), precision_(precision) {}

  DeviceInfo info() const override {
    return {.kind = "cpu",
            .description =
                fmt::format("{}, {}", kernels_.instruction_set, counted(workers_.size(), "thread")),
            .id = "cpu",
            .activation_type = DType::kFloat32,
            .asynchronous = false};
  }
  DeviceMemory memory() const override { return host_memory(); }
  void* native_stream() const override { return nullptr; }

  void reserve(const OpLimits& limits) override {
    if (limits.head_dim - limits.latent_dim > cpu::kMaxHeadDim) {
      refuse("head size {} is not supported; the CPU runs sizes up to {}", limits.head_dim,
             cpu::kMaxHeadDim);
    }
    samplers_.clear();
    for (int i = 0; i < workers_.size(); ++i) samplers_.emplace_back(limits.vocab_size);
    scratch_memory_ = map_lazily(reserved_bytes(limits));
    Arena arena(scratch_memory_.get());
    scratch_ = lay_out_scratch(limits, precision_, arena);
  }

  size_t reserved_bytes(const OpLimits& limits) const override {
    return cpu_reserved_bytes(limits);
  }

  Buffer allocate(size_t bytes) override { return map_lazily(bytes); }
  Buffer allocate_staging(size_t bytes) override { return map_lazily(bytes); }
  DType matrix_type(DType stored) const override { return stored; }

  std::unique_ptr<Matrix> create_matrix(const MatrixFormat& format) override {
    auto matrix = std::make_unique<CpuMatrix>();
    static_cast<MatrixFormat&>(*matrix) = format;
    matrix->first = {nullptr, format.weight, format.rows, format.cols, kernels_.block_rows};
    matrix->bytes = format.count * matrix->first.bytes();
    matrix->first.data = weights_.take(matrix->bytes);
    return matrix;
  }

  void write_rows(Matrix& matrix, int64_t first_row, TensorView host_rows) override {
    workers_.for_ranges(host_rows.rows, host_rows.cols, [&](Range rows) {
      cpu::pack_rows(host_rows.slice_rows(rows), first_row % matrix.rows + rows.begin,
                     packed(matrix, first_row / matrix.rows));
    });
  }

  void write_groups(Matrix& matrix, int64_t first_row, const QuantizedRows& host_rows) override {
    workers_.for_ranges(host_rows.rows, host_rows.cols, [&](Range rows) {
      cpu::pack_groups(host_rows.slice_rows(rows), first_row % matrix.rows + rows.begin,
                       packed(matrix, first_row / matrix.rows));
    });
  }

  void write_scales(Matrix& matrix, const float* host_scales) override {
    for (int64_t index = 0; index < matrix.count; ++index) {
      const cpu::PackedMatrix weight = packed(matrix, index);
      write(weight.scales(), host_scales + index * weight.scale_count(),
            weight.scale_count() * sizeof(float));
    }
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
    workers_.for_rows(
        to, [&](int64_t row) { std::memcpy(to.row(row), from.row(row), to.row_bytes()); });
  }
  void zero(TensorView view) override {
    workers_.for_rows(view, [&](int64_t row) { std::memset(view.row(row), 0, view.row_bytes()); });
  }
  Fence fence() override { return 0; }
  bool reached(Fence /*fence*/) override { return true; }
  ThreadPool& threads() { return workers_; }
  bool read_ahead() { return ahead_.advance(); }

  void embed(const Batch& batch, const SamplerState& state, const Matrix& table, int64_t first_id,
             TensorView partial) override {
    workers_.for_rows(partial, [&](int64_t row) {
      const int64_t index = token_of(batch, state, row) - first_id;
      if (Range{0, table.rows}.contains(index)) {
        (table.weight.grouped() ? cpu::unpack_grouped_row : cpu::unpack_row)(
            packed(table), index, partial.row<float>(row));
      } else {
        std::fill_n(partial.row<float>(row), partial.cols, 0.0F);
      }
    });
  }

  void linear(TensorView activation, const Matrix& weight, const float* bias,
              TensorView partial) override {
    if (partial.empty()) return;
    const cpu::PackedMatrix matrix = packed(weight);
    const TensorView input = scratch_.round(workers_, matrix, activation);
    const int64_t block_work = matrix.block_rows * (matrix.cols + 1) * partial.rows;
    workers_.for_ranges(matrix.blocks(), block_work, [&](Range blocks) {
      kernels_.multiply(input, matrix, blocks, bias, partial);
    });
    // A model creates its weights in the order in which it uses them.
    ahead_.aim_at(weights_.taken_from(matrix.data + weight.bytes));
  }

  void add_and_norm(Addends partial, const float* bias, TensorView residual, const float* weight,
                    float epsilon, TensorView activation) override {
    workers_.for_rows(residual, [&](int64_t row) {
      float* total = residual.row<float>(row);
      for (const TensorView& term : {partial.first, partial.second}) {
        if (term.data != nullptr) kernels_.add(term.row<float>(row), total, residual.cols);
      }
      if (bias != nullptr) kernels_.add(bias, total, residual.cols);
      kernels_.rms_norm(total, weight, epsilon, activation.row<float>(row), residual.cols);
    });
  }

  void rotate_and_store(const Batch& batch, TensorView qkv, const Rotation& rotation,
                        const KvCache& cache) override {
    workers_.for_rows(qkv, [&](int64_t row) {
      cpu::rotate_and_store(kernels_, std::span(qkv.row<float>(row), qkv.cols),
                            sequence_of(batch, row).position_of(row), page_of(batch, row), rotation,
                            cache);
    });
  }

  void attend(const Batch& batch, TensorView queries, const HeadGroups& groups,
              const KvCache& cache, float scale, TensorView out) override {
    PagedAttention{batch, queries, {}, groups, cache, scale, out}.run(workers_, {0, out.rows});
  }

  void norm(TensorView activation, const float* weight, float epsilon) override {
    workers_.for_rows(activation, [&](int64_t row) {
      float* values = activation.row<float>(row);
      kernels_.rms_norm(values, weight, epsilon, values, activation.cols);
    });
  }

  void per_head_linear(TensorView input, const Matrix& weights, TensorView out) override {
    if (out.empty()) return;
    workers_.multiply_all({0, weights.count}, [&](int64_t head) {
      const int64_t first = head * input.cols / weights.count;
      return CpuGemm{input.slice_cols({first, first + weights.cols}), packed(weights, head),
                     out.slice_cols(Range{head, head + 1}.scaled(weights.rows))};
    });
  }

  void rotate_and_store_latent(const Batch& batch, TensorView queries, int32_t heads,
                               TensorView keys, const MlaRotation& rotation,
                               const KvCache& cache) override {
    workers_.for_rows(queries, [&](int64_t row) {
      cpu::rotate_and_store_latent(
          kernels_, std::span(queries.row<float>(row), queries.cols), heads, keys.row<float>(row),
          sequence_of(batch, row).position_of(row), page_of(batch, row), rotation, cache);
    });
  }

  void attend_absorbed(const Batch& batch, TensorView absorbed, TensorView queries,
                       const KvCache& cache, float scale, TensorView out) override {
    attend_absorbed_rows(batch, {0, out.rows}, absorbed, queries, cache, scale, out);
  }

  void attend_mla(const Batch& batch, TensorView queries, const MlaWeights& weights,
                  const KvCache& cache, float scale, TensorView scratch, TensorView out) override {
    if (out.empty()) return;
    const TensorView absorbed = scratch.slice_cols({0, scratch.cols / 2});
    const TensorView mixed = scratch.slice_cols({scratch.cols / 2, scratch.cols});
    const auto absorb = [&](Range rows) {
      per_head_linear(queries.slice_rows(rows), weights.keys, absorbed.slice_rows(rows));
      attend_absorbed_rows(batch, rows, absorbed, queries, cache, scale, mixed);
      per_head_linear(mixed.slice_rows(rows), weights.values, out.slice_rows(rows));
    };
    int64_t done = 0;
    for (const BatchSequence& sequence : std::span(batch.sequences, batch.sequence_count)) {
      if (!ExpandedMla::suits(sequence.rows, weights)) continue;
      const Range rows{sequence.first_row, sequence.first_row + sequence.rows};
      absorb({done, rows.begin});
      scratch_.expansion.run(
          workers_, {sequence.start, batch.pages + sequence.first_page, queries.slice_rows(rows),
                     weights, cache, scale, out.slice_rows(rows)});
      done = rows.end;
    }
    absorb({done, out.rows});
  }

  void rotate_and_store_index(const Batch& batch, TensorView queries, TensorView keys,
                              const Indexer& indexer) override {
    workers_.for_rows(queries, [&](int64_t row) {
      cpu::rotate_and_store_index(kernels_, queries.row<float>(row), keys.row<float>(row),
                                  sequence_of(batch, row).position_of(row), page_of(batch, row),
                                  indexer);
    });
  }

  void attend_sparse(const Batch& batch, const IndexQueries& index, const Indexer& indexer,
                     TensorView absorbed, TensorView queries, const KvCache& cache, float scale,
                     TensorView out) override {
    if (out.empty()) return;
    const int32_t heads[] = {0, static_cast<int32_t>(out.cols / cache.latent_dim)};
    scratch_.sparse.run(workers_, {batch, queries, absorbed, {heads, heads[1]}, cache, scale, out},
                        index, indexer);
  }

  void delta_rule(const Batch& batch, TensorView qkvz, TensorView ba, const DeltaWeights& weights,
                  const RecurrentCache& cache, TensorView scratch, TensorView out) override {
    DeltaRule{batch, qkvz, ba, weights, cache, scratch, out}.run(workers_);
  }

  void gate(TensorView values, TensorView gates) override {
    workers_.for_rows(values, [&](int64_t row) {
      float divisor = 1;
      for (int64_t col = 0; col < values.cols; ++col) {
        if (col < gates.cols) divisor = 1 + std::exp(-gates.row<float>(row)[col]);
        values.row<float>(row)[col] /= divisor;
      }
    });
  }

  void route(const Batch& batch, TensorView logits, const Router& router,
             ExpertChoice* choices) override {
    workers_.for_rows(logits, [&](int64_t row) {
      ExpertChoice* own = choices + row * router.chosen;
      if (sequence_of(batch, row).is_padding()) {
        std::fill_n(own, router.chosen, ExpertChoice{-1, 0});
      } else {
        cpu::route(std::span(logits.row<float>(row), logits.cols), router, own);
      }
    });
  }

  void add_experts(TensorView activation, const ExpertChoice* choices, int32_t chosen,
                   const Experts& experts, TensorView partial) override {
    scratch_.experts.run(workers_, {activation, choices, chosen, experts, partial, scratch_.round});
  }

  void swiglu(TensorView gate, TensorView up, TensorView out) override {
    workers_.for_rows(out, [&](int64_t row) {
      kernels_.swiglu(gate.row<float>(row), up.row<float>(row), out.row<float>(row), out.cols);
    });
  }

  void gather_rows(TensorView from, const int32_t* rows, TensorView to) override {
    workers_.for_rows(
        to, [&](int64_t i) { std::memcpy(to.row(i), from.row(rows[i]), to.row_bytes()); });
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
      for (int32_t row = sequence.first_row; !sequence.is_draft(row); ++row) {
        record(token_of(batch, state, row), sequence.position_of(row));
      }
    }
  }

  void propose(const Batch& batch, const SamplerState& state, TensorView logits, int64_t first_id,
               TensorView scores, Proposal* proposals) override {
    workers_.run(batch.logit_count, [&](int64_t i, int thread) {
      const int32_t row = batch.logit_rows[i];
      const BatchSequence& sequence = sequence_of(batch, row);
      const cpu::LogitShard shard{.logits = std::span(logits.row<float>(i), logits.cols),
                                  .first_id = static_cast<int32_t>(first_id),
                                  .whole = logits.cols == state.vocab_size,
                                  .history = sequence.sampling.penalised()
                                                 ? history_of(state, sequence) + first_id
                                                 : nullptr};
      samplers_[thread].propose(kernels_, shard, draw_at(batch, state, static_cast<int32_t>(i)),
                                scores.row<float>(i), proposals[i]);
    });
  }

  void weigh(const Batch& batch, const Proposal* proposals, int shards, TensorView scores,
             Masses* masses) override {
    workers_.run(batch.logit_count, [&](int64_t i, int thread) {
      const int32_t row = batch.logit_rows[i];
      samplers_[thread].weigh(
          {proposals + i, shards, batch.logit_count}, std::span(scores.row<float>(i), scores.cols),
          {sequence_of(batch, row).sampling, batch.token_position(row)}, masses[i]);
    });
  }

  void decide(const Batch& batch, const SamplerState& state, const Proposal* proposals,
              const Masses* masses, int shards, SampledToken* tokens) override {
    for (int32_t i = 0; i < batch.logit_count; ++i) {
      const int32_t row = batch.logit_rows[i];
      const BatchSequence& sequence = sequence_of(batch, row);
      tokens[i] =
          samplers_[0].decide({proposals + i, shards, batch.logit_count},
                              masses != nullptr ? masses + i : nullptr, draw_at(batch, state, i));
      if (row + 1 == sequence.first_row + sequence.rows) {
        state.last_output[sequence.slot] = tokens[i].id;
      }
    }
  }

  void anchor_sequences(const Batch& batch, const SamplerState& state) override {
    for (int i = 0; i < batch.sequence_count; ++i) drafting::anchor_sequence(batch, state, i);
  }

  void load_tokens(const Batch& batch, const SamplerState& state) override {
    for (int row = 0; row < batch.row_count; ++row) drafting::load_token(batch, state, row, 0, 1);
    for (int i = 0; i < batch.logit_count; ++i) drafting::move_logit_row(batch, state, i);
  }

  void keep_tokens(const Batch& batch, const SamplerState& state,
                   const SampledToken* tokens) override {
    for (int i = 0; i < batch.logit_count; ++i) drafting::keep_token(batch, state, tokens, i);
  }

  void draft_ngrams(const Batch& batch, const SamplerState& state) override {
    for (const int32_t row : std::span(batch.logit_rows, batch.logit_count)) {
      const BatchSequence& sequence = sequence_of(batch, row);
      if (sequence.is_padding() || row + 1 < sequence.first_row + sequence.rows) continue;
      DraftSlot& slot = state.drafting[sequence.slot];
      const int32_t* text = state.text_of(sequence.slot);
      uint64_t best = 0;
      for (int32_t end = 0; end < slot.newest; ++end) {
        best = std::max(best, drafting::match_at(text, slot.newest, end));
      }
      drafting::draft_from_match(text, best, slot);
    }
  }

 private:
  void attend_absorbed_rows(const Batch& batch, Range rows, TensorView absorbed, TensorView queries,
                            const KvCache& cache, float scale, TensorView out) {
    // All heads are one group, so a tile holds those of a row and reads each page once for them.
    const int32_t heads[] = {0, static_cast<int32_t>(out.cols / cache.latent_dim)};
    PagedAttention{batch, queries, absorbed, {heads, heads[1]}, cache, scale, out}.run(workers_,
                                                                                       rows);
  }

  Workers workers_;
  DType precision_;
  const cpu::VectorKernels& kernels_ = workers_.kernels();
  WeightArena weights_;
  ReadAhead ahead_;
  std::vector<cpu::Sampler> samplers_;  // one a thread
  Buffer scratch_memory_;
  Scratch scratch_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(int threads, ProgressTracker* tracker, DType precision) {
  return std::make_unique<CpuBackend>(threads, tracker, precision);
}

ThreadPool& threads_of(Backend& cpu) { return static_cast<CpuBackend&>(cpu).threads(); }

size_t cpu_reserved_bytes(const OpLimits& limits) {
  Arena measure;
  lay_out_scratch(limits, DType::kBFloat16, measure);
  return measure.used();
}

bool read_ahead(Backend& cpu) { return static_cast<CpuBackend&>(cpu).read_ahead(); }

}  // namespace tandem
