#include "engine/rank.hpp"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "backend/cpu/cpu_backend.hpp"
#include "backend/cuda/cuda_backend.hpp"
#include "base/error.hpp"
#include "base/process.hpp"
#include "base/strings.hpp"
#include "base/units.hpp"
#include "checkpoint/locate.hpp"
#include "comm/nccl/nccl_group.hpp"
#include "comm/solo_group.hpp"
#include "engine/device_choice.hpp"
#include "engine/layout_choice.hpp"
#include "engine/memory_plan.hpp"
#include "engine/startup_checks.hpp"
#include "engine/survey.hpp"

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
  for (const int rank : layout.seated) hosts.insert(control.host(rank));
  const int ranks = layout.parallelism.ranks();
  return fmt::format("{} over {} {} ranks, on {}", layout.parallelism.flags(),
                     ranks == control.size() ? "all" : fmt::format("{} of", ranks), control.size(),
                     counted(std::ssize(hosts), "host"));
}

}  // namespace

Rank::Rank(const EngineOptions& options, Control& control, const Reporter& reporter)
    : control_(control) {
  open_model(options, reporter);
  const std::string remedy = settle_layout(options, reporter);
  control_.together([&] {
    weights_.emplace(*checkpoint_, spec_.shape, layout_.shards[control_.rank()]);
    model_ = spec_.build(*weights_);
  });
  join_groups(reporter);
  limits_ = plan_memory(options, parts(), *weights_, spec_.context, remedy, control_, reporter);
  Vitals::enter(Phase::kLoading);
  control_.together([&] {
    if (!seat().idle()) load(options, reporter);
  });

  stats_ = {.rank = control_.rank(),
            .host = control_.host(control_.rank()),
            .device_id = backend_->info().id,
            .threads = cpus_.threads,
            .cpus = cpus_.cpus,
            .weight_bytes = seat().idle() ? 0 : weights_->bytes_on(*backend_),
            .decode_bytes = seat().idle() ? 0 : weights_->step_bytes_on(*backend_),
            .kv_bytes = parts().page_bytes()};
  const Parallelism& parallelism = layout_.parallelism;
  const TextCodec* codec = intake_ ? intake_->codec() : nullptr;
  info_ = {.device = backend_->info().kind,
           .dtype = std::string(name_of(type_)),
           .tensor_parallel_size = parallelism.tensor,
           .pipeline_parallel_size = parallelism.pipeline,
           .data_parallel_size = parallelism.data,
           .expert_parallel = parallelism.expert,
           .dp_attention = parallelism.dp_attention,
           .max_model_len = limits_.context,
           .vocab_size = static_cast<int>(spec_.shape.vocab),
           .has_tokenizer = codec != nullptr,
           .chat_template = codec != nullptr ? codec->chat_template() : "",
           .has_chat_template = codec != nullptr && codec->has_chat_template()};
}

