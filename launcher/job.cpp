#include "launcher/job.hpp"

#include <unistd.h>

#include <algorithm>

#include "launcher/log.hpp"
#include "launcher/mpi/abandon.hpp"
#include "launcher/mpi/interfaces.hpp"
#include "launcher/mpi/launch_context.hpp"
#include "launcher/mpi/mpirun_output.hpp"
#include "launcher/mpi/supervisor.hpp"
#include "launcher/mpi/watchdog.hpp"
#include "tandem/mpi.hpp"
#include "util/process.hpp"

namespace tandem::cli {
namespace {

constexpr Seconds kLeastForMpi{3};
/// For rank 0 to tell its clients. mpirun then takes up to 3.5 s to end the job.
constexpr Seconds kNotice{0.75};

[[noreturn]] void leave() {
  std::this_thread::sleep_for(kNotice);
  abandon_job();
}

bool is_kind(const std::exception& error, ErrorKind kind) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  return ours != nullptr && ours->kind() == kind;
}

/// When a TCP peer dies, Open MPI 5 otherwise aborts the survivor, and blames it. Its tolerance of
/// faults needs the ob1 layer. All ranks must decide alike, so this cannot depend on the host.
void outlive_dead_peers() {
#ifdef MPI_ERR_PROC_FAILED
  if (environment("OMPI_MCA_pml").value_or("ob1") != "ob1") return;
  setenv("OMPI_MCA_pml", "ob1", 1);
  setenv("OMPI_MCA_mpi_ft_enable", "1", 0);
#endif
}

}  // namespace

Job::Job(Seconds stall_timeout) : uses_mpi_(started_as_rank()) {
  announce(Sign::kStarted);
  {
    const Watchdog watchdog(
        std::max(stall_timeout, kLeastForMpi),
        "error: the ranks have not all found each other in time; a rank may be frozen, a firewall "
        "may block the hosts, or they may use different network interfaces (set "
        "OMPI_MCA_btl_tcp_if_include) or versions of Open MPI; raise --stall-timeout if they are "
        "only slow");
    if (uses_mpi_) {
      interfaces_ = pin_network_interfaces();
      outlive_dead_peers();
      int provided = 0;
      MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
    }
    if (uses_mpi_) transport_ = mpi::ranks(MPI_COMM_WORLD);
    control_.emplace(transport_, stall_timeout);
  }
  if (uses_mpi_) undo_default_binding(*control_);
  console_.emplace(leads() ? "" : control_->describe(control_->rank()));
  if (size() > 1) {
    transport_->monitor = &health_.emplace(
        *control_, console_->reporter(),
        [this](const auto& /*thrown*/, const Error& fault) { begin_aborting(fault); });
    signals_.emplace([this](StopSignal signal) { handle_signal(signal); });
  }
  if (!leads()) return;
  writes_directly_ = bypass_mpirun(STDOUT_FILENO);
  keep_streams_in_order();
}

Job::~Job() {
  const Seconds timeout = std::max(control_->stall_timeout(), kLeastForMpi);
  signals_.reset();
  flush_log();
  if (aborting_) leave();  // another thread may still be using `health_`
  health_.reset();
  control_.reset();
  transport_.reset();
  if (!uses_mpi_) return;
  // The signal that stops a server also makes mpirun end its daemons, which MPI_Finalize needs.
  const Watchdog watchdog(
      timeout, runs_until_stopped_
                   ? "warning: the server has stopped, but MPI has not shut down in time"
                   : "error: a rank was lost while the job was ending; its work was done");
  MPI_Finalize();
}

void Job::set_log_level(LogLevel level) {
  console_->set_level(level);
  if (interfaces_.empty()) return;
  const bool spread = std::ranges::count(control_->hosts(), control_->host(0)) < size();
  console_->log(leads() && spread ? LogLevel::kInfo : LogLevel::kDebug,
                "network interface: " + interfaces_);
}

bool Job::output_is_checked() const { return writes_directly_ || supervised(); }

void Job::warn_if_output_is_held() {
  if (!leads() || writes_directly_ || !mpirun_holds_partial_lines()) return;
  console_->log(LogLevel::kWarning,
                "this mpirun may hold text back until a line ends; give it --output :raw, or let "
                "tandem start the ranks with --hosts");
}

