#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "server/protocol/metrics.hpp"
#include "server/protocol/response_writer.hpp"
#include "tandem/engine.hpp"
#include "util/poll.hpp"

namespace tandem::server {

/// For a prompt that may exceed the context. Refuses one of over a million tokens that does.
Prompt tokenize_whole(const Engine& engine, const Request& request);

/// A request that the engine is answering. It never waits: its owner calls
/// `advance` when woken. Destroying it cancels whatever is unfinished. One thread at a time.
class Completion {
 public:
  /// Tokenises and submits every choice, or throws and leaves none running. `place` is the
  /// request's place in the queue, and is held until the end.
  Completion(Engine& engine, const CompletionRequest& request, const Dialect& dialect,
             std::string model, Metrics& metrics, Clock::time_point arrived,
             std::shared_ptr<void> place);
  ~Completion();
  Completion(const Completion&) = delete;
  Completion& operator=(const Completion&) = delete;

  bool streams() const { return options_.stream; }
  /// Whether the engine may yet refuse it, until its first token, as its grammar is to be compiled.
  bool constrained() const { return constrained_; }
  const Usage& usage() const { return usage_; }
  bool done() const { return open_choices_ == 0; }

  /// As Generation::on_ready, for all choices.
  void on_ready(const std::function<void()>& wake);
  /// Takes tokens that are ready, and, if streaming, appends their events. Returns true if it left
  /// some for another call, so as not to hold the thread. Throws the engine's errors.
  bool advance(Events& events);
  /// Ends the open choices now, with the finish reason "abort".
  void abort(Events& events);
  /// Ends the stream, after `advance` has thrown.
  void report(const ApiError& error, Events& events) { writer_->fail(error, usage_, events); }
  /// The response, once done, if not streaming.
  std::string body();

 private:
  struct Choice {
    Generation generation;
    ReplyParser parser;
    Passage unsent;
    bool counts_prompt = false;  // usage counts a prompt once, whatever n is
    bool open = true;
    int calls = 0;  // that the model has begun
    Metrics::Timeline timeline;
  };

  void open_stream(Events& events);
  void take(Choice& choice, Token token, Events& events);
  void settle(Choice& choice, std::optional<Ending> ending, Events& events);
  void close(Choice& choice, Ending ending);

  Engine& engine_;
  Metrics& metrics_;
  ResponseOptions options_;
  std::unique_ptr<ResponseWriter> writer_;
  std::shared_ptr<void> place_;
  int min_tokens_;
  bool include_stop_;
  bool constrained_;
  std::vector<Choice> choices_;
  size_t open_choices_ = 0;
  bool opened_ = false;
  Usage usage_;
};

}  // namespace tandem::server
