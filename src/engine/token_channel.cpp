#include "engine/token_channel.hpp"

#include "tandem/generation.hpp"

namespace tandem {

void TokenChannel::send(Token token) {
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  closed_ = token.finish_reason.has_value();
  tokens_.push_back(std::move(token));
  notify();
}

void TokenChannel::add_prompt_logprob(Token token) {
  const std::lock_guard lock(mutex_);
  prompt_logprobs_.push_back(std::move(token));
}

std::vector<Token> TokenChannel::prompt_logprobs() {
  const std::lock_guard lock(mutex_);
  return prompt_logprobs_;
}

void TokenChannel::fail(std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  closed_ = true;
  error_ = std::move(error);
  notify();
}

/// Under the lock, so that `wake_` cannot be running once `cancel` has returned.
void TokenChannel::notify() {
  changed_.notify_all();
  if (wake_ && !cancelled_) wake_();
}

bool TokenChannel::ready() {
  const std::lock_guard lock(mutex_);
  return has_news();
}

void TokenChannel::on_ready(std::function<void()> wake) {
  const std::lock_guard lock(mutex_);
  std::swap(wake_, wake);
  if (has_news()) notify();
}

std::optional<Token> TokenChannel::receive() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return has_news(); });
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
  std::function<void()> wake;  // destroyed on the reader's thread, and outside the lock
  const std::lock_guard lock(mutex_);
  std::swap(wake_, wake);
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

bool Generation::ready() const { return !channel_ || channel_->ready(); }

void Generation::on_ready(std::function<void()> wake) {
  if (channel_) channel_->on_ready(std::move(wake));
}

int Generation::cached_tokens() const { return channel_ ? channel_->cached_tokens() : 0; }

double Generation::prefill_seconds() const { return channel_ ? channel_->prefill_seconds() : 0; }

std::vector<Token> Generation::prompt_logprobs() const {
  return channel_ ? channel_->prompt_logprobs() : std::vector<Token>();
}

void Generation::cancel() {
  if (channel_) channel_->cancel();
}

}  // namespace tandem
