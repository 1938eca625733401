#include "engine/token_channel.hpp"

#include "tandem/generation.hpp"

namespace tandem {

void TokenChannel::send(Token token) {
  const std::lock_guard lock(mutex_);
  closed_ = token.finish_reason.has_value();
  tokens_.push_back(std::move(token));
  changed_.notify_all();
}

void TokenChannel::fail(std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  error_ = std::move(error);
  changed_.notify_all();
}

std::optional<Token> TokenChannel::receive() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !tokens_.empty() || closed_ || cancelled_; });
  if (cancelled_) return std::nullopt;
  if (tokens_.empty()) {
    if (error_) std::rethrow_exception(error_);
    return std::nullopt;
  }
  Token token = std::move(tokens_.front());
  tokens_.pop_front();
  return token;
}

void TokenChannel::cancel() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  changed_.notify_all();
}

Generation::Generation(std::shared_ptr<TokenChannel> channel, std::vector<TokenId> prompt_token_ids)
    : channel_(std::move(channel)), prompt_token_ids_(std::move(prompt_token_ids)) {}

Generation::Generation(Generation&& other) noexcept = default;

Generation& Generation::operator=(Generation&& other) noexcept {
  if (this == &other) return *this;
  cancel();
  channel_ = std::move(other.channel_);
  prompt_token_ids_ = std::move(other.prompt_token_ids_);
  return *this;
}

Generation::~Generation() { cancel(); }

std::optional<Token> Generation::next() { return channel_ ? channel_->receive() : std::nullopt; }

void Generation::cancel() {
  if (channel_) channel_->cancel();
}

}  // namespace tandem
