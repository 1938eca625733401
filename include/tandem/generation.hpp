#pragma once

#include <cstddef>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <vector>

#include "tandem/events.hpp"
#include "tandem/export.hpp"

namespace tandem {

class TokenChannel;

/// An answer being generated: a range of Tokens, to be read once. Tokens queue up until they are
/// read, so a slow reader delays nobody. Destroying it cancels the request.
class TANDEM_API Generation {
 public:
  class Iterator {
   public:
    using value_type = Token;
    using difference_type = std::ptrdiff_t;

    explicit Iterator(Generation& source) : source_(&source), token_(source.next()) {}

    const Token& operator*() const { return *token_; }
    const Token* operator->() const { return &*token_; }
    Iterator& operator++() {
      token_ = source_->next();
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return !token_; }

   private:
    Generation* source_;
    std::optional<Token> token_;
  };

  Generation(Generation&& other) noexcept;
  Generation& operator=(Generation&& other) noexcept;
  ~Generation();

  const std::vector<TokenId>& prompt_token_ids() const { return prompt_token_ids_; }

  /// Waits for the next token. Nothing, after the last one or once cancelled. Throws Error, after
  /// the tokens that preceded the fault, if the request or the engine has failed.
  std::optional<Token> next();
  /// May be called from any thread, and wakes a waiting `next`.
  void cancel();

  /// Whether `next` would return or throw without waiting.
  bool ready() const;
  /// For event loops: `wake` is called when a token or an error arrives, and at once if one is
  /// waiting. It runs on the engine's thread, so it should only signal the reader, and it must not
  /// use this Generation. It is never called after `cancel` or the destructor has returned.
  void on_ready(std::function<void()> wake);

  /// How much of the prompt came from the prefix cache. Known once a token has arrived.
  int cached_tokens() const;
  /// From the end of its wait in the queue to its first token. Known once a token has arrived.
  double prefill_seconds() const;
  /// Under `Request::prompt_logprobs`, each of the prompt's tokens but the first, with no text.
  /// Known once a token has arrived.
  std::vector<Token> prompt_logprobs() const;

  Iterator begin() { return Iterator(*this); }
  static std::default_sentinel_t end() { return {}; }

 private:
  friend class Engine;
  Generation(std::shared_ptr<TokenChannel> channel, std::vector<TokenId> prompt_token_ids);

  std::shared_ptr<TokenChannel> channel_;
  std::vector<TokenId> prompt_token_ids_;
};

}  // namespace tandem
