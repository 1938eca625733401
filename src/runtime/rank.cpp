#include "runtime/rank.hpp"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "backend/cuda/cuda_backend.hpp"
#include "comm/solo_communicator.hpp"
#include "core/error.hpp"
#include "runtime/device.hpp"
#include "runtime/layout_choice.hpp"
#include "runtime/memory_plan.hpp"
#include "runtime/startup_checks.hpp"
#include "util/process.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

DType settle_type(Precision asked, DType stored) {
  if (asked == Precision::kFloat32) return DType::kFloat32;
  const bool float16 =
      asked == Precision::kAuto ? stored == DType::kFloat16 : asked == Precision::kFloat16;
  return float16 ? DType::kFloat16 : DType::kBFloat16;
}

/// getrusage would also count the parent's memory at the time of the fork.
uint64_t peak_rss_bytes() {
  return std::strtoull(word_after("/proc/self/status", "VmHWM:").c_str(), nullptr, 10) * 1024;
}

/// Such as "-tp 2 over all 2 ranks, on 2 hosts".
std::string describe(const Layout& layout, const Control& control) {
  std::set<std::string> hosts;
  for (const int rank : layout.active) hosts.insert(control.host(rank));
  const int ranks = layout.parallelism.ranks();
  return fmt::format("{} over {} {} ranks, on {}", layout.parallelism.flags(),
                     ranks == control.size() ? "all" : fmt::format("{} of", ranks), control.size(),
                     counted(std::ssize(hosts), "host"));
}

}  // namespace

Rank::Rank(const EngineOptions& options, Control& control, const Reporter& reporter,
           const ModelCheck& on_described)
    : control_(control) {
  open_model(options, reporter, on_described);
  const std::string remedy = settle_layout(options, reporter);
  declare_models();
  join_groups(reporter);
  limits_ =
      plan_memory(options, deployment_, layout_, *backend_, *weights_, remedy, control_, reporter);
  control_.progress().enter(Phase::kLoading);
  control_.together([&] {
    if (!coords().idle()) load(options, reporter);
  });

  const ShardCost cost = coords().idle() ? ShardCost() : weights_->cost(deployment_.types);
  const ShardCost draft = draft_weights_ ? deployment_.draft_model->cost : ShardCost();
  const ExpertShape& experts = spec().shape.experts;
  const double chosen = 1.0 * experts.chosen / std::max<int64_t>(experts.count, 1);
  stats_ = {.rank = control_.rank(),
            .host = control_.host(control_.rank()),
            .device_id = backend_->info().id,
            .threads = cpus_.threads,
            .cpus = cpus_.cpus,
            .weight_bytes = static_cast<uint64_t>(cost.weight_bytes() + draft.weight_bytes()),
            .decode_bytes = static_cast<uint64_t>(cost.decode_bytes(chosen) + cost.sequence_bytes),
            .kv_bytes = static_cast<uint64_t>(cost.page_bytes + draft.page_bytes)};
  const Parallelism& parallelism = layout_.parallelism;
  info_ = {.device = backend_->info().kind,
           .dtype = std::string(name_of(type_)),
           .tensor_parallel_size = parallelism.tensor,
           .pipeline_parallel_size = parallelism.pipeline,
           .data_parallel_size = parallelism.data,
           .expert_parallel = parallelism.expert,
           .dp_attention = parallelism.dp_attention,
           .max_model_len = limits_.context,
           .vocab_size = static_cast<int>(spec().shape.vocab),
           .folder = source_->folder()};
  if (spec().shape.scheme->asked) info_.quantized_on_load = options.quantization;
}

