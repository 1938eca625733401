#include "launcher/mpi/mpirun_output.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "launcher/mpi/launch_context.hpp"
#include "util/descriptor.hpp"
#include "util/linux_calls.hpp"
#include "util/process.hpp"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRule = "--------------------";
constexpr std::string_view kRuleEnd = "--------------------\n";

bool may_be_notice(std::string_view text) {
  return kRule.starts_with(text.substr(0, kRule.size()));
}

bool holds_log_line(std::string_view text) {
  return text.find("tandem: ") != text.npos || text.find(R"({"time":)") != text.npos;
}

bool is_whole_notice(std::string_view text) {
  return may_be_notice(text) && text.ends_with(kRuleEnd) && text.find('\n') + 1 < text.size();
}

fs::path stream_of(pid_t process, int descriptor) {
  return fmt::format("/proc/{}/fd/{}", process, descriptor);
}

/// Any way of saying how output is treated, such as --tag-output, is the user's own choice.
bool user_shapes_output(pid_t mpirun) {
  return !supervised() &&
         std::ranges::any_of(arguments_of(mpirun), [](const std::string& argument) {
           return argument.starts_with('-') && argument.find("-output") != std::string::npos;
         });
}

/// False if a script between the launcher and this rank has sent `descriptor` elsewhere. Open MPI
/// gives a rank a pseudo-terminal or a pipe.
bool leads_to(pid_t launcher, int descriptor) {
  if (isatty(descriptor) != 0) return true;
  std::error_code unreadable;
  const fs::path own = fs::read_symlink(stream_of(getpid(), descriptor), unreadable);
  return own.string().starts_with("pipe:") &&
         std::ranges::any_of(
             fs::directory_iterator(fmt::format("/proc/{}/fd", launcher), unreadable),
             [&](const auto& entry) { return fs::read_symlink(entry, unreadable) == own; });
}

/// Another descriptor for what `process` writes to.
Descriptor borrow(pid_t process, int descriptor) {
  const fs::path path = stream_of(process, descriptor);
  std::error_code unreadable;
  // Opened anew, a file would have a second offset, and one writer would overwrite the other.
  if (fs::is_regular_file(path, unreadable) || fs::is_socket(path, unreadable)) {
    const Descriptor handle(static_cast<int>(syscall(SYS_pidfd_open, process, 0)));
    return Descriptor(static_cast<int>(syscall(SYS_pidfd_getfd, handle.get(), descriptor, 0)));
  }
  Descriptor opened(open(path.c_str(), O_WRONLY | O_NOCTTY | O_NONBLOCK | O_CLOEXEC));
  fcntl(opened.get(), F_SETFL, 0);  // it had only to open without waiting for a reader
  return opened;
}

void redirect(int descriptor, int target) {
  fcntl(descriptor, F_DUPFD_CLOEXEC, 0);  // mpirun takes a closed stream for the rank's end
  dup2(target, descriptor);
}

}  // namespace

bool mpirun_holds_partial_lines() {
  if (!environment("PRTE_LAUNCHED") || supervised()) return false;
  const std::optional<pid_t> mpirun = open_mpi_ancestor();
  std::error_code unreadable;
  // Nobody waits on a file.
  return !mpirun || !(user_shapes_output(*mpirun) ||
                      fs::is_regular_file(stream_of(*mpirun, STDOUT_FILENO), unreadable));
}

bool bypass_mpirun(int descriptor) {
  if (!started_as_rank()) return true;
  const std::optional<pid_t> mpirun = open_mpi_ancestor();
  std::error_code unreadable;
  if (!mpirun) return fs::is_regular_file(stream_of(getpid(), descriptor), unreadable);
  if (!leads_to(*mpirun, descriptor)) return true;
  const std::vector<std::string> command = arguments_of(*mpirun);
  if (command.empty() || command[0].ends_with("rted") || user_shapes_output(*mpirun)) return false;
  const Descriptor direct = borrow(*mpirun, descriptor);
  if (!direct) return false;
  redirect(descriptor, direct.get());
  return true;
}

void keep_streams_in_order() {
  if (supervised() && environment(kOneStreamVariable)) {
    redirect(STDERR_FILENO, STDOUT_FILENO);
  } else if (reaches_terminal(STDERR_FILENO)) {
    bypass_mpirun(STDERR_FILENO);
  }
}

std::string ExitNoticeFilter::push(std::string_view bytes) {
  std::string passed;
  for (const char byte : bytes) {
    if (held_.empty() && !at_line_start_) {
      passed += byte;
    } else if (held_ += byte; is_whole_notice(held_)) {
      const std::string notice = finish();
      const auto says = [&](const char* words) { return notice.find(words) != std::string::npos; };
      if (holds_log_line(notice) || !(says("non-zero exit code") || says("non-zero status"))) {
        passed += notice;
      }
    } else if (!may_be_notice(held_) || (byte == '\n' && holds_log_line(held_))) {
      passed += finish();  // a stray rule must not hold back what ranks say
    }
    at_line_start_ = byte == '\n';
  }
  return passed;
}

std::string ExitNoticeFilter::finish() { return std::exchange(held_, {}); }

}  // namespace tandem
