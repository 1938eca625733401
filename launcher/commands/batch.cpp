#include <sys/eventfd.h>

#include <deque>

#include "checkpoint/fingerprint.hpp"
#include "core/error.hpp"
#include "launcher/commands/batch_input.hpp"
#include "launcher/commands/batch_output.hpp"
#include "launcher/invocation.hpp"
#include "launcher/job.hpp"

namespace tandem::cli {
namespace {

using server::BatchRequest;

/// Results that may wait for a slower line before them. Past this no new line is started.
constexpr size_t kMostHeldBytes = size_t{64} << 20;
constexpr int64_t kMostWarnings = 5;

/// Keeps the engine's queue filled from the input, and writes each result when its turn comes.
class BatchRun {
 public:
  BatchRun(server::Api& api, BatchInput& input, BatchOutput& output, Console& console,
           std::string fingerprint, int queue_length, std::optional<int64_t> total)
      : api_(api),
        input_(input),
        output_(output),
        console_(console),
        fingerprint_(std::move(fingerprint)),
        queue_length_(queue_length),
        total_(total),
        done_(input.popped()) {}

  /// Returns how many lines got an error.
  int64_t run() {
    // A producer may wait for its answers before it writes more.
    input_.before_reading([this](int descriptor) {
      while (!attend(descriptor, kUntilWoken)) {
      }
    });
    while (input_.front() != nullptr || !unwritten_.empty()) {
      const bool starts = input_.front() != nullptr && has_room();
      if (starts) start_next();
      attend(-1, starts || open_.empty() ? 0 : kUntilWoken);
    }
    output_.kept_answer(input_);  // refuses an input that has ended early
    output_.finish();
    return failed_;
  }

 private:
  static constexpr int kUntilWoken = -1;

  bool has_room() const {
    return open_.empty() || (held_bytes_ < kMostHeldBytes &&
                             api_.engine().metrics().waiting_requests < queue_length_);
  }

  void start_next() {
    std::optional<std::string> kept = output_.kept_answer(input_);
    const auto wake = [this] { eventfd_write(woken_.get(), 1); };
    BatchRequest& request =
        kept ? unwritten_.emplace_back(std::move(*kept))
             : unwritten_.emplace_back(api_, *input_.front(), fingerprint_, wake);
    input_.pop();
    request.done() ? count_done(request) : open_.push_back(&request);
  }

  /// Takes tokens and writes results. Returns whether `input` can be read.
  bool attend(int input, int timeout_ms) {
    pollfd awaited[] = {{.fd = woken_.get(), .events = POLLIN}, {.fd = input, .events = POLLIN}};
    poll(awaited, std::size(awaited), timeout_ms);
    if (eventfd_t wakes = 0; eventfd_read(woken_.get(), &wakes) == 0) advance_open();
    write_due();
    console_.progress(
        {"answering", static_cast<uint64_t>(done_), static_cast<uint64_t>(total_.value_or(0))},
        "requests");
    return awaited[1].revents != 0;
  }

  void advance_open() {
    std::erase_if(open_, [this](BatchRequest* request) {
      request->advance();
      if (request->done()) count_done(*request);
      return request->done();
    });
  }

  void count_done(const BatchRequest& request) {
    ++done_;
    held_bytes_ += request.result().size();
    if (request.complaint() && ++failed_ <= kMostWarnings) {
      console_.log(LogLevel::kWarning, input_.path() + ", " + *request.complaint());
    }
  }

  void write_due() {
    for (; !unwritten_.empty() && unwritten_.front().done(); unwritten_.pop_front()) {
      output_.write(unwritten_.front().result());
      held_bytes_ -= unwritten_.front().result().size();
    }
  }

  server::Api& api_;
  BatchInput& input_;
  BatchOutput& output_;
  Console& console_;
  const std::string fingerprint_;
  const int queue_length_;
  const std::optional<int64_t> total_;
  int64_t done_;
  int64_t failed_ = 0;
  size_t held_bytes_ = 0;
  const Descriptor woken_{eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};
  std::vector<BatchRequest*> open_;     // those of unwritten_ that the engine is answering
  std::deque<BatchRequest> unwritten_;  // in input order; last, so that it stops waking first
};

void check_form(BatchInput& input) {
  const server::BatchLine* first = input.front();
  if (first == nullptr) refuse("{} is empty; write a request on each line", input.path());
  if (first->text.starts_with('[') || first->text == "{") {
    refuse("{} is not JSON Lines; put each request on one line, as `jq -c '{}'` does", input.path(),
           first->text == "{" ? "." : ".[]");
  }
}

void answer_all(const Invocation& invocation, Engine& engine, BatchInput& input,
                std::optional<int64_t> total, BatchOutput& output, Console& console) {
  const std::string fingerprint =
      fingerprint_model(engine.info().folder, invocation.engine.load_format != LoadFormat::kDummy,
                        engine.info().quantized_on_load + invocation.engine.hf_overrides +
                            invocation.engine.tokenizer);
  output.begin(fingerprint, input);
  const int64_t kept = output.kept();
  if (kept > 0) console.log(LogLevel::kInfo, fmt::format("resuming after {} results", kept));
  std::vector<std::string> names = invocation.batch.model_names;
  if (names.empty()) names = {invocation.engine.model};
  server::Api api(engine, {.model_names = names, .parsers = invocation.parsers});

  const Clock::time_point began = Clock::now();
  const int64_t failed =
      BatchRun(api, input, output, console, fingerprint, invocation.engine.max_num_seqs, total)
          .run();
  const double seconds = Seconds(Clock::now() - began).count();
  const EngineMetrics totals = engine.metrics();
  console.log(
      LogLevel::kInfo,
      fmt::format("{} prompt tokens, {} of them cached; {} generated, at {:.1f} tok/s",
                  totals.prompt_tokens, totals.cached_prompt_tokens, totals.generated_tokens,
                  static_cast<double>(totals.generated_tokens) / seconds));
  if (failed == input.popped()) {
    refuse("every request failed, and its result says why; correct that, and add --resume");
  }
  if (failed > 0) {
    console.log(LogLevel::kWarning, fmt::format("{} of {} requests failed; their results say why",
                                                failed, input.popped() - kept));
  }
}

}  // namespace

void batch(const Invocation& invocation, Job& job) {
  const BatchOptions& options = invocation.batch;
  std::optional<BatchInput> input;
  std::optional<BatchOutput> output;
  std::optional<int64_t> total;
  job.on_leader([&] {
    if (options.input.empty()) refuse("no input was given; name a file of requests with -i");
    if (options.output == "-" && !job.output_is_checked()) {
      refuse(
          "this launcher would not report results that it fails to write; name a file with -o, or "
          "let tandem start the ranks");
    }
    input.emplace(options.input);
    check_form(*input);
    total = input->count();
    output.emplace(options.output, options.resume, *input);
  });

  std::exception_ptr unwritable;
  job.with_engine(invocation.engine, [&](Engine& engine) {
    try {
      answer_all(invocation, engine, *input, total, *output, job.console());
    } catch (const OutputError&) {
      unwritable = std::current_exception();  // thrown here, it would look like a rank's fault
    }
  });
  if (unwritable) std::rethrow_exception(unwritable);
}

}  // namespace tandem::cli