void Job::on_leader(const std::function<void()>& work) {
  std::exception_ptr failure;
  try {
    on_all([&] {
      try {
        const auto excused = control_->progress().excused();  // it may wait for the user
        if (leads()) work();
      } catch (...) {
        failure = std::current_exception();
        throw;
      }
    });
  } catch (...) {
    // The user's input is no one rank's fault, so the message should name none.
    std::rethrow_exception(failure ? failure : std::current_exception());
  }
}

void Job::with_engine(EngineOptions options, const std::function<void(Engine&)>& work) {
  const Reporter reporter = console_->reporter();
  options.on_log = reporter.on_log;
  options.on_progress = [reporter, also = options.on_progress](const Progress& progress) {
    reporter.progress(progress);
    if (also) also(progress);
  };
  options.on_fault = [this](const Error& fault) { begin_aborting(fault); };
  const Clock::time_point began = Clock::now();
  // The engine's thread is the working one for as long as it lives.
  const std::shared_ptr<void> lent(nullptr,
                                   [this](void*) { control_->progress().follow_this_thread(); });
  Engine engine(options, transport_);
  const auto share = [this](Engine* serving) {
    const std::lock_guard lock(stop_mutex_);
    engine_ = serving;
  };
  share(leads() ? &engine : nullptr);
  const std::shared_ptr<void> shared(nullptr, [share](void*) { share(nullptr); });
  load_time_ = Clock::now() - began;
  try {
    leads() ? work(engine) : engine.wait();
  } catch (const std::exception& error) {
    if (is_kind(error, ErrorKind::kInput) || is_kind(error, ErrorKind::kModel)) throw;
    abort(error);
  }
}

/// The other ranks or the device may never answer again, so nothing is shut down in order. Leaving
/// makes mpirun end the rest.
void Job::begin_aborting(const std::exception& fault) {
  if (aborting_.exchange(true)) return;
  if (dynamic_cast<const RelayedFault*>(&fault) == nullptr) {
    console_->log(LogLevel::kError, fault.what());
  }
  // Untold, the others would blame this rank for leaving. The telling may itself get stuck in MPI,
  // so it has a thread of its own.
  if (leads() && health_) {
    const auto told = std::make_exception_ptr(Error(ErrorKind::kRank, fault.what()));
    telling_ = true;
    std::thread([this, told] {
      health_->raise(told);
      telling_ = false;
      telling_.notify_all();
    }).detach();
  }
  std::thread(leave).detach();
}

void Job::abort(const std::exception& fault) {
  begin_aborting(fault);
  flush_log();
  telling_.wait(true);  // or until `leave` ends the process
  if (leads()) abandon_job();
  leave();
}

std::shared_ptr<void> Job::on_stop_signal(std::function<void(StopSignal)> act) {
  const auto set = [this](std::function<void(StopSignal)> handler) {
    const std::lock_guard lock(stop_mutex_);
    on_stop_ = std::move(handler);
  };
  set(std::move(act));
  if (!signals_) signals_.emplace([this](StopSignal signal) { handle_signal(signal); });
  return {nullptr, [set](void*) { set({}); }};
}

void Job::leave_stopping_to_leader() {
  runs_until_stopped_ = true;
  if (leads() || !signals_) return;
  const std::lock_guard lock(stop_mutex_);
  on_stop_ = [](StopSignal) {};
  signals_->ignore_afterwards();
}

void Job::handle_signal(StopSignal signal) {
  const bool forwarded = signal.number == kForwardedStop;
  // SIGTERM is also how mpirun and srun say that another rank has died.
  const std::optional<std::string> lost =
      health_ && !forwarded ? health_->roll_call() : std::nullopt;
  const std::lock_guard lock(stop_mutex_);
  if (forwarded && !on_stop_) return;
  if (!lost || aborting_) return on_stop_ ? on_stop_(signal) : StopSignals::die_of(signal.number);
  bypass_mpirun(STDERR_FILENO);  // it has stopped passing on what ranks write
  const Error fault(ErrorKind::kRank, *lost);
  begin_aborting(fault);
  if (engine_ != nullptr) engine_->fail(fault);
}

int Job::report(const std::exception& error) {
  if (aborting_ || is_kind(error, ErrorKind::kRank)) abort(error);
  // A refusal reads the same from every command.
  if (log_format() == LogFormat::kStampedText) set_log_format(LogFormat::kText);
  if (leads()) console_->log(LogLevel::kError, error.what());
  return is_kind(error, ErrorKind::kInput) ? 2 : 1;
}

}  // namespace tandem::cli
