#include "grammar/child_process.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <memory>

#include "core/error.hpp"
#include "util/descriptor.hpp"
#include "util/linux_calls.hpp"
#include "util/poll.hpp"
#include "util/process.hpp"
#include "util/strings.hpp"

namespace tandem::grammar {
namespace {

constexpr rlim_t kCpuSeconds = 10;
/// On a busy machine, where it yields to the steps.
constexpr Seconds kLongestWait{60};
constexpr int kNiceness = 5;
constexpr rlim_t kMoreMemory = 1024 * kMiB;
constexpr size_t kMaxResultBytes = 64 * kMiB;

// The last byte of a reply, which no text in UTF-8 holds.
constexpr char kCompiled = '\xFE';
constexpr char kRefused = '\xFF';

void set_limit(auto resource, rlim_t most) {
  const rlimit limit{most, most};
  setrlimit(resource, &limit);
}

[[noreturn]] void be_child(const std::function<std::string()>& compile, int pipe) {
  // It must hold no client's socket open, and print or dump nothing of its parent's.
  dup2(pipe, 0);
  if (syscall(SYS_close_range, 1, ~0U, 0) != 0) {
    for (int64_t file = sysconf(_SC_OPEN_MAX); file > 0; --file) close(static_cast<int>(file));
  }
  for (const int number : {SIGABRT, SIGBUS, SIGFPE, SIGSEGV}) signal(number, SIG_DFL);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_NAME, "tandem-grammar");
  prctl(PR_SET_DUMPABLE, 0);
  setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + kNiceness);
  set_limit(RLIMIT_CPU, kCpuSeconds);
  std::string reply;
  try {
    set_limit(RLIMIT_AS, std::stoull(word_after("/proc/self/statm")) * getpagesize() + kMoreMemory);
    reply = compile() + kCompiled;
  } catch (const std::bad_alloc&) {  // the parent names the limits
  } catch (const std::exception& error) {
    reply = std::string(error.what()) + kRefused;
  }
  write_all(0, reply);
  _exit(0);
}

}  // namespace

std::string compile_in_child(const std::function<std::string()>& compile,
                             const std::atomic<bool>& abandoned) {
  int ends[2] = {-1, -1};
  const pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
  if (child == 0) be_child(compile, ends[1]);
  if (child < 0) {
    const std::string cause = errno_text();
    for (const int end : ends) close(end);
    // The other kinds would say that the whole engine has failed.
    fail(ErrorKind::kModel, "cannot start a process to compile the grammar: {}; try again later",
         cause);
  }
  close(ends[1]);
  const Descriptor output(ends[0]);
  const std::shared_ptr<void> reaper(nullptr, [child](void* /*nothing*/) {
    // A program that reaps all its children may have freed the id already.
    if (waitpid(child, nullptr, WNOHANG) != 0) return;
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
  });

  std::string reply;
  const Clock::time_point began = Clock::now();
  while (!abandoned && Clock::now() - began < kLongestWait && reply.size() <= kMaxResultBytes) {
    pollfd readable{.fd = output.get(), .events = POLLIN};
    if (poll(&readable, 1, 50) <= 0) continue;
    char bytes[1 << 16];
    const ssize_t count = read(output.get(), bytes, sizeof bytes);
    if (count == 0) break;
    if (count > 0) reply.append(bytes, count);
    if (!reply.ends_with(kCompiled) && !reply.ends_with(kRefused)) continue;
    const bool refused = reply.back() == kRefused;
    reply.pop_back();
    if (refused) refuse("{}", reply);
    return reply;
  }
  refuse(
      "the schema or grammar does not compile within {} s and {}; simplify it, or lower its counts",
      kCpuSeconds, format_bytes(kMoreMemory));
}

}  // namespace tandem::grammar