/// All that can be checked from the small files is checked before any weight is downloaded.
void Rank::open_model(const EngineOptions& options, const Reporter& reporter,
                      const ModelCheck& on_described) {
  check_speculation_agrees(options, control_);
  source_.emplace(ModelSource::Name{options.model, options.revision, options.download_dir,
                                    options.hf_overrides},
                  control_, reporter,
                  [&](const Config& config) { return target_spec(config, options); });
  control_.together([&] {
    if (const ParallelismRequest request = parallelism_request(options); !request.empty()) {
      complete(request, spec().shape, control_.size());
    }
    if (control_.rank() != 0 || !on_described) return;
    expected_ = on_described(source_->folder(), source_->config(), spec());
  });
  if (options.speculate == Speculation::kDraftModel) {
    about_the_draft_model([&] {
      draft_source_.emplace(
          ModelSource::Name{options.draft_model, options.draft_revision, options.download_dir},
          control_, reporter,
          [&](const Config& config) { return draft_spec(config, options.draft_quantization); });
      control_.together([&] {
        if (control_.rank() != 0) return;
        check_draft_model(draft_source_->folder(), draft_source_->spec().shape.vocab,
                          source_->folder(), spec().shape.vocab);
      });
      draft_source_->open_weights(options.load_format);
    });
  }
  source_->open_weights(options.load_format, [&] {
    type_ = settle_type(options.dtype, source_->stored());
    check_ranks_agree(options, spec().shape, spec().context, type_, control_);
  });
}

void Rank::declare_models() {
  const int rank = control_.rank();
  control_.together([&] {
    weights_.emplace(source_->checkpoint(), spec().shape, layout_.shards[rank]);
    model_ = spec().build(*weights_);
    if (deployment_.draft_model_on(layout_, rank) == nullptr) return;
    about_the_draft_model([&] {
      const ModelSpec& draft = draft_source_->spec();
      draft_weights_.emplace(draft_source_->checkpoint(), draft.shape,
                             draft_shard(draft.shape, spec().shape.vocab));
      draft_model_ = draft.build(*draft_weights_);
    });
  });
  if (draft_weights_) deployment_.draft_model->cost = draft_weights_->cost(deployment_.types);
}

/// Returns what would fit, if this layout seems not to.
std::string Rank::settle_layout(const EngineOptions& options, const Reporter& reporter) {
  const DeviceChoice choice = choose_device(options, control_);
  if (choice.cuda) control_.together([&] { check_host_memory(control_); });
  open_device(options, choice.cuda, true, reporter);
  const DType stored = source_->stored();
  deployment_ = deployment_of(options, spec(), choice.cuda, stored, type_);
  if (draft_source_) {
    deployment_.draft_model =
        draft_model_cost(draft_source_->spec(), draft_source_->stored(), deployment_);
  }
  deployment_.reserved_bytes = [this](const OpLimits& ops) {
    return backend_->reserved_bytes(ops);
  };
  LayoutChoice chosen =
      choose_layout(options, deployment_, expected_, stored, *backend_, control_, reporter);
  layout_ = std::move(chosen.layout);
  // The cores of idle ranks go to their neighbours.
  if (!choice.cuda && layout_.parallelism.ranks() < control_.size()) {
    open_device(options, false, !coords().idle(), reporter);
  }
  if (control_.rank() != 0) return chosen.remedy;

  const DeviceInfo device = backend_->info();
  const WeightFormat& weights = spec().shape.quantization;
  reporter.log(
      LogLevel::kInfo, "{} in {}{}{} on {} ({}){}", spec().family, name_of(type_),
      weights.quantized() ? fmt::format(" with {}-bit weights", bits_of(weights.type)) : "",
      deployment_.types.cache == DType::kFloat8 ? " and an FP8 KV cache" : "", device.kind,
      device.description, control_.size() == 1 ? "" : ", " + describe(layout_, control_));
  if (!chosen.reason.empty()) reporter.log(LogLevel::kInfo, "{}", chosen.reason);
  if (!chosen.suggestion.empty()) reporter.log(LogLevel::kInfo, "{}", chosen.suggestion);
  if (!choice.cuda && !choice.reason.empty()) {
    reporter.log(LogLevel::kInfo, "using the CPU: {}", choice.reason);
  }
  return chosen.remedy;
}

void Rank::open_device(const EngineOptions& options, bool cuda, bool working,
                       const Reporter& reporter) {
  cpus_ = share_cpus(control_, working);
  loading_threads_ = options.threads.value_or(cpus_.threads);
  cpus_.threads = cuda || !working ? 1 : loading_threads_;
  backend_.reset();
  backend_ = open_backend(cuda, type_, cpus_.threads, control_, reporter);
}

