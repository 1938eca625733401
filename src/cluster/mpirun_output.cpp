#include "cluster/mpirun_output.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <utility>

#include "base/process.hpp"
#include "cluster/launch_context.hpp"

namespace tandem {
namespace {

constexpr std::string_view kRule = "--------------------";
constexpr std::string_view kRuleEnd = "--------------------\n";

bool may_be_notice(std::string_view text) {
  return kRule.starts_with(text.substr(0, kRule.size()));
}

bool is_whole_notice(std::string_view text) {
  return may_be_notice(text) && text.ends_with(kRuleEnd) && text.find('\n') + 1 < text.size();
}

}  // namespace

bool mpirun_holds_partial_lines() {
  // Tandem's own mpirun has the flag, and sets this variable.
  if (!environment("PRTE_LAUNCHED") || environment(kTerminalsVariable)) return false;
  const std::optional<pid_t> mpirun = open_mpi_ancestor();
  return !mpirun || std::ranges::none_of(arguments_of(*mpirun), [](const std::string& argument) {
    // Any way of saying how output is treated is the user's own choice.
    return argument.starts_with('-') && argument.find("-output") != std::string::npos;
  });
}

bool bypass_mpirun(int descriptor) {
  const std::optional<pid_t> mpirun = open_mpi_ancestor();
  const std::vector<std::string> command =
      mpirun ? arguments_of(*mpirun) : std::vector<std::string>();
  if (command.empty() || command[0].ends_with("rted")) return false;
  const std::string path = fmt::format("/proc/{}/fd/{}", *mpirun, descriptor);
  struct stat target {};
  if (stat(path.c_str(), &target) != 0) return false;
  // Nobody waits on a file, and a second offset into it would overwrite the first.
  if (S_ISREG(target.st_mode)) return true;
  const int direct = open(path.c_str(), O_WRONLY | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
  if (direct < 0) return false;
  fcntl(direct, F_SETFL, 0);              // it had only to open without waiting for a reader
  fcntl(descriptor, F_DUPFD_CLOEXEC, 0);  // mpirun takes a closed stream for the rank's end
  dup2(direct, descriptor);
  close(direct);
  return true;
}

std::string ExitNoticeFilter::push(std::string_view bytes) {
  std::string passed;
  for (const char byte : bytes) {
    if (held_.empty() && !at_line_start_) {
      passed += byte;
    } else if (held_ += byte; is_whole_notice(held_)) {
      const std::string notice = finish();
      const auto says = [&](const char* words) { return notice.find(words) != std::string::npos; };
      if (says("tandem: ") || !(says("non-zero exit code") || says("non-zero status"))) {
        passed += notice;
      }
    } else if (!may_be_notice(held_) ||
               (byte == '\n' && held_.find("\ntandem: ") != std::string::npos)) {
      passed += finish();  // a stray rule must not hold back what ranks say
    }
    at_line_start_ = byte == '\n';
  }
  return passed;
}

std::string ExitNoticeFilter::finish() { return std::exchange(held_, {}); }

void filter_exit_notices() {
  int ends[2];
  if (pipe(ends) != 0) return;
  const pid_t child = fork();
  if (child != 0) {
    if (child > 0) dup2(ends[1], STDERR_FILENO);
    close(ends[0]);
    close(ends[1]);
    return;
  }
  // It ends with its input, and so passes on the last words of a job that was interrupted.
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) std::signal(signal, SIG_IGN);
  for (const int unused : {STDIN_FILENO, STDOUT_FILENO, ends[1]}) close(unused);
  const auto pass_on = [](const std::string& text) {
    std::fwrite(text.data(), 1, text.size(), stderr);
  };
  ExitNoticeFilter filter;
  char block[4096];
  for (ssize_t count = 0; (count = read(ends[0], block, sizeof block)) > 0;) {
    pass_on(filter.push({block, static_cast<size_t>(count)}));
  }
  pass_on(filter.finish());
  _exit(0);
}

}  // namespace tandem
