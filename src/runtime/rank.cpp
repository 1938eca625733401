#include "runtime/rank.hpp"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "backend/cuda/cuda_backend.hpp"
#include "checkpoint/locate.hpp"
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
  control_.together([&] {
    weights_.emplace(*checkpoint_, spec_.shape, layout_.shards[control_.rank()]);
    model_ = spec_.build(*weights_);
  });
  join_groups(reporter);
  limits_ =
      plan_memory(options, deployment_, layout_, *backend_, *weights_, remedy, control_, reporter);
  control_.progress().enter(Phase::kLoading);
  control_.together([&] {
    if (!coords().idle()) load(options, reporter);
  });

  const ShardCost cost = coords().idle() ? ShardCost() : weights_->cost(deployment_.types);
  const ExpertShape& experts = spec_.shape.experts;
  const double chosen = 1.0 * experts.chosen / std::max<int64_t>(experts.count, 1);
  stats_ = {.rank = control_.rank(),
            .host = control_.host(control_.rank()),
            .device_id = backend_->info().id,
            .threads = cpus_.threads,
            .cpus = cpus_.cpus,
            .weight_bytes = static_cast<uint64_t>(cost.weight_bytes()),
            .decode_bytes = static_cast<uint64_t>(cost.decode_bytes(chosen)),
            .kv_bytes = static_cast<uint64_t>(cost.page_bytes)};
  const Parallelism& parallelism = layout_.parallelism;
  info_ = {.device = backend_->info().kind,
           .dtype = std::string(name_of(type_)),
           .tensor_parallel_size = parallelism.tensor,
           .pipeline_parallel_size = parallelism.pipeline,
           .data_parallel_size = parallelism.data,
           .expert_parallel = parallelism.expert,
           .dp_attention = parallelism.dp_attention,
           .max_model_len = limits_.context,
           .vocab_size = static_cast<int>(spec_.shape.vocab),
           .folder = folder_};
  if (spec_.shape.scheme->asked) info_.quantized_on_load = options.quantization;
}

/// All that can be checked from the small files is checked before any weight is downloaded.
void Rank::open_model(const EngineOptions& options, const Reporter& reporter,
                      const ModelCheck& on_described) {
  ModelFolder folder;
  const auto locate_if = [&](bool my_turn, ModelFiles files) {
    control_.together([&] {
      if (my_turn)
        folder = locate_model(options.model, options.revision, files, reporter, folder.commit,
                              &control_.progress());
    });
  };
  // One rank on each host downloads, and then its neighbours find the files in the cache.
  const auto locate = [&](ModelFiles files) {
    locate_if(control_.local_rank() == 0, files);
    locate_if(control_.local_rank() != 0, files);
  };
  // A branch may move, or be cached at different times, so rank 0 picks the commit for all.
  locate_if(control_.rank() == 0, ModelFiles::kDescription);
  control_.broadcast(folder.commit);
  locate(ModelFiles::kDescription);

  const bool dummy = options.load_format == LoadFormat::kDummy;
  std::optional<Config> config;
  control_.together([&] {
    config = Config::load(folder.path / "config.json");
    spec_ = read_model_spec(*config, options.quantization);
    check_context(options, spec_.context, config->file());
    if (const ParallelismRequest request = parallelism_request(options); !request.empty()) {
      complete(request, spec_.shape, control_.size());
    }
    if (control_.rank() == 0 && on_described) expected_ = on_described(folder.path, *config, spec_);
  });
  locate(dummy ? ModelFiles::kDescription : ModelFiles::kEverything);
  control_.together([&] {
    checkpoint_ = dummy ? dummy_checkpoint(settle_type(Precision::kAuto, declared_type(*config)),
                                           spec_.shape.scheme->is_block_float8())
                        : open_checkpoint(folder.path, &control_.progress());
    match_to_weights(spec_.shape, *checkpoint_);
    type_ = settle_type(options.dtype, stored_type(*checkpoint_, spec_.shape));
  });
  folder_ = folder.path;
  check_ranks_agree(options, spec_.shape, spec_.context, type_, control_);
  check_copies_agree(folder.path, *checkpoint_, control_);
}

/// Returns what would fit, if this layout seems not to.
std::string Rank::settle_layout(const EngineOptions& options, const Reporter& reporter) {
  const DeviceChoice choice = choose_device(options, control_);
  if (choice.cuda) control_.together([&] { check_host_memory(control_); });
  open_device(options, choice.cuda, true, reporter);
  const DType stored = stored_type(*checkpoint_, spec_.shape);
  deployment_ = deployment_of(options, spec_, choice.cuda, stored, type_);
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
  const WeightFormat& weights = spec_.shape.quantization;
  reporter.log(
      LogLevel::kInfo, "{} in {}{} on {} ({}){}", spec_.family, name_of(type_),
      weights.quantized() ? fmt::format(" with {}-bit weights", bits_of(weights.type)) : "",
      device.kind, device.description,
      control_.size() == 1 ? "" : ", " + describe(layout_, control_));
  if (!chosen.reason.empty()) reporter.log(LogLevel::kInfo, "{}", chosen.reason);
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
  group_ = join(layout_.parallelism.tensor, layout_.group_of(control_.rank()),
                CommunicatorUse::kCollectives);
  pipeline_ = join(layout_.parallelism.pipeline, layout_.pipeline_of(control_.rank()),
                   CommunicatorUse::kPipeline);
}

void Rank::load(const EngineOptions& options, const Reporter& reporter) {
  const ProfilerRange range(*backend_, "load");
  const ElementTypes& types = deployment_.types;
  ShardCost cost = weights_->cost(types);
  cost.op_limits.rows = max_rows(limits_);
  {
    const auto excused =
        control_.progress().excused(backend_->info().asynchronous ? kDriverStartSeconds : 0);
    backend_->reserve(cost.op_limits);
    for (const std::string& warning : backend_->check_kernels()) {
      reporter.log(LogLevel::kWarning, "{}", warning);
    }
  }
  weights_->load(*backend_, types, loading_threads(*backend_, loading_threads_),
                 [&](const Progress& progress) {
                   control_.progress().advance();
                   reporter.progress(progress);
                 });
  weights_->state().allocate(*backend_, types.cache, limits_.pages, max_slots(limits_));
  worker_.emplace(RankParts{*backend_, *group_, *pipeline_, control_, *model_},
                  WorkerShape{spec_.shape, layout_, control_.rank(), types, cost.scratch_cols},
                  limits_, options.enforce_eager, reporter);
  reporter.log(LogLevel::kDebug, "{} of weights; {} pages of cache, of {} each",
               format_bytes(static_cast<uint64_t>(cost.weight_bytes())), limits_.pages,
               format_bytes(static_cast<uint64_t>(cost.page_bytes)));
}

CollectiveTimes Rank::collective_times() const {
  CollectiveTimes times = group_->times();
  times.network += pipeline_->times().network;
  return times;
}

RankStats Rank::stats() const {
  RankStats stats = stats_;
  stats.peak_rss_bytes = peak_rss_bytes();
  return stats;
}

void Rank::abandon() {
  group_->abandon();
  pipeline_->abandon();
}

}  // namespace tandem
