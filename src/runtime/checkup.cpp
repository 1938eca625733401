#include "runtime/checkup.hpp"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "backend/cuda/cuda_backend.hpp"
#include "checkpoint/locate.hpp"
#include "comm/nccl/nccl_communicator.hpp"
#include "core/build_id.hpp"
#include "models/model.hpp"
#include "planner/device_probe.hpp"
#include "runtime/cpu_share.hpp"
#include "runtime/device.hpp"
#include "runtime/plan_report.hpp"
#include "runtime/startup_checks.hpp"
#include "util/process.hpp"
#include "util/strings.hpp"
#include "util/wire.hpp"

namespace tandem {
namespace {

constexpr DType kType = DType::kBFloat16;
constexpr size_t kProbeBytes = 256 * kMiB;
constexpr double kSlowShare = 0.6;
// Below these, tensor parallelism loses for most models.
constexpr double kLeastRate = 60e6;
constexpr double kMostLatency = 500e-6;

void carry(auto& wire, auto& facts, auto& findings) {
  wire.lists(facts.host, facts.device, facts.versions, facts.cpus, facts.interface);
  wire.values(facts.host_cpus, facts.memory, facts.speed);
  wire.length(findings);
  for (auto& finding : findings) {
    wire.values(finding.blocks);
    wire.lists(finding.problem, finding.remedy);
  }
}

class Examination {
 public:
  Examination(const EngineOptions& options, Control& control)
      : options_(options), control_(control) {}

  /// False if nothing more can be learnt, as other builds may not understand each other.
  bool check_ranks(const std::string& interface) {
    control_.together([&] {
      EngineOptions with_model = options_;
      with_model.model = "any";
      check_options(with_model);
    });
    if (!attempt([&] { check_builds_agree(control_); })) return false;
    RankFacts own{.host = control_.host(control_.rank()),
                  .versions = fmt::format("Tandem {}", build_id()),
                  .cpus = word_after("/proc/self/status", "Cpus_allowed_list:"),
                  .interface = interface,
                  .host_cpus = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN))};
    const CpuShare share = share_cpus(control_, true);
    open_device(share);
    const DeviceInfo device = backend_->info();
    own.device = device.description;
    own.memory = backend_->memory();
    for (const std::string& more : {control_.library(), gpu_versions_}) {
      if (!more.empty()) own.versions += "; " + more;
    }
    check_binding(share, own);
    own.speed =
        probe_device(*backend_, control_, kType, std::min(kProbeBytes, own.memory.free / 32));
    attempt([&] {
      const CommunicatorMaker join = communicator_maker(*backend_, control_, kType, reporter_);
      result_.links = probe_links(*backend_, control_, join, kType, HostPairs::kAll);
    });
    backend_.reset();
    gather(own);
    judge_speeds();
    return true;
  }

  void check_model() {
    if (options_.load_format != LoadFormat::kDummy) attempt([&] { check_files(); });
    attempt([&] {
      if (const auto plan = plan_ahead(options_, {}, control_, {})) {
        result_.notes.push_back(fmt::format("the model fits: {}", plan->reason));
      }
    });
  }

  Checkup& result() { return result_; }

 private:
  /// Messages read "what is wrong; what to do".
  static Finding finding_from(std::string_view message, bool blocks) {
    const size_t cut = std::min(message.find("; "), message.size());
    return {blocks, std::string(message.substr(0, cut)),
            std::string(message.substr(std::min(cut + 2, message.size())))};
  }

  /// `check` throws on all ranks or on none.
  bool attempt(const std::function<void()>& check) {
    try {
      check();
      return true;
    } catch (const Error& error) {
      control_.check();
      add(finding_from(error.what(), true));
      return false;
    }
  }

  void add(Finding finding) {
    const auto same = [&](const Finding& other) { return other.problem == finding.problem; };
    if (std::ranges::none_of(result_.findings, same))
      result_.findings.push_back(std::move(finding));
  }

  void open_device(CpuShare share) {
    attempt([&] {
      if (!choose_device(options_, control_).cuda) return;
      backend_ = open_backend(true, kType, 1, control_, reporter_);
      gpu_versions_ = probe_cuda().versions;
      if (control_.size() > 1) control_.together([&] { gpu_versions_ += "; " + nccl_version(); });
    });
    if (backend_) return;
    backend_ = open_backend(false, kType, options_.threads.value_or(share.threads), control_);
  }

