#include "launcher/mpi/supervisor.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <functional>
#include <future>

#include "core/error.hpp"
#include "launcher/mpi/abandon.hpp"
#include "launcher/mpi/launch_context.hpp"
#include "launcher/mpi/mpirun_output.hpp"
#include "launcher/stop_signals.hpp"
#include "util/descriptor.hpp"

namespace tandem::cli {
namespace {

/// On stderr, where Console escapes every other control code.
constexpr char kStartSign = '\x06';
/// Open MPI takes up to 3.5 s to end a job whose hosts it can reach.
constexpr Seconds kTimeToEnd{4};
/// Ranks and ssh can outlive mpirun, and keep its streams open.
constexpr int kLastWordsMs = 1000;

struct Pipe {
  Pipe() {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) {
      fail(ErrorKind::kSystem, "cannot make a pipe: {}; raise ulimit -n", errno_text());
    }
    reading = Descriptor(ends[0]);
    writing = Descriptor(ends[1]);
  }

  Descriptor reading;
  Descriptor writing;
};

[[noreturn]] void exit_with_error(const std::string& message) {
  write_all(STDERR_FILENO, "tandem: error: " + message + "\n");
  _exit(1);
}

class Supervisor {
 public:
  explicit Supervisor(const Supervision& options) : options_(options) {}

  [[noreturn]] void run(std::vector<std::string> command) {
    block_signals();
    start(std::move(command));
    const auto output = std::async(std::launch::async, [this] { relay_output(); });
    const auto errors = std::async(std::launch::async, [this] { relay_errors(); });
    const int status = await_mpirun();
    ended_ = true;
    pthread_sigmask(SIG_SETMASK, &usual_mask_, nullptr);
    for (const auto* relay : {&output, &errors}) {
      // A reader that has stopped reading must not make the job ignore a signal.
      signal_ == 0 ? relay->wait() : void(relay->wait_for(Seconds(kLastWordsMs / 500.0)));
    }
    kill_all(stopped_);
    exit_as_one_process(status);
  }

 private:
  void block_signals() {
    sigemptyset(&taken_);
    std::signal(SIGCHLD, SIG_DFL);
    for (const int signal : {SIGCHLD, SIGINT, SIGTERM}) sigaddset(&taken_, signal);
    sigset_t blocked = taken_;
    sigaddset(&blocked, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &blocked, &usual_mask_);
  }

  void start(std::vector<std::string> command) {
    std::vector<char*> words;
    words.reserve(command.size() + 1);
    for (std::string& word : command) words.push_back(word.data());
    words.push_back(nullptr);
    // A second signal makes mpirun exit at once, so one for the whole process group should reach it
    // only through this process. But to read a terminal, it must stay in the foreground.
    shares_group_ = static_cast<bool>(Descriptor(open("/dev/tty", O_RDONLY | O_CLOEXEC)));
    mpirun_ = fork();
    if (mpirun_ == 0) {
      if (!shares_group_) setpgid(0, 0);
      prctl(PR_SET_PDEATHSIG, SIGTERM);
      pthread_sigmask(SIG_SETMASK, &usual_mask_, nullptr);
      dup2(output_.writing.get(), STDOUT_FILENO);
      dup2(errors_.writing.get(), STDERR_FILENO);
      execvp(words[0], words.data());
    }
    if (mpirun_ <= 0) {
      exit_with_error(
          fmt::format("cannot run mpirun: {}; install Open MPI (openmpi-bin) and put it on PATH",
                      errno_text()));
    }
    output_.writing = Descriptor();
    errors_.writing = Descriptor();
  }

  void relay(const Pipe& pipe, const std::function<void(std::string_view)>& pass_on) const {
    char block[1 << 16];
    for (;;) {
      const bool last = ended_;
      pollfd readable{.fd = pipe.reading.get(), .events = POLLIN};
      if (poll(&readable, 1, kLastWordsMs) <= 0) {
        if (last) return;
        continue;
      }
      const ssize_t count = read(readable.fd, block, sizeof block);
      if (count <= 0) return;
      pass_on({block, static_cast<size_t>(count)});
    }
  }

  void relay_output() {
    relay(output_, [this](std::string_view bytes) {
      if (write_error_ == 0 && !write_all(STDOUT_FILENO, bytes)) write_error_ = errno;
    });
  }

  void relay_errors() {
    ExitNoticeFilter filter;
    relay(errors_, [&](std::string_view bytes) {
      std::string text(bytes);
      if (std::erase(text, kStartSign) > 0) started_ = true;
      // After a failed write, the ranks could only report that they are being stopped.
      if (write_error_ == 0) write_all(STDERR_FILENO, filter.push(text));
    });
    write_all(STDERR_FILENO, filter.finish());
  }

  int await_mpirun() {
    const Clock::time_point began = Clock::now();
    int status = 0;
    while (waitpid(mpirun_, &status, WNOHANG) == 0) {
      constexpr timespec kTick{.tv_nsec = 100'000'000};
      siginfo_t sender{};
      const int signal = sigtimedwait(&taken_, &sender, &kTick);
      if (signal == SIGINT || signal == SIGTERM) {
        signal_ = signal;
        stop(/*already_signalled=*/shares_group_ && sender.si_code == SI_KERNEL);
      } else if (stopped_.empty()) {
        timed_out_ = !started_ && Clock::now() - began > options_.start_timeout;
        if (timed_out_ || write_error_ != 0) stop(false);
      } else if (Clock::now() - stopped_at_ > kTimeToEnd) {
        kill(mpirun_, SIGKILL);
      }
    }
    return status;
  }

  void stop(bool already_signalled) {
    if (!stopped_.empty()) return;
    stopped_ = handles_on(mpirun_);
    stopped_at_ = Clock::now();
    if (!already_signalled) kill(mpirun_, SIGTERM);
  }

  [[noreturn]] void exit_as_one_process(int status) const {
    if (write_error_ == EPIPE) std::raise(SIGPIPE);
    if (write_error_ != 0) {
      exit_with_error("cannot write to standard output: " + errno_text(write_error_));
    }
    if (timed_out_) {
      exit_with_error(fmt::format(
          "mpirun has started no rank in {:g} s; check that ssh reaches each host with no "
          "password, and that a firewall allows TCP both ways, or raise --stall-timeout",
          options_.start_timeout.count()));
    }
    if (signal_ != 0 && options_.runs_until_stopped) _exit(0);
    if (signal_ != 0) StopSignals::die_of(signal_);
    const int code = WIFEXITED(status) ? WEXITSTATUS(status) : 1;
    _exit(code == 0 || code == 2 ? code : 1);
  }

  const Supervision options_;
  Pipe output_;
  Pipe errors_;
  sigset_t taken_{};
  sigset_t usual_mask_{};
  pid_t mpirun_ = 0;
  bool shares_group_ = false;
  int signal_ = 0;
  bool timed_out_ = false;
  std::vector<int> stopped_;  // handles on mpirun and its children, once it was told to end
  Clock::time_point stopped_at_;
  std::atomic<bool> started_ = false;
  std::atomic<bool> ended_ = false;
  std::atomic<int> write_error_ = 0;
};

}  // namespace

void supervise(std::vector<std::string> mpirun, const Supervision& options) {
  Supervisor(options).run(std::move(mpirun));
}

void announce_start() {
  if (supervised()) write_all(STDERR_FILENO, {&kStartSign, 1});
}

}  // namespace tandem::cli
