#pragma once

#include <atomic>
#include <future>
#include <list>
#include <map>
#include <optional>

#include "engine/messages.hpp"
#include "util/poll.hpp"

namespace tandem {

/// A replica's constrained requests: their grammars, compiled on other threads and cached, and
/// where each answer stands. Whatever goes wrong with one becomes its Ending::kFailed event.
class Constraints {
 public:
  explicit Constraints(grammar::Tokens tokens);
  ~Constraints() { abandoned_ = true; }

  /// Holds a request until its grammar is compiled.
  void add(Submit command) { held_.push_back(std::move(command)); }
  int held() const { return static_cast<int>(held_.size()); }
  /// Those that can now be scheduled.
  std::vector<Submit> release(std::vector<SequenceEvent>& events);
  void forget(RequestId id);

  /// Takes a step's tokens, and replaces the event of any that its grammar rejects.
  void follow(std::vector<SequenceEvent>& events);
  SampleCommand masks(const std::vector<MaskedRows>& rows, std::vector<SequenceEvent>& events);

 private:
  using Compiled = std::shared_ptr<const grammar::Grammar>;
  struct Cached {
    std::string source;
    Compiled grammar;
    size_t bytes;
  };
  struct Answer {
    grammar::Matcher matcher;
    Seconds allowance;  // of time for its masks
  };

  Compiled find_cached(const std::string& source);
  void cache(const std::string& source, const Compiled& grammar);

  int64_t mask_words_;
  grammar::Compiler compiler_;
  std::list<Submit> held_;
  std::list<Cached> cache_;  // the latest used first
  size_t cached_bytes_ = 0;
  std::map<RequestId, Answer> answers_;
  std::atomic<bool> abandoned_ = false;
  std::map<std::string, std::future<Compiled>> compiling_;  // last, as it waits for its threads
};

}  // namespace tandem