void Rank::join_groups(const Reporter& reporter) {
  const auto join = [&](int size, const std::vector<int>& members, CommunicatorUse use) {
    const CommunicatorMaker make =
        communicator_maker(*backend_, control_, deployment_.types.wire, reporter, use);
    std::unique_ptr<Communicator> group = size > 1 ? make(members) : nullptr;
    if (group && backend_->info().kind == "cpu") {  // NCCL's group checks itself
      const auto self = std::ranges::find(members, control_.rank()) - members.begin();
      check_sum(*group, static_cast<int>(self), size);
    }
    return group ? std::move(group) : std::make_unique<SoloCommunicator>(*backend_);
  };
  const std::vector<int> members = layout_.group_of(control_.rank());
  std::set<std::string> hosts;
  for (const int member : members) hosts.insert(control_.host(member));
  const bool int8 = deployment_.types.wire_among(static_cast<int>(hosts.size())) == DType::kInt8;
  if (deployment_.types.int8_wire && !int8 && control_.rank() == 0) {
    reporter.log(LogLevel::kInfo,
                 "--wire-dtype int8 does nothing for ranks that share each layer within one host");
  }
  group_ = join(layout_.parallelism.tensor, members,
                int8 ? CommunicatorUse::kInt8Collectives : CommunicatorUse::kCollectives);
  const Parallelism& ways = layout_.parallelism;
  dp_group_ = join(ways.dp_attention ? ways.tensor / ways.data : 1,
                   layout_.dp_group_of(control_.rank()), CommunicatorUse::kCollectives);
  pipeline_ = join(layout_.parallelism.pipeline, layout_.pipeline_of(control_.rank()),
                   CommunicatorUse::kPipeline);
}

void Rank::reserve_ops(const Reporter& reporter) {
  const auto excused =
      control_.progress().excused(backend_->info().asynchronous ? kDriverStartSeconds : 0);
  const auto reserve_and_check = [&](const Weights& weights) {
    OpLimits ops = weights.cost(deployment_.types).op_limits;
    ops.rows = max_rows(limits_);
    backend_->reserve(ops);
    for (const std::string& warning : backend_->check_kernels()) {
      reporter.log(LogLevel::kWarning, "{}", warning);
    }
    return ops;
  };
  const OpLimits ops = reserve_and_check(*weights_);
  if (!draft_weights_) return;
  about_the_draft_model(
      [&] { backend_->reserve(ops.covering(reserve_and_check(*draft_weights_))); });
}

void Rank::load(const EngineOptions& options, const Reporter& reporter) {
  const ProfilerRange range(*backend_, "load");
  const ElementTypes& types = deployment_.types;
  reserve_ops(reporter);
  const auto load_weights = [&](Weights& weights, const char* task) {
    weights.load(*backend_, types, loading_threads(*backend_, loading_threads_),
                 [&](Progress progress) {
                   if (task != nullptr) progress.task = task;
                   control_.progress().advance();
                   reporter.progress(progress);
                 });
    weights.state().allocate(*backend_, types.cache, limits_.pages,
                             limits_.sequences + limits_.snapshots);
  };
  load_weights(*weights_, nullptr);
  const ShardCost cost = weights_->cost(types);
  WorkerShape shape{spec().shape, layout_, control_.rank(), types, cost.scratch_cols};
  if (draft_weights_) {
    load_weights(*draft_weights_, "loading the draft model");
    shape.draft_model = &draft_weights_->shape();
    shape.draft_scratch_cols = deployment_.draft_model->cost.scratch_cols;
  }
  worker_.emplace(
      RankParts{*backend_, *group_, *dp_group_, *pipeline_, control_, *model_, draft_model_.get()},
      shape, limits_, options.enforce_eager, reporter);
  reporter.log(LogLevel::kDebug, "{} of weights; {} pages of cache, of {} each",
               format_bytes(static_cast<uint64_t>(cost.weight_bytes())), limits_.pages,
               format_bytes(static_cast<uint64_t>(cost.page_bytes)));
}

CollectiveTimes Rank::collective_times() const {
  CollectiveTimes times = group_->times();
  times.network += dp_group_->times().network + pipeline_->times().network;
  times.waiting += dp_group_->times().waiting;
  return times;
}

RankStats Rank::stats() const {
  RankStats stats = stats_;
  stats.peak_rss_bytes = peak_rss_bytes();
  return stats;
}

void Rank::abandon() {
  group_->abandon();
  dp_group_->abandon();
  pipeline_->abandon();
}

}  // namespace tandem
