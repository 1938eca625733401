#include "health/monitor.hpp"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "comm/nccl_settings.hpp"
#include "core/error.hpp"
#include "util/wire.hpp"

namespace tandem {
namespace {

constexpr Seconds kTick{0.1};
constexpr int kTicksPerBeat = 2;
constexpr Seconds kMissedBeats{0.7};
constexpr Seconds kSuspectSilence{3};
constexpr Seconds kFarewellTick{0.0005};
/// How long ranks that fail alike may take to follow the first one out.
constexpr Seconds kFollowOut{3};
/// mpirun signals sooner than this after a death. If the heartbeats have been stuck in MPI for
/// longer, the fault lies with this process.
constexpr Seconds kOldestRoll{2.5};

std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    return known.what();
  }
}

std::vector<std::string> names_of(const Control& control) {
  std::vector<std::string> names(control.size());
  for (int rank = 0; rank < control.size(); ++rank) names[rank] = control.describe(rank);
  return names;
}

}  // namespace

struct HealthMonitor::Note {
  enum class Kind : uint8_t { kBeat, kFarewell, kFault };

  Kind kind = Kind::kBeat;
  Condition condition;
  std::string text;

  static void carry(auto& wire, auto& note) {
    wire.values(note.kind, note.condition);
    wire.lists(note.text);
  }
};

HealthMonitor::HealthMonitor(Control& control, Reporter reporter, FaultHandler on_fault)
    : control_(control),
      reporter_(std::move(reporter)),
      handlers_{std::move(on_fault)},
      nccl_remedy_(nccl_remedy(control.hosts())),
      tracker_(control.progress()),
      diagnosis_(names_of(control), control.rank(), control.stall_timeout()),
      thread_(&HealthMonitor::run, this) {
  control.rely_on_heartbeats();
}

