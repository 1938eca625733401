#include "comm/health.hpp"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "base/error.hpp"
#include "base/wire.hpp"

namespace tandem {
namespace {

constexpr Seconds kTick{0.1};
constexpr int kTicksPerBeat = 2;
constexpr Seconds kMissedBeats{0.7};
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

struct Health::Note {
  enum class Kind : uint8_t { kBeat, kFarewell, kFault };

  Kind kind = Kind::kBeat;
  Condition condition;
  std::string text;

  static void carry(auto& wire, auto& note) {
    wire.values(note.kind, note.condition);
    wire.lists(note.text);
  }
};

Health::Health(Control& control, Reporter reporter, FaultHandler on_fault)
    : control_(control),
      reporter_(std::move(reporter)),
      on_fault_(std::move(on_fault)),
      vitals_(control.size()),
      diagnosis_(names_of(control), control.rank(), control.stall_timeout()),
      thread_(&Health::run, this) {
  control.rely_on_heartbeats();
}

Health::~Health() {
  {
    const std::lock_guard lock(mutex_);
    leaving_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Health::raise(const std::exception_ptr& fault) {
  const std::lock_guard lock(mutex_);
  declare(fault,
          fmt::format("{} failed: {}", control_.describe(control_.rank()), message_of(fault)));
}

void Health::leave_with(const std::exception_ptr& error) {
  const std::lock_guard lock(mutex_);
  last_words_ = fmt::format("{} failed: {}", control_.describe(control_.rank()), message_of(error));
}

std::optional<std::string> Health::roll_call() {
  const std::lock_guard lock(roll_mutex_);
  notice_freeze();
  // mpirun wakes a frozen rank in order to end it, by when those that accused it have left.
  if (!roll_ || (thawed_ && Clock::now() - *thawed_ < kFollowOut)) return std::nullopt;
  Diagnosis now = *roll_;
  const Seconds age = Clock::now() - roll_time_;
  if (age > kOldestRoll) return std::nullopt;
  now.pass(age);
  // In an old copy all peers look silent, so one of several must already have been late.
  const bool several = control_.rank() == 0 && control_.size() > 2;
  return now.silence(
      std::max(kMissedBeats, several ? age + (kTicksPerBeat + 1) * kTick : Seconds()));
}

void Health::run() {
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

void Health::rest(std::unique_lock<std::mutex>& lock) {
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
void Health::notice_freeze() {
  if (resting_since_ && Clock::now() - *resting_since_ > kMissedBeats) thawed_ = Clock::now();
}

void Health::observe(Seconds passed) {
  // First, as an excuse ends with a sign of life.
  allowance_ = control_.stall_timeout() + Seconds(vitals_.excuse());
  const auto changed = [](uint64_t& last, uint64_t now) { return std::exchange(last, now) != now; };
  const bool progressed = changed(progress_count_, vitals_.progress_count());
  const bool breathed = changed(breath_count_, vitals_.breath_count());
  own_.phase = vitals_.phase();
  own_.awaited = vitals_.awaited();
  own_.since_progress = progressed ? Seconds::zero() : own_.since_progress + passed;
  since_breath_ = progressed || breathed ? Seconds::zero() : since_breath_ + passed;
  if (own_.phase == Phase::kServing) {
    if (own_.awaited.kind == Awaited::Kind::kNothing) own_.computing += passed;
    if (own_.awaited.kind == Awaited::Kind::kRank) own_.waiting_for_ranks += passed;
  }
  if (!peers_last_words_.empty()) since_last_words_ += passed;

  diagnosis_.pass(passed);
  diagnosis_.heard(control_.rank(), own_);
  for (int peer = 0; peer < control_.size(); ++peer) {
    if (vitals_.take_heard(peer)) diagnosis_.heard(peer);
  }
  const std::lock_guard lock(roll_mutex_);
  roll_ = diagnosis_;
  roll_time_ = Clock::now();
}

void Health::read_notes() {
  while (control_.size() > 1 && !failed_) {
    const std::optional<Letter> letter = control_.poll(Channel::kHealth);
    if (!letter) return;
    Note note;
    WireReader wire(letter->bytes);
    Note::carry(wire, note);
    diagnosis_.heard(letter->from, note.condition);
    if (note.kind == Note::Kind::kFarewell) {
      diagnosis_.left(letter->from);
      if (peers_last_words_.empty()) peers_last_words_ = note.text;
    } else if (note.kind == Note::Kind::kFault && control_.rank() == 0) {
      declare(std::make_exception_ptr(Error(ErrorKind::kRank, note.text)), note.text);
    } else if (note.kind == Note::Kind::kFault) {
      declare(std::make_exception_ptr(RelayedFault(note.text)), "");
    }
  }
}

void Health::judge() {
  if (!leaving_ && since_breath_ >= allowance_) {
    fail(control_.size() > 1 ? ErrorKind::kRank : ErrorKind::kSystem,
         "{} is stuck: it has made no progress for {:.0f} s while {}; check its {}, or raise "
         "--stall-timeout if it is only slow",
         control_.describe(control_.rank()), since_breath_.count(), activity_of(own_),
         own_.phase == Phase::kServing ? "device and memory" : "storage, memory and device");
  }
  for (const int rank : control_.dead_ranks()) diagnosis_.died(rank);
  std::optional<std::string> fault = diagnosis_.silence(control_.stall_timeout());
  if (!fault && !leaving_) fault = diagnosis_.deadlock();
  if (!fault && !leaving_ && since_last_words_ >= kFollowOut) fault = peers_last_words_;
  if (fault) throw Error(ErrorKind::kRank, *fault);
  if (const std::optional<std::string> warning = diagnosis_.straggler()) {
    reporter_.log(LogLevel::kWarning, "{}", *warning);
  }
}

void Health::tell(const Note& note) {
  std::string bytes;
  WireWriter wire(bytes);
  Note::carry(wire, note);
  for (int peer = 0; peer < control_.size(); ++peer) {
    if (diagnosis_.watches(peer)) control_.post(peer, Channel::kHealth, bytes);
  }
}

void Health::declare(const std::exception_ptr& fault, const std::string& for_others) {
  if (std::exchange(failed_, true)) return;
  try {
    if (!for_others.empty()) tell({Note::Kind::kFault, own_, for_others});
  } catch (const Error&) {
    // The others will find this rank silent.
  }
  control_.give_up(fault);
  try {
    std::rethrow_exception(fault);
  } catch (const Error& error) {
    on_fault_(fault, error);
  } catch (const std::exception& other) {
    on_fault_(fault, Error(ErrorKind::kSystem, other.what()));
  }
}

}  // namespace tandem
