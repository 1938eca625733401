#include "planner/footprint.hpp"

#include <algorithm>

#include "backend/cpu/cpu_backend.hpp"
#include "backend/cuda/reserved_bytes.hpp"
#include "parallel/stages.hpp"
#include "worker/workspace.hpp"

namespace tandem {
namespace {

DraftSettings drafts_of(const EngineOptions& options, bool gpu) {
  if (options.speculate == Speculation::kNone) return {};
  return {.source = options.speculate,
          .most = most_drafts(options),
          .adaptive = options.adaptive_speculation,
          .doubling_rows = gpu ? 128 : 8};
}

/// A running sequence has up to three. On the CPU each is memory taken from others.
int64_t snapshots_wanted(const Deployment& deployment, int64_t sequences, uint64_t state_bytes) {
  constexpr int64_t kLeast = 8;
  if (!deployment.prefix_caching || !deployment.shape.is_recurrent()) return 0;
  const int64_t useful = 3 * sequences + 4 * kLeast;
  if (deployment.gpu || state_bytes == 0) return useful;
  return std::clamp<int64_t>(1024 * kMiB / state_bytes, kLeast, useful);
}

}  // namespace

int32_t most_drafts(const EngineOptions& options) {
  if (options.speculate == Speculation::kNone) return 0;
  return std::min(options.num_speculative_tokens.value_or(kMaxDraftTokens), kMaxDraftTokens);
}

DraftModelCost draft_model_cost(const ModelSpec& draft, DType stored, const Deployment& target) {
  const DryRun dry_run(draft, stored, target.types);
  return {draft.shape, dry_run.cost_of(draft_shard(draft.shape, target.shape.vocab))};
}

Deployment deployment_of(const EngineOptions& options, const ModelSpec& spec, bool gpu,
                         DType stored, DType type) {
  constexpr int kMostSms = 192;
  const int64_t context = options.max_model_len.value_or(spec.context);
  ElementTypes types = ElementTypes::on(gpu, type);
  types.int8_wire = options.wire_dtype == WireDtype::kInt8;
  if (options.kv_cache_dtype == KvCacheDtype::kFp8) types.cache = DType::kFloat8;
  const auto model = std::make_shared<DryRun>(spec, stored, types);
  Deployment deployment{
      .model = model,
      .shape = model->shape(),
      .gpu = gpu,
      .types = types,
      .reserved_bytes =
          [gpu](const OpLimits& limits) {
            return gpu ? cuda::reserved_bytes(limits, kMostSms) : cpu_reserved_bytes(limits);
          },
      .context = context,
      .least_context = options.max_model_len ? context : std::min<int64_t>(context, kPageTokens),
      .sequences = options.max_num_seqs,
      .step_tokens = options.max_num_batched_tokens.value_or(gpu ? 2048 : 512),
      .prefix_caching = options.enable_prefix_caching,
      .drafts = drafts_of(options, gpu)};
  if (spec.has_mtp && !deployment.drafts.on()) {
    deployment.with_mtp = [=, asked = options]() mutable {
      asked.speculate = Speculation::kMtp;
      return deployment_of(asked, with_mtp(spec), gpu, stored, type);
    };
  }
  if (types.cache != DType::kFloat8) {
    deployment.with_float8_cache = [=, asked = options]() mutable {
      asked.kv_cache_dtype = KvCacheDtype::kFp8;
      return deployment_of(asked, spec, gpu, stored, type);
    };
  }
  if (spec.shape.scheme->formats.empty() && bits_of(spec.shape.quantization.type) > 4) {
    deployment.in_four_bits = [=] {
      return deployment_of(options, quantized_as(spec, in_four_bits()), gpu, stored, type);
    };
  }
  return deployment;
}

SchedulerLimits limits_of(const Deployment& deployment, const Parallelism& parallelism) {
  const auto for_dp_group = [&](int64_t total) {
    return static_cast<int32_t>(ceil_div(total, parallelism.dp_groups()));
  };
  const int32_t step_tokens = for_dp_group(deployment.step_tokens) * parallelism.dp_groups();
  return {.sequences = for_dp_group(deployment.sequences),
          .step_tokens = step_tokens,
          .stages = parallelism.pipeline,
          .least_chunk = least_chunk_of(deployment.shape, deployment.gpu, step_tokens),
          .dp_groups = parallelism.dp_groups(),
          .drafts = deployment.drafts,
          .recurrent = deployment.shape.is_recurrent()};
}

uint64_t model_bytes(const Deployment& deployment) {
  const Layout alone = make_layout(deployment.shape, {}, std::vector<std::string>(1));
  return static_cast<uint64_t>(deployment.model->cost_of(alone.shards.front()).weight_bytes());
}

MemoryNeed Footprint::need_for(int64_t context) const {
  const int64_t pages = ceil_div(context, kPageTokens);
  return {fixed.weights, fixed.workspace + pages * page.workspace,
          fixed.cache + pages * page.cache};
}

int64_t Footprint::more_states_in(uint64_t free_memory) const {
  if (state_bytes == 0) return more_sequences + snapshots;
  const uint64_t spare = free_memory - std::min(free_memory, need_for(least_context).total());
  return std::min<int64_t>(spare / 2 / state_bytes, more_sequences + snapshots);
}

int64_t Footprint::snapshots_among(int64_t more_states) const {
  return std::min(snapshots, std::max(ceil_div(more_states, 2), more_states - more_sequences));
}

int64_t Footprint::longest_context_in(uint64_t free_memory) const {
  const uint64_t taken = fixed.total() + more_states_in(free_memory) * state_bytes;
  const uint64_t spare = free_memory - std::min(free_memory, taken);
  return static_cast<int64_t>(std::min<uint64_t>(spare / page.total(), INT32_MAX)) * kPageTokens;
}

Footprint footprint_of(const Deployment& deployment, const Layout& layout, int rank,
                       std::optional<ShardCost> cost) {
  if (!cost) cost = deployment.model->cost_of(layout.shards[rank]);
  SchedulerLimits limits = limits_of(deployment, layout.parallelism);
  cost->op_limits.rows = max_rows(limits);
  WorkerShape shape{deployment.shape, layout, rank, deployment.types, cost->scratch_cols};
  if (const DraftModelCost* draft = deployment.draft_model_on(layout, rank)) {
    shape.draft_model = &draft->shape;
    shape.draft_scratch_cols = draft->cost.scratch_cols;
    cost->add(draft->cost, 1);
    cost->op_limits = cost->op_limits.covering(draft->cost.op_limits);
  }
  const size_t workspace = Workspace::bytes(shape, limits);
  limits.context = kPageTokens;
  const auto state_bytes = static_cast<uint64_t>(cost->sequence_bytes);
  return {.fixed = {.weights = static_cast<uint64_t>(cost->weight_bytes()),
                    .workspace = workspace + deployment.reserved_bytes(cost->op_limits),
                    .cache = state_bytes},
          .page = {.workspace = Workspace::bytes(shape, limits) - workspace,
                   .cache = static_cast<uint64_t>(cost->page_bytes)},
          .state_bytes = state_bytes,
          .more_sequences = limits.sequences - 1,
          .snapshots = snapshots_wanted(deployment, limits.sequences, state_bytes),
          .least_context = deployment.least_context};
}

}  // namespace tandem
