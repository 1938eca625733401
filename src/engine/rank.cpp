#include "engine/rank.hpp"

#include <fstream>
#include <sstream>

#include "backend/cpu/cpu_backend.hpp"
#include "backend/cuda/cuda_backend.hpp"
#include "base/error.hpp"
#include "base/units.hpp"
#include "checkpoint/locate.hpp"
#include "comm/host_group.hpp"
#include "comm/nccl/nccl_group.hpp"
#include "comm/solo_group.hpp"
#include "engine/device_choice.hpp"
#include "engine/memory_plan.hpp"
#include "engine/startup_checks.hpp"

namespace tandem {
namespace {

DType settle_type(Precision asked, DType stored) {
  if (asked == Precision::kFloat32) return DType::kFloat32;
  const bool float16 =
      asked == Precision::kAuto ? stored == DType::kFloat16 : asked == Precision::kFloat16;
  return float16 ? DType::kFloat16 : DType::kBFloat16;
}

DType dummy_type(const Config& config) {
  const auto name = config.text("dtype").value_or(config.text("torch_dtype").value_or(""));
  return name == "float16" ? DType::kFloat16 : DType::kBFloat16;
}

/// getrusage would also count the parent's memory at the time of the fork.
uint64_t peak_rss_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  uint64_t kib = 0;
  status >> kib;
  return kib * 1024;
}

}  // namespace

Rank::Rank(const EngineOptions& options, std::shared_ptr<Transport> transport,
           const Reporter& reporter)
    : control_(std::move(transport), Seconds(options.stall_timeout_seconds)) {
  control_.together([&] { check_options(options, control_.size()); });
  declare_model(options, reporter);
  check_ranks_agree(options, spec_.shape, spec_.context, type_, control_);
  open_device(options, reporter);

  const size_t weight_bytes = weights_->bytes_on(*backend_);
  limits_ = plan_memory(options, parts(), *weights_, spec_.context, control_, reporter);
  control_.together([&] {
    backend_->reserve(weights_->op_limits(limits_.step_tokens));
    for (const std::string& warning : backend_->check_kernels()) {
      reporter.log(LogLevel::kWarning, "{}: {}", control_.describe(control_.rank()), warning);
    }
    weights_->load(*backend_, reporter);
    worker_.emplace(parts(), limits_, options.enforce_eager);
  });
  reporter.log(LogLevel::kDebug, "{} of weights; {} pages of cache, of {} each",
               format_bytes(weight_bytes), limits_.pages, format_bytes(parts().page_bytes()));

  const TextCodec* codec = intake_ ? intake_->codec() : nullptr;
  info_ = {.device = backend_->info().kind,
           .dtype = std::string(name_of(type_)),
           .tensor_parallel_size = control_.size(),
           .max_model_len = limits_.context,
           .vocab_size = static_cast<int>(spec_.shape.vocab),
           .has_tokenizer = codec != nullptr,
           .chat_template = codec != nullptr ? codec->chat_template() : "",
           .has_chat_template = codec != nullptr && codec->has_chat_template()};
}

/// All that can be checked from the small files is checked before any weight is downloaded.
void Rank::declare_model(const EngineOptions& options, const Reporter& reporter) {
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
    if (options.max_model_len.value_or(0) > spec_.context) {
      refuse(
          "--max-model-len is {} but the model's limit is {}; lower it, or add YaRN scaling to {}",
          *options.max_model_len, spec_.context, config->file());
    }
    if (control_.rank() == 0) {
      intake_ = std::make_shared<Intake>(folder.path, *config, spec_.shape.vocab);
    }
  });
  locate(dummy ? ModelFiles::kDescription : ModelFiles::kEverything);
  control_.together([&] {
    checkpoint_ = dummy ? dummy_checkpoint(dummy_type(*config), spec_.shape.scale_block.rows > 0)
                        : open_checkpoint(folder.path);
    layout_ = tensor_parallel_layout(spec_.shape, control_.size());
    weights_.emplace(*checkpoint_, spec_.shape, layout_.shards[control_.rank()]);
    model_ = spec_.build(*weights_);
    type_ = settle_type(options.dtype, weights_->stored_type());
  });
}

void Rank::open_device(const EngineOptions& options, const Reporter& reporter) {
  const DeviceChoice choice = choose_device(options, control_);
  cpus_ = share_cpus(control_);
  cpus_.threads = choice.cuda ? 1 : options.threads.value_or(cpus_.threads);
  control_.together([&] {
    backend_ = choice.cuda ? make_cuda_backend(control_.local_rank(), type_)
                           : make_cpu_backend(cpus_.threads);
  });
  if (control_.size() == 1) {
    group_ = std::make_unique<SoloGroup>(*backend_);
  } else {
    group_ = choice.cuda ? make_nccl_group(*backend_, control_, reporter)
                         : make_host_group(control_, type_);
  }
  if (control_.rank() != 0) return;

  int hosts = 0;
  for (int rank = 0; rank < control_.size(); ++rank) hosts += control_.local_rank(rank) == 0;
  const DeviceInfo device = backend_->info();
  reporter.log(LogLevel::kInfo, "{} in {} on {} ({}){}", spec_.family, name_of(type_), device.kind,
               device.description,
               control_.size() == 1
                   ? ""
                   : fmt::format(", tensor-parallel over all {} ranks on {} host{}",
                                 control_.size(), hosts, hosts == 1 ? "" : "s"));
  if (!choice.cuda && !choice.reason.empty()) {
    reporter.log(LogLevel::kInfo, "using the CPU: {}", choice.reason);
  }
}

RankParts Rank::parts() const {
  return {*backend_, *group_, control_, *model_, spec_.shape, layout_, type_};
}

std::vector<RankStats> Rank::gather_stats(int32_t peak_pages) {
  const std::vector<std::string> reports = control_.all_gather(
      fmt::format("{} {} {} {} {} {} {}", backend_->info().id, cpus_.threads, cpus_.cpus,
                  weights_->bytes_on(*backend_), weights_->step_bytes_on(*backend_),
                  parts().page_bytes(), peak_rss_bytes()));
  std::vector<RankStats> all;
  for (int rank = 0; rank < control_.size(); ++rank) {
    RankStats stats{.rank = rank, .host = control_.host(rank)};
    std::istringstream(reports[rank]) >> stats.device_id >> stats.threads >> stats.cpus >>
        stats.weight_bytes >> stats.decode_bytes >> stats.kv_bytes >> stats.peak_rss_bytes;
    stats.kv_bytes *= peak_pages;
    all.push_back(std::move(stats));
  }
  return all;
}

}  // namespace tandem
