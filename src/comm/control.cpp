#include "comm/control.hpp"

#include <algorithm>
#include <cstring>
#include <new>

#include <map>
#include <sstream>
#include "core/error.hpp"
#include "util/process.hpp"

namespace tandem {
namespace {

/// The next plan follows a step at once; an idle engine or a slow load should cost no CPU.
constexpr Seconds kUnhurried{0.002};
/// MPI cannot wake a sleeper, and in a virtual machine each look may cost 0.1 ms.
constexpr Seconds kDozeAfter{1};
constexpr Seconds kDoze{0.03};
/// Within a step a rank has nothing better to do than to notice its peer's message at once.
constexpr Seconds kStepSpin{0.1};
constexpr Seconds kLeastGreeting{2};
/// A broadcast's length and first bytes travel together.
constexpr size_t kFirstPartBytes = 32768;

std::span<std::byte> bytes_of(std::string& text) { return std::as_writable_bytes(std::span(text)); }

/// Empty on success; otherwise the ErrorKind in one byte, then the message.
std::string outcome_of(const std::function<void()>& work) {
  try {
    work();
    return {};
  } catch (const Error& error) {
    return static_cast<char>(error.kind()) + std::string(error.what());
  } catch (const std::bad_alloc&) {
    return static_cast<char>(ErrorKind::kSystem) + std::string("out of memory; add ranks or hosts");
  } catch (const std::exception& error) {
    return static_cast<char>(ErrorKind::kSystem) + std::string(error.what());
  }
}

}  // namespace

Control::Control(std::shared_ptr<Transport> transport, Seconds stall_timeout)
    : transport_(std::move(transport)),
      stall_timeout_(stall_timeout),
      step_deadline_(stall_timeout),
      rank_(transport_ ? transport_->rank() : 0),
      hosts_(transport_ ? transport_->size() : 1) {
  hosts_ = all_gather(host_name(), {kUnhurried, std::max(stall_timeout, kLeastGreeting)});
}

int Control::local_rank(int rank) const {
  return static_cast<int>(std::count(hosts_.begin(), hosts_.begin() + rank, hosts_[rank]));
}

std::string Control::describe(int rank) const {
  if (hosts_[rank].empty()) return fmt::format("rank {}", rank);
  return fmt::format("rank {} on {}", rank, hosts_[rank]);
}

void Control::broadcast(std::string& message) {
  if (size() == 1) return;
  uint64_t length = message.size();
  constexpr size_t kHead = kFirstPartBytes - sizeof length;
  std::byte first[kFirstPartBytes];
  if (rank_ == 0) {
    const size_t head = std::min(length, kHead);
    std::memcpy(first, &length, sizeof length);
    std::memcpy(first + sizeof length, message.data(), head);
    std::vector<Outgoing> sends;
    for (int peer = 1; peer < size(); ++peer) {
      sends.push_back({peer, std::span(first, sizeof length + head)});
      if (length > head) sends.push_back({peer, bytes_of(message).subspan(head)});
    }
    return exchange(sends, {});
  }
  transfer({}, {{Incoming{0, first}}}, {kUnhurried});
  std::memcpy(&length, first, sizeof length);
  message.resize(length);
  std::memcpy(message.data(), first + sizeof length, std::min(length, kHead));
  if (length > kHead) exchange({}, {{Incoming{0, bytes_of(message).subspan(kHead)}}});
}

std::vector<std::string> Control::all_gather(const std::string& mine) {
  return all_gather(mine, {kUnhurried});
}

std::vector<std::string> Control::all_gather(const std::string& mine, const Patience& patience) {
  const auto swap_with_all = [&](auto& values, auto as_bytes) {
    std::vector<Outgoing> sends;
    std::vector<Incoming> receives;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank_) continue;
      sends.push_back({peer, as_bytes(values[rank_])});
      receives.push_back({peer, as_bytes(values[peer])});
    }
    transfer(sends, receives, patience);
  };
  std::vector<uint64_t> lengths(size(), mine.size());
  swap_with_all(lengths, [](uint64_t& n) { return std::as_writable_bytes(std::span(&n, 1)); });
  std::vector<std::string> all(size(), mine);
  for (int peer = 0; peer < size(); ++peer) all[peer].resize(lengths[peer]);
  swap_with_all(all, bytes_of);
  return all;
}