HealthMonitor::~HealthMonitor() {
  {
    const std::lock_guard lock(mutex_);
    leaving_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

std::shared_ptr<void> HealthMonitor::also_tell(FaultHandler on_fault) {
  const std::lock_guard lock(handlers_mutex_);
  handlers_.push_back(std::move(on_fault));
  return {nullptr, [this](void*) {
            const std::lock_guard removing(handlers_mutex_);
            handlers_.pop_back();
          }};
}

void HealthMonitor::raise(const std::exception_ptr& fault) {
  const std::lock_guard lock(mutex_);
  declare(fault,
          fmt::format("{} failed: {}", control_.describe(control_.rank()), message_of(fault)));
}

void HealthMonitor::leave_with(const std::exception_ptr& error) {
  const std::lock_guard lock(mutex_);
  last_words_ = fmt::format("{} failed: {}", control_.describe(control_.rank()), message_of(error));
}

std::optional<std::string> HealthMonitor::roll_call() {
  if (just_thawed()) return std::nullopt;
  const std::lock_guard lock(roll_mutex_);
  if (!roll_) return std::nullopt;
  Diagnosis now = *roll_;
  const Seconds age = Clock::now() - roll_time_;
  if (age > kOldestRoll) return std::nullopt;
  now.pass(age);
  // In an old copy all peers look silent, so one of several must already have been late.
  const bool several = control_.rank() == 0 && control_.size() > 2;
  return now.silence(
      std::max(kMissedBeats, several ? age + (kTicksPerBeat + 1) * kTick : Seconds()));
}

std::optional<std::string> HealthMonitor::suspicion() {
  const std::lock_guard lock(roll_mutex_);
  return suspicion_;
}

void HealthMonitor::run() {
  pthread_setname_np(pthread_self(), "tandem-health");
  std::unique_lock lock(mutex_);
  Clock::time_point last = Clock::now();
  bool said_farewell = false;
  for (int64_t tick = 0; !failed_; ++tick) {
    // Time in which this whole process was stopped is nobody's silence.
    const Seconds most = std::max(control_.stall_timeout() / 4, 2 * kTick);
    const Seconds passed = std::min<Seconds>(Clock::now() - last, std::min(most, Seconds(1)));
    last = Clock::now();
    try {
      const Phase told = own_.phase;
      observe(passed);
      if (leaving_ && !said_farewell) {
        tell({Note::Kind::kFarewell, own_, last_words_});
        said_farewell = true;
      } else if (!leaving_ && (tick % kTicksPerBeat == 0 || own_.phase != told)) {
        tell({Note::Kind::kBeat, own_});
      }
      read_notes();
      // Only then is no note left unread, to turn up in a later engine.
      if (said_farewell && diagnosis_.all_left()) return control_.flush(Channel::kHealth);
      judge();
    } catch (const std::exception& error) {
      declare(std::current_exception(), error.what());
    }
    rest(lock);
  }
}

void HealthMonitor::rest(std::unique_lock<std::mutex>& lock) {
  const auto set_resting = [this](std::optional<Clock::time_point> since) {
    const std::lock_guard roll_lock(roll_mutex_);
    notice_freeze();
    resting_since_ = since;
  };
  set_resting(Clock::now());
  wake_.wait_for(lock, leaving_ ? kFarewellTick : kTick);
  set_resting(std::nullopt);
}

/// A rest lasts this long only if the whole process was stopped.
void HealthMonitor::notice_freeze() {
  if (resting_since_ && Clock::now() - *resting_since_ > kMissedBeats) thawed_ = Clock::now();
}

/// mpirun wakes a frozen rank in order to end it, by when those that accused it have left.
bool HealthMonitor::just_thawed() {
  const std::lock_guard lock(roll_mutex_);
  notice_freeze();
  return thawed_ && Clock::now() - *thawed_ < kFollowOut;
}

void HealthMonitor::observe(Seconds passed) {
  // First, as an excuse ends with a sign of life.
  allowance_ = control_.stall_timeout() + Seconds(tracker_.excuse());
  const auto changed = [](uint64_t& last, uint64_t now) { return std::exchange(last, now) != now; };
  const std::optional<DeviceProgress> device = tracker_.device_progress();
  const bool marked = device && changed(mark_count_, device->marks);
  const bool progressed = changed(progress_count_, tracker_.progress_count()) || marked;
  const bool polled = changed(poll_count_, tracker_.poll_count());
  own_.phase = tracker_.phase();
  own_.awaited = tracker_.awaited();
  own_.since_progress = progressed ? Seconds::zero() : own_.since_progress + passed;
  since_poll_ = progressed || polled ? Seconds::zero() : since_poll_ + passed;
  own_.gpu.reset();
  if (device && own_.phase == Phase::kServing) {
    observe_gpu(*device, marked, passed);
  } else if (own_.phase == Phase::kServing) {
    if (own_.awaited.kind == Awaited::Kind::kNothing) own_.computing += passed;
    if (own_.awaited.kind == Awaited::Kind::kRank) own_.waiting_for_ranks += passed;
  }
  if (!peers_last_words_.empty()) since_last_words_ += passed;

  diagnosis_.pass(passed);
  diagnosis_.heard(control_.rank(), own_);
  for (int peer = 0; peer < control_.size(); ++peer) {
    if (tracker_.take_heard(peer)) diagnosis_.heard(peer);
  }
  const std::lock_guard lock(roll_mutex_);
  roll_ = diagnosis_;
  roll_time_ = Clock::now();
}

/// The thread only queues a step and polls, so it is the GPU that computes or waits.
void HealthMonitor::observe_gpu(const DeviceProgress& device, bool marked, Seconds passed) {
  own_.gpu = device.activity;
  own_.since_mark =
      marked || device.activity == Activity::kIdle ? Seconds::zero() : own_.since_mark + passed;
  if (device.activity == Activity::kComputing) own_.computing += passed;
  if (device.activity == Activity::kCollective) own_.waiting_for_ranks += passed;
  if (device.peer >= 0) {
    own_.awaited = Awaited::stage(device.peer);
    own_.since_progress = own_.since_mark;
  }
}

void HealthMonitor::read_notes() {
  while (control_.size() > 1 && !failed_) {
    const std::optional<RankMessage> message = control_.poll(Channel::kHealth);
    if (!message) return;
    Note note;
    WireReader wire(message->bytes);
    Note::carry(wire, note);
    diagnosis_.heard(message->from, note.condition);
    if (note.kind == Note::Kind::kFarewell) {
      diagnosis_.left(message->from);
      if (peers_last_words_.empty()) peers_last_words_ = note.text;
    } else if (note.kind == Note::Kind::kFault && control_.rank() == 0) {
      declare(std::make_exception_ptr(Error(ErrorKind::kRank, note.text)), note.text);
    } else if (note.kind == Note::Kind::kFault) {
      declare(std::make_exception_ptr(RelayedFault(note.text)), "");
    }
  }
}

void HealthMonitor::judge() {
  // A launch blocks once the GPU's queue is full, which is no fault of a rank that waits.
  if (!leaving_ && since_poll_ >= allowance_ && !own_.gpu_waits()) {
    fail(control_.size() > 1 ? ErrorKind::kRank : ErrorKind::kSystem,
         "{} is stuck: it has made no progress for {:.0f} s while {}; check its {}, or raise "
         "--stall-timeout if it is only slow",
         control_.describe(control_.rank()), since_poll_.count(), activity_of(own_),
         own_.phase == Phase::kServing ? "device and memory" : "storage, memory and device");
  }
  if (const std::optional<std::string> hung = diagnosis_.hung_gpu()) {
    throw Error(control_.size() > 1 ? ErrorKind::kRank : ErrorKind::kDevice, *hung);
  }
  for (const int rank : control_.dead_ranks()) diagnosis_.died(rank);
  std::optional<std::string> fault =
      diagnosis_.silence(control_.stall_timeout() + (just_thawed() ? kFollowOut : Seconds()));
  if (!fault && !leaving_) fault = diagnosis_.deadlock(nccl_remedy_);
  if (!fault) fault = diagnosis_.hung_collective(nccl_remedy_);
  if (!fault && !leaving_ && since_last_words_ >= kFollowOut) fault = peers_last_words_;
  if (fault) throw Error(ErrorKind::kRank, *fault);
  if (const std::optional<std::string> warning = diagnosis_.straggler()) {
    reporter_.log(LogLevel::kWarning, "{}", *warning);
  }
  // All the others watch only rank 0, so one of them speaks for all.
  if (control_.rank() <= 1) warn_of_silence();
}

void HealthMonitor::warn_of_silence() {
  const std::optional<std::string> silent = diagnosis_.silence(kSuspectSilence);
  std::unique_lock lock(roll_mutex_);
  if (std::exchange(suspicion_, silent).has_value() == silent.has_value()) return;
  lock.unlock();
  if (!silent) return reporter_.log(LogLevel::kInfo, "the silent rank answers again");
  reporter_.log(LogLevel::kWarning, "{}; the job ends if that lasts {:g} s", *silent,
                control_.stall_timeout().count());
}

void HealthMonitor::tell(const Note& note) {
  std::string bytes;
  WireWriter wire(bytes);
  Note::carry(wire, note);
  for (int peer = 0; peer < control_.size(); ++peer) {
    if (diagnosis_.watches(peer)) control_.post(peer, Channel::kHealth, bytes);
  }
}

void HealthMonitor::declare(const std::exception_ptr& fault, const std::string& for_others) {
  if (std::exchange(failed_, true)) return;
  try {
    if (!for_others.empty()) tell({Note::Kind::kFault, own_, for_others});
  } catch (const Error&) {
    // The others will find this rank silent.
  }
  control_.give_up(fault);
  const std::lock_guard lock(handlers_mutex_);
  try {
    std::rethrow_exception(fault);
  } catch (const Error& error) {
    for (const FaultHandler& handle : handlers_) handle(fault, error);
  } catch (const std::exception& other) {
    for (const FaultHandler& handle : handlers_) handle(fault, {ErrorKind::kSystem, other.what()});
  }
}

}  // namespace tandem
