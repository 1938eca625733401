#include "launcher/mpi/supervisor.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <functional>
#include <future>
#include <thread>

#include "core/error.hpp"
#include "launcher/line_editor.hpp"
#include "launcher/log.hpp"
#include "launcher/mpi/abandon.hpp"
#include "launcher/mpi/launch_context.hpp"
#include "launcher/mpi/mpirun_output.hpp"
#include "launcher/stop_signals.hpp"
#include "util/descriptor.hpp"

namespace tandem::cli {
namespace {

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
  write_log(LogLevel::kError, message);
  flush_log();
  _exit(1);
}

void drop_forwarding_notice(std::string& text) {
  const size_t at = text.find(": Forwarding signal ");
  const size_t end = text.find('\n', at);
  if (end == std::string::npos) return;
  const size_t begin = text.rfind('\n', at) + 1;
  text.erase(begin, end + 1 - begin);
}

bool take_sign(std::string& text, Sign sign) {
  return std::erase(text, static_cast<char>(sign)) > 0;
}

class Supervisor {
 public:
  explicit Supervisor(const Supervision& options) : options_(options) {}

  [[noreturn]] void run(std::vector<std::string> command) {
    block_signals();
    start(std::move(command));
    const auto output = std::async(std::launch::async, [this] { relay_output(); });
    const auto errors = std::async(std::launch::async, [this] { relay_errors(); });
    if (options_.edits_turns) std::thread(&Supervisor::relay_turns, this).detach();
    const int status = await_mpirun();
    ended_ = true;
    if (options_.edits_turns) terminal_.restore();
    pthread_sigmask(SIG_SETMASK, &usual_mask_, nullptr);
    for (const auto* relay : {&output, &errors}) {
      // A reader that has stopped reading must not make the job ignore a signal.
      signal_ == 0 ? relay->wait() : void(relay->wait_for(Seconds(kLastWordsMs / 500.0)));
    }
    kill_all(stopped_);
    if (options_.shutdown_timeout) flush_log();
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
    const bool own_input = options_.shutdown_timeout || options_.edits_turns;
    shares_group_ = !own_input && Descriptor(open("/dev/tty", O_RDONLY | O_CLOEXEC));
    mpirun_ = fork();
    if (mpirun_ == 0) {
      if (!shares_group_) setpgid(0, 0);
      prctl(PR_SET_PDEATHSIG, SIGTERM);
      pthread_sigmask(SIG_SETMASK, &usual_mask_, nullptr);
      if (own_input) dup2(turns_.reading.get(), STDIN_FILENO);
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
    turns_.reading = Descriptor();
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
    const bool holds_signs = options_.edits_turns && options_.joins_streams();
    relay(output_, [&](std::string_view bytes) {
      std::string text(bytes);
      const bool wants_turn = holds_signs && take_sign(text, Sign::kWantsTurn);
      if (write_error_ == 0 && !write_all(STDOUT_FILENO, text)) write_error_ = errno;
      if (wants_turn) ask_for_turn();
    });
  }

  void relay_errors() {
    ExitNoticeFilter filter;
    relay(errors_, [&](std::string_view bytes) {
      std::string text(bytes);
      if (take_sign(text, Sign::kStarted)) started_ = true;
      if (take_sign(text, Sign::kServing)) serving_ = true;
      const bool wants_turn = take_sign(text, Sign::kWantsTurn);
      drop_forwarding_notice(text);
      // After a failed write, the ranks could only report that they are being stopped.
      if (write_error_ == 0) pass_on_errors(filter.push(text));
      if (wants_turn) ask_for_turn();
    });
    pass_on_errors(filter.finish());
  }

  /// A log that nobody reads would otherwise hold up mpirun, and so a server's stop.
  void pass_on_errors(std::string_view text) const {
    if (text.empty()) return;
    options_.shutdown_timeout ? relay_log(text) : void(write_all(STDERR_FILENO, text));
  }

  void ask_for_turn() {
    wants_turn_ = true;
    wants_turn_.notify_one();
  }

  void relay_turns() {
    LineEditor editor;
    for (;;) {
      wants_turn_.wait(false);
      wants_turn_ = false;
      const std::optional<std::string> turn = editor.read();
      if (!turn) break;
      serving_ = true;
      if (!write_all(turns_.writing.get(), *turn + '\0')) break;
    }
    turns_.writing = Descriptor();
  }

  /// True if rank 0 has been left to deal with the signal.
  bool pass_to_leader(int signal) {
    if (!serving_ || (options_.edits_turns && signal != SIGINT)) return false;
    if (drain_until_) return signal == SIGTERM;  // a second Ctrl-C does not wait
    if (options_.shutdown_timeout) {
      drain_until_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(
                                        *options_.shutdown_timeout + kTimeToEnd);
    }
    kill(mpirun_, kForwardedStop);
    return true;
  }

  int await_mpirun() {
    const Clock::time_point began = Clock::now();
    int status = 0;
    while (waitpid(mpirun_, &status, WNOHANG) == 0) {
      constexpr timespec kTick{.tv_nsec = 100'000'000};
      siginfo_t sender{};
      const int signal = sigtimedwait(&taken_, &sender, &kTick);
      if (signal == SIGINT || signal == SIGTERM) {
        if (pass_to_leader(signal)) continue;
        signal_ = signal;
        stop(/*already_signalled=*/shares_group_ && sender.si_code == SI_KERNEL);
      } else if (stopped_.empty()) {
        timed_out_ = !started_ && Clock::now() - began > options_.start_timeout;
        const bool overdue = drain_until_ && Clock::now() > *drain_until_;
        if (timed_out_ || overdue || write_error_ != 0) stop(false);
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
    if (signal_ != 0 && options_.shutdown_timeout) _exit(0);
    if (signal_ != 0) StopSignals::die_of(signal_);
    const int code = WIFEXITED(status) ? WEXITSTATUS(status) : 1;
    _exit(code == 0 || code == 2 ? code : 1);
  }

  const Supervision options_;
  Pipe output_;
  Pipe errors_;
  Pipe turns_;
  TerminalMode terminal_;
  sigset_t taken_{};
  sigset_t usual_mask_{};
  pid_t mpirun_ = 0;
  bool shares_group_ = false;
  int signal_ = 0;
  bool timed_out_ = false;
  std::vector<int> stopped_;  // handles on mpirun and its children, once it was told to end
  Clock::time_point stopped_at_;
  std::optional<Clock::time_point> drain_until_;
  std::atomic<bool> started_ = false;
  std::atomic<bool> serving_ = false;
  std::atomic<bool> wants_turn_ = false;
  std::atomic<bool> ended_ = false;
  std::atomic<int> write_error_ = 0;
};

}  // namespace

bool Supervision::joins_streams() const {
  // A server writes only a log. Off a terminal, an answer is not escaped and could hold a sign.
  if (shutdown_timeout || (edits_turns && isatty(STDOUT_FILENO) == 0)) return false;
  struct stat output {};
  struct stat errors {};
  return fstat(STDOUT_FILENO, &output) == 0 && fstat(STDERR_FILENO, &errors) == 0 &&
         output.st_dev == errors.st_dev && output.st_ino == errors.st_ino;
}

void supervise(std::vector<std::string> mpirun, const Supervision& options) {
  Supervisor(options).run(std::move(mpirun));
}

void announce(Sign sign) {
  if (supervised()) write_all(STDERR_FILENO, std::string(1, static_cast<char>(sign)));
}

}  // namespace tandem::cli
