#pragma once

// Constrained output, on XGrammar.

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tandem::grammar {

/// The bytes of each of a model's token ids. No grammar yields one that has none.
struct Tokens {
  std::string bytes;
  std::vector<uint32_t> ends;  // in `bytes`
  /// Allowed wherever the grammar may end. They have no bytes.
  std::vector<int32_t> stop_ids;

  void add(std::string_view token) { ends.push_back(bytes.append(token).size()); }
};

/// Never changes, and any number of matchers may share it.
struct Grammar;
size_t memory_bytes(const Grammar& grammar);

/// Any thread may call.
class Compiler {
 public:
  explicit Compiler(Tokens tokens) : tokens_(std::move(tokens)) {}

  /// `source` is from `source_of`. Takes up to seconds, unless `abandoned` is set meanwhile.
  std::shared_ptr<const Grammar> compile(const std::string& source,
                                         const std::atomic<bool>& abandoned);
  /// With no limits, in this process.
  std::shared_ptr<const Grammar> compile_here(const std::string& source);

  struct Vocabulary;

 private:
  const std::shared_ptr<const Vocabulary>& vocabulary();

  Tokens tokens_;
  std::once_flag sorted_;
  std::shared_ptr<const Vocabulary> vocabulary_;
};

/// Where one answer stands in its grammar.
class Matcher {
 public:
  explicit Matcher(std::shared_ptr<const Grammar> grammar);
  Matcher(Matcher&& other) noexcept;
  ~Matcher();

  /// False, with nothing changed, if the grammar does not allow it.
  bool accept(int32_t token);
  /// Writes the mask for the next token, and one for after each draft. Those after a draft that is
  /// not allowed are left as they are, as no token is taken from them. False at a dead end.
  bool fill(std::span<const int32_t> drafts, std::span<uint32_t> masks);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tandem::grammar