  void check_binding(CpuShare share, const RankFacts& own) {
    const std::string name = control_.describe(control_.rank());
    const auto neighbours = std::ranges::count(control_.hosts(), own.host);
    if (neighbours > own.host_cpus) {
      add({false, fmt::format("{} has {} ranks but {} CPUs", own.host, neighbours, own.host_cpus),
           "start fewer ranks there"});
    } else if (backend_->info().kind == "cuda" ? share.cpus == 1 && own.host_cpus > neighbours
                                               : 2 * neighbours * share.cpus <= own.host_cpus) {
      add({false,
           fmt::format("{} may use {} of its host's {} CPUs", name, share.cpus, own.host_cpus),
           "give mpirun --bind-to none, or srun more --cpus-per-task"});
    }
  }

  void gather(const RankFacts& own) {
    std::string bytes;
    WireWriter writer(bytes);
    carry(writer, own, std::as_const(result_.findings));
    for (const std::string& theirs : control_.all_gather(bytes)) {
      std::vector<Finding> findings;
      WireReader reader(theirs);
      carry(reader, result_.ranks.emplace_back(), findings);
      for (Finding& finding : findings) add(std::move(finding));
    }
  }

  void judge_speeds() {
    const auto rate_of = [](const RankFacts& rank) { return rank.speed.bandwidth; };
    const double best = rate_of(std::ranges::max(result_.ranks, {}, rate_of));
    for (int rank = 0; rank < control_.size(); ++rank) {
      const double share = rate_of(result_.ranks[rank]) / best;
      if (share >= kSlowShare) continue;
      add({false,
           fmt::format("{} runs at {:.0f}% of the fastest rank's speed", control_.describe(rank),
                       100 * share),
           "it sets the pace of all; stop other work on it, and check its binding and clocks"});
    }
    for (const MeasuredLink& one : result_.links) {
      if (one.link.rate >= kLeastRate && one.link.latency <= kMostLatency) continue;
      if (one.first_host == one.second_host) {
        add({false,
             fmt::format("the ranks on {} reach each other slowly, with {}", one.first_host,
                         describe(one.link)),
             "stop other work on that host, and give each rank a core and any GPU of its own"});
        continue;
      }
      add({false,
           fmt::format("the link from {} to {} is slow, with {}", one.first_host, one.second_host,
                       describe(one.link)),
           "name a faster interface in NCCL_SOCKET_IFNAME, or leave -tp out so that a pipeline or "
           "replicas can be chosen"});
    }
  }

  void check_files() {
    std::error_code unreadable;
    const bool is_folder = std::filesystem::is_directory(options_.model, unreadable);
    if (std::ranges::count(control_.all_gather(is_folder ? "folder" : ""), "folder") == 0) {
      result_.notes.emplace_back("the weights of a hub model are checked when they load");
      return;
    }
    ModelFolder folder;
    std::unique_ptr<Checkpoint> checkpoint;
    control_.together([&] {
      folder = locate_model(options_.model, "", ModelFiles::kDescription, {});
      ModelSpec spec =
          read_model_spec(Config::load(folder.path / "config.json", options_.hf_overrides));
      checkpoint = open_checkpoint(folder.path, &control_.progress());
      match_to_weights(spec.shape, *checkpoint);
      const std::string alone[1];
      Weights whole(*checkpoint, spec.shape, make_layout(spec.shape, {}, alone).shards[0]);
      spec.build(whole);
    });
    check_copies_agree(folder.path, *checkpoint, control_);
    result_.notes.emplace_back("every rank has the same, complete weights");
  }

  const EngineOptions& options_;
  Control& control_;
  Checkup result_;
  std::string gpu_versions_;
  std::unique_ptr<Backend> backend_;
  const Reporter reporter_{[this](LogLevel level, std::string_view line) {
    if (level == LogLevel::kWarning) add(finding_from(line, false));
    if (level == LogLevel::kInfo && std::ranges::count(result_.notes, line) == 0) {
      result_.notes.emplace_back(line);
    }
  }};
};

}  // namespace

Checkup check_up(const EngineOptions& options, const std::string& interface, Control& control) {
  Examination examination(options, control);
  if (examination.check_ranks(interface) && !options.model.empty()) examination.check_model();
  return std::move(examination.result());
}

}  // namespace tandem
