#include "engine/constraints.hpp"

#include <ctime>

#include "core/error.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

constexpr size_t kCompilesAtOnce = 4;
constexpr size_t kMostCachedGrammars = 256;
constexpr size_t kMostCachedBytes = 256 * kMiB;
// Masks hold up every request's step, and those of an ambiguous grammar can grow slower without
// end. An answer may save up so much time for them, and earns some more with each.
constexpr Seconds kMaskAllowance{2};
constexpr Seconds kAllowancePerMask{0.05};

/// Which a busy machine does not stretch.
Seconds thread_cpu_time() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

SequenceEvent failure(RequestId id, const std::exception& error) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  return {.id = id,
          .ending = Ending::kFailed,
          .error_kind = ours != nullptr ? ours->kind() : ErrorKind::kInput,
          .error = error.what()};
}

}  // namespace

Constraints::Constraints(grammar::Tokens tokens)
    : mask_words_(mask_words(std::ssize(tokens.ends))), compiler_(std::move(tokens)) {}

Constraints::Compiled Constraints::find_cached(const std::string& source) {
  const auto found = std::ranges::find(cache_, source, &Cached::source);
  if (found == cache_.end()) return nullptr;
  cache_.splice(cache_.begin(), cache_, found);
  return found->grammar;
}

void Constraints::cache(const std::string& source, const Compiled& grammar) {
  cached_bytes_ +=
      cache_.emplace_front(Cached{source, grammar, source.size() + memory_bytes(*grammar)}).bytes;
  while (cache_.size() > kMostCachedGrammars ||
         (cache_.size() > 1 && cached_bytes_ > kMostCachedBytes)) {
    cached_bytes_ -= cache_.back().bytes;
    cache_.pop_back();
  }
}

std::vector<Submit> Constraints::release(std::vector<SequenceEvent>& events) {
  // One at a time, so that none leaves the cache before its requests have it.
  const auto done = std::ranges::find_if(compiling_, [](const auto& job) {
    return job.second.wait_for(Seconds::zero()) == std::future_status::ready;
  });
  if (done != compiling_.end()) {
    auto job = compiling_.extract(done);
    try {
      cache(job.key(), job.mapped().get());
    } catch (const std::exception& error) {
      held_.remove_if([&](const Submit& command) {
        if (command.grammar == job.key()) events.push_back(failure(command.submission.id, error));
        return command.grammar == job.key();
      });
    }
  }
  std::vector<Submit> ready;
  held_.remove_if([&](Submit& command) {
    const std::string& source = command.grammar;
    if (compiling_.contains(source)) return false;
    if (const Compiled grammar = find_cached(source)) {
      answers_.emplace(command.submission.id, Answer{grammar::Matcher(grammar), kMaskAllowance});
      ready.push_back(std::move(command));
      return true;
    }
    if (compiling_.size() < kCompilesAtOnce) {
      compiling_[source] = std::async(
          std::launch::async, [this, source] { return compiler_.compile(source, abandoned_); });
    }
    return false;
  });
  return ready;
}

void Constraints::forget(RequestId id) {
  answers_.erase(id);
  held_.remove_if([&](const Submit& command) { return command.submission.id == id; });
}

void Constraints::follow(std::vector<SequenceEvent>& events) {
  for (SequenceEvent& event : events) {
    const auto answer = answers_.find(event.id);
    if (answer == answers_.end()) continue;
    try {
      if (event.token && !event.scored && !answer->second.matcher.accept(event.token->id)) {
        fail(ErrorKind::kModel, "the grammar rejects a token that its mask allowed; simplify it");
      }
    } catch (const std::exception& error) {
      event = failure(event.id, error);
    }
    if (event.ending) answers_.erase(answer);
  }
}

SampleCommand Constraints::masks(const std::vector<MaskedRows>& rows,
                                 std::vector<SequenceEvent>& events) {
  SampleCommand command;
  for (const auto& [id, drafts] : rows) {
    const size_t count = 1 + drafts.size();
    command.masks.resize(command.masks.size() + count * mask_words_, ~0U);
    const auto found = answers_.find(id);
    if (found == answers_.end()) continue;  // it has ended since the step was planned
    Answer& answer = found->second;
    try {
      const Seconds began = thread_cpu_time();
      if (!answer.matcher.fill(drafts, std::span(command.masks).last(count * mask_words_))) {
        refuse("the grammar allows no token after this answer's start; make each rule able to end");
      }
      answer.allowance = std::min(answer.allowance + count * kAllowancePerMask, kMaskAllowance) -
                         (thread_cpu_time() - began);
      if (answer.allowance < Seconds::zero()) {
        refuse("the grammar takes over {} ms for each token; make it less ambiguous",
               kAllowancePerMask.count() * 1000);
      }
    } catch (const std::exception& error) {
      events.push_back(failure(id, error));
      answers_.erase(found);
    }
  }
  return command;
}

}  // namespace tandem