/// All that can be checked from the small files is checked before any weight is downloaded.
void Rank::open_model(const EngineOptions& options, const Reporter& reporter) {
  ModelFolder folder;
  std::string revision = options.revision;
  const auto locate_if = [&](bool my_turn, ModelFiles files) {
    control_.together([&] {
      if (my_turn) folder = locate_model(options.model, revision, files, reporter);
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
  if (!folder.commit.empty()) revision = folder.commit;
  locate(ModelFiles::kDescription);

  const bool dummy = options.load_format == LoadFormat::kDummy;
  std::optional<Config> config;
  control_.together([&] {
    config = Config::load(folder.path / "config.json");
    spec_ = read_model_spec(*config);
    check_context(options, spec_.context, config->file());
    if (const ParallelismRequest request = parallelism_request(options); !request.empty()) {
      complete(request, spec_.shape, control_.size());
    }
    if (control_.rank() == 0) {
      intake_ = std::make_shared<Intake>(folder.path, *config, spec_.shape.vocab);
    }
  });
  locate(dummy ? ModelFiles::kDescription : ModelFiles::kEverything);
  control_.together([&] {
    checkpoint_ = dummy ? dummy_checkpoint(settle_type(Precision::kAuto, declared_type(*config)),
                                           spec_.shape.scale_block.rows > 0)
                        : open_checkpoint(folder.path);
    type_ = settle_type(options.dtype, stored_type(*checkpoint_, spec_.shape));
  });
  check_ranks_agree(options, spec_.shape, spec_.context, type_, control_);
  check_copies_agree(folder.path, *checkpoint_, control_);
}

/// Returns what would fit, if this layout seems not to.
std::string Rank::settle_layout(const EngineOptions& options, const Reporter& reporter) {
  const DeviceChoice choice = choose_device(options, control_);
  if (choice.cuda) control_.together([&] { check_host_memory(control_); });
  open_device(options, choice.cuda, true);
  if (choice.cuda && control_.size() > 1) prepare_nccl(*backend_, control_, reporter);
  LayoutChoice chosen = choose_layout(options, spec_, stored_type(*checkpoint_, spec_.shape), type_,
                                      *backend_, control_, reporter);
  layout_ = std::move(chosen.layout);
  // The cores of idle ranks go to their neighbours.
  if (!choice.cuda && layout_.parallelism.ranks() < control_.size()) {
    open_device(options, false, !seat().idle());
  }
  if (control_.rank() != 0) return chosen.remedy;

  const DeviceInfo device = backend_->info();
  reporter.log(LogLevel::kInfo, "{} in {} on {} ({}){}", spec_.family, name_of(type_), device.kind,
               device.description, control_.size() == 1 ? "" : ", " + describe(layout_, control_));
  if (!chosen.reason.empty()) reporter.log(LogLevel::kInfo, "{}", chosen.reason);
  if (!choice.cuda && !choice.reason.empty()) {
    reporter.log(LogLevel::kInfo, "using the CPU: {}", choice.reason);
  }
  return chosen.remedy;
}

void Rank::open_device(const EngineOptions& options, bool cuda, bool working) {
  cpus_ = share_cpus(control_, working);
  cpus_.threads = cuda || !working ? 1 : options.threads.value_or(cpus_.threads);
  backend_.reset();
  control_.together([&] {
    backend_ =
        cuda ? make_cuda_backend(control_.local_rank(), type_) : make_cpu_backend(cpus_.threads);
  });
}

void Rank::join_groups(const Reporter& reporter) {
  const GroupMaker make = group_maker(*backend_, control_, type_, reporter);
  const auto join = [&](int size, const std::vector<int>& members) {
    std::unique_ptr<Group> group = size > 1 ? make(members) : nullptr;
    if (group && backend_->info().kind == "cpu") {  // NCCL's group checks itself
      const auto self = std::ranges::find(members, control_.rank()) - members.begin();
      check_sum(*group, static_cast<int>(self), size);
    }
    return group ? std::move(group) : std::make_unique<SoloGroup>(*backend_);
  };
  group_ = join(layout_.parallelism.tensor, layout_.group_of(control_.rank()));
  pipeline_ = join(layout_.parallelism.pipeline, layout_.pipeline_of(control_.rank()));
}

void Rank::load(const EngineOptions& options, const Reporter& reporter) {
  {
    const Vitals::Excused excused(backend_->info().asynchronous ? kDriverStartSeconds : 0);
    backend_->reserve(weights_->op_limits(max_rows(limits_)));
    for (const std::string& warning : backend_->check_kernels()) {
      reporter.log(LogLevel::kWarning, "{}", warning);
    }
  }
  weights_->load(*backend_, reporter);
  worker_.emplace(parts(), limits_, options.enforce_eager);
  reporter.log(LogLevel::kDebug, "{} of weights; {} pages of cache, of {} each",
               format_bytes(weights_->bytes_on(*backend_)), limits_.pages,
               format_bytes(parts().page_bytes()));
}

RankParts Rank::parts() {
  return {*backend_, *group_, *pipeline_, control_, *model_, spec_.shape, layout_, type_};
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
