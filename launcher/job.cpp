#include "launcher/job.hpp"

#include <unistd.h>

#include "cluster/binding.hpp"
#include "cluster/interfaces.hpp"
#include "cluster/launch_context.hpp"
#include "cluster/mpirun_output.hpp"
#include "tandem/mpi.hpp"

namespace tandem::cli {
namespace {

bool is_kind(const std::exception& error, ErrorKind kind) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  return ours != nullptr && ours->kind() == kind;
}

}  // namespace

Job::Job() : uses_mpi_(started_as_rank()) {
  if (uses_mpi_) {
    interfaces_ = pin_network_interfaces();
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  }
  control_.emplace(new_transport(), Seconds::max());
  if (uses_mpi_) undo_default_binding(*control_);
  console_.emplace(leads() ? "" : control_->describe(control_->rank()));
  if (leads() && mpirun_holds_partial_lines()) {
    if (reaches_terminal(STDERR_FILENO)) bypass_mpirun(STDERR_FILENO);
    streams_in_lines_ = !bypass_mpirun(STDOUT_FILENO);
  }
}

Job::~Job() {
  control_.reset();
  if (uses_mpi_) MPI_Finalize();
}

std::shared_ptr<Transport> Job::new_transport() const {
  return uses_mpi_ ? mpi::ranks(MPI_COMM_WORLD) : nullptr;
}

void Job::set_log_level(LogLevel level) {
  console_->set_level(level);
  if (!interfaces_.empty()) console_->log(LogLevel::kDebug, "network interface: " + interfaces_);
}

void Job::warn_if_output_is_held() {
  if (!streams_in_lines_) return;
  console_->log(LogLevel::kWarning,
                "this mpirun may hold text back until a line ends; give it --output :raw, or let "
                "tandem start the ranks with --hosts");
}

void Job::on_leader(const std::function<void()>& work) {
  std::exception_ptr failure;
  try {
    on_all([&] {
      try {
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
  options.on_progress = reporter.on_progress;
  const Clock::time_point began = Clock::now();
  Engine engine(options, new_transport());
  load_time_ = Clock::now() - began;
  try {
    leads() ? work(engine) : engine.wait();
  } catch (const std::exception& error) {
    if (is_kind(error, ErrorKind::kInput) || is_kind(error, ErrorKind::kModel)) throw;
    // The other ranks or the device may never answer again, so nothing is shut down in order.
    // Leaving makes mpirun end the rest.
    console_->log(LogLevel::kError, error.what());
    _exit(1);
  }
}

int Job::report(const std::exception& error) {
  const bool alone = is_kind(error, ErrorKind::kRank);
  if (leads() || alone) console_->log(LogLevel::kError, error.what());
  if (alone) _exit(1);
  return is_kind(error, ErrorKind::kInput) ? 2 : 1;
}

}  // namespace tandem::cli
