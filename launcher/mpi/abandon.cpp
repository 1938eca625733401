#include "launcher/mpi/abandon.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>

#include "launcher/mpi/launch_context.hpp"
#include "util/linux_calls.hpp"

namespace tandem {
namespace {

/// Open MPI takes about 3 s to end a job whose hosts it can reach.
constexpr int kPatienceMs = 3200;

/// Runs in the child of a fork from several threads, so it makes only system calls.
void outwait(const std::vector<int>& handles) {
  setsid();  // mpirun kills a rank's whole process group
  // mpirun waits for a rank's streams to close, and its clients wait for the server's port to.
  const int highest = std::ranges::max(handles);
  for (int descriptor = 0; descriptor < highest; ++descriptor) {
    if (std::ranges::count(handles, descriptor) == 0) close(descriptor);
  }
  syscall(SYS_close_range, highest + 1, ~0U, 0);
  pollfd launcher{.fd = handles.front(), .events = POLLIN};
  if (poll(&launcher, 1, kPatienceMs) == 0) kill_all(handles);
}

}  // namespace

std::vector<int> handles_on(pid_t launcher) {
  std::vector<pid_t> processes{launcher};
  std::ifstream children(fmt::format("/proc/{0}/task/{0}/children", launcher));
  for (pid_t child = 0; children >> child;) processes.push_back(child);
  std::vector<int> handles(processes.size());
  std::ranges::transform(processes, handles.begin(), [](pid_t process) {
    return static_cast<int>(syscall(SYS_pidfd_open, process, 0));
  });
  return handles;
}

void kill_all(const std::vector<int>& handles) {
  for (const int handle : handles) syscall(SYS_pidfd_send_signal, handle, SIGKILL, nullptr, 0);
}

void abandon_job() {
  if (const std::optional<pid_t> launcher =
          started_as_rank() ? open_mpi_ancestor() : std::nullopt) {
    const std::vector<int> handles = handles_on(*launcher);
    if (handles.front() >= 0 && fork() == 0) outwait(handles);
  }
  _exit(1);
}

}  // namespace tandem