void Control::together(const std::function<void()>& work) {
  const std::vector<std::string> outcomes = all_gather(outcome_of(work));
  const auto failed = std::ranges::find_if(outcomes, [](const auto& one) { return !one.empty(); });
  if (failed == outcomes.end()) return;
  const auto kind = static_cast<ErrorKind>(failed->front());
  const std::string message = failed->substr(1);
  if (std::ranges::count(outcomes, *failed) == size()) throw Error(kind, message);
  fail(kind, "{}: {}", describe(static_cast<int>(failed - outcomes.begin())), message);
}

void Control::exchange(std::span<const Outgoing> sends, std::span<const Incoming> receives) {
  transfer(sends, receives, {kStepSpin, step_deadline_});
}

void Control::finish(Ticket ticket) { await(ticket, {kStepSpin, step_deadline_}); }

void Control::hand_over(std::span<const Outgoing> sends, std::span<const Incoming> receives) {
  transfer(sends, receives, {.spin = kStepSpin, .kind = Awaited::Kind::kStage});
}

void Control::flush(Channel channel) {
  if (transport_) wait(Awaited::work(), [&] { return transport_->flushed(channel); });
}

void Control::wait(Awaited awaited, const std::function<bool()>& ready) {
  const auto waiting = progress_.waiting(awaited);
  const auto checked = [&] {
    progress_.polled();
    check();
    return ready();
  };
  const bool idle = awaited.kind == Awaited::Kind::kWork;
  if (idle ? poll_until(checked, kUnhurried, kDozeAfter) : poll_until(checked, kStepSpin)) return;
  while (!checked()) std::this_thread::sleep_for(kDoze);
}

void Control::give_up(const std::exception_ptr& fault) {
  std::call_once(first_fault_, [&] {
    fault_ = fault;
    given_up_ = true;
    const std::lock_guard lock(acts_mutex_);
    for (const auto& act : acts_) act();
  });
}

std::shared_ptr<void> Control::on_giving_up(std::function<void()> act) {
  const std::lock_guard lock(acts_mutex_);
  return {nullptr, [this, entry = acts_.insert(acts_.end(), std::move(act))](void*) {
            const std::lock_guard erasing(acts_mutex_);
            acts_.erase(entry);
          }};
}

void Control::check() const {
  if (given_up_) std::rethrow_exception(fault_);
}

void Control::transfer(std::span<const Outgoing> sends, std::span<const Incoming> receives,
                       const Patience& patience) {
  if (!sends.empty() || !receives.empty()) await(begin(sends, receives), patience);
}

void Control::await(Ticket ticket, Patience patience) {
  patience.given_up = &given_up_;
  patience.tracker = &progress_;
  if (const std::optional<int> silent = transport_->finish(ticket, patience)) {
    check();
    fail(ErrorKind::kRank,
         "{} has not answered {} for {:g} s; check that host and its link, or raise "
         "--stall-timeout if it is only slow",
         describe(*silent), describe(rank_), patience.deadline.count());
  }
}

void require_agreement(Control& control, const std::vector<Setting>& settings,
                       std::string_view remedy) {
  // As text, which reads the same in every build.
  std::string lines;
  for (const Setting& setting : settings) lines += setting.name + '\n' + setting.value + '\n';
  const std::vector<std::string> all = control.all_gather(lines);

  std::map<std::string, std::pair<std::string, int>> first_seen;
  for (int rank = 0; rank < control.size(); ++rank) {
    std::istringstream theirs(all[rank]);
    for (Setting one; std::getline(theirs, one.name) && std::getline(theirs, one.value);) {
      const auto& [value, holder] = first_seen.try_emplace(one.name, one.value, rank).first->second;
      if (value == one.value) continue;
      refuse("{} is \"{}\" on {} but \"{}\" on {}; {}", one.name, value, control.describe(holder),
             one.value, control.describe(rank), remedy);
    }
  }
}

}  // namespace tandem
