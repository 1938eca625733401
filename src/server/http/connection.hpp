#pragma once

// For server.cpp alone: Asio and Beast are slow to compile, so one translation unit holds them.

#include <utility>  // Asio 1.74 uses std::exchange without it

#include <atomic>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "server/http/body_budget.hpp"
#include "server/http/request_log.hpp"
#include "server/http/server.hpp"
#include "server/protocol/api_error.hpp"

namespace tandem::server {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using ErrorCode = boost::system::error_code;
using Executor = asio::io_context::executor_type;
using Socket = asio::basic_stream_socket<asio::ip::tcp, Executor>;
using Timer = asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Executor>;

inline Clock::duration ticks(Seconds seconds) {
  return std::chrono::duration_cast<Clock::duration>(seconds);
}

/// One client's requests, in turn. All but `wake` runs on the server's thread.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  struct Shared {
    const Routes& routes;
    const ServerOptions& options;
    BodyBudget& budget;
    asio::thread_pool& workers;
    asio::thread_pool& large_worker;
    std::function<void(const std::shared_ptr<Connection>&)> on_closed;
  };

  Connection(Socket socket, const Shared& shared)
      : shared_(shared),
        executor_(socket.get_executor()),
        socket_(std::move(socket)),
        deadline_(executor_),
        inbox_(shared.options.max_body_bytes + kReadBytes) {}

  /// A `spare` one is beyond the limit, and answers only a probe.
  void start(bool spare) {
    ErrorCode ignored;
    socket_.set_option(asio::ip::tcp::no_delay(true), ignored);
    socket_.non_blocking(true, ignored);
    spare_ = spare;
    read_head();
  }

  /// Ends a spare one.
  void evict() {
    if (phase_ == Phase::kReading) refuse(no_connection_free());
    close();
  }

  /// Whether it has begun a request, and not yet sent all of the response.
  bool busy() const { return phase_ < Phase::kDraining && (share_ || phase_ != Phase::kReading); }

  /// Ends the open request, if any, and then the connection.
  void stop() {
    stopping_ = true;
    keep_alive_ = false;
    if (phase_ == Phase::kReading || phase_ == Phase::kDraining) return close();
    if (phase_ == Phase::kWorking) return respond(HttpResponse::from(shutdown_error(), request_));
    pump();
  }

  void close() {
    if (std::exchange(phase_, Phase::kClosed) == Phase::kClosed) return;
    log_ending(499, "the connection was closed before the answer ended");
    completion_.reset();
    stop_deadline();
    ErrorCode ignored;
    socket_.close(ignored);
    // Later, as a caller may still be using this object.
    asio::post(executor_, [self = shared_from_this()] { self->shared_.on_closed(self); });
  }

 private:
  enum class Phase {
    kReading,
    kWorking,     // a worker thread has the request
    kGenerating,  // completion_ has it
    kSending,     // the rest of the response is in the outbox
    kDraining,    // the response is sent; the client's leftovers are dropped until it closes
    kClosed,
  };

  static constexpr size_t kReadBytes = size_t{16} << 10;
  static constexpr size_t kPipelinedBytes = size_t{32} << 10;

  /// A handler that is dropped if the connection has by then left `phase_`, or this request.
  template <typename... Args>
  auto in_this_phase(void (Connection::*method)(Args...)) {
    return [self = shared_from_this(), method, phase = phase_, serial = serial_](Args... args) {
      if (self->phase_ != phase || self->serial_ != serial) return;
      try {
        (*self.*method)(args...);
      } catch (...) {
        self->close();
        throw;
      }
    };
  }

  ApiError no_connection_free() const {
    return {429, fmt::format("the server has {} connections open; try again later",
                             shared_.options.max_connections)};
  }

  /// Once for each request.
  void log_ending(int status, std::string cause) {
    if (!std::exchange(unlogged_, false)) return;
    if (completion_) usage_ = completion_->usage();
    shared_.options.on_request(record_of(request_, status, usage_, std::move(cause)));
  }

  void read_head() {
    phase_ = Phase::kReading;
    ++serial_;
    request_ = {};
    usage_ = {};
    keep_alive_ = false;
    parser_.emplace();
    parser_->header_limit(shared_.options.max_header_bytes);
    parser_->body_limit(shared_.options.max_body_bytes);
    start_deadline();
    http::async_read_header(socket_, inbox_, *parser_, in_this_phase(&Connection::on_head));
  }

  void on_head(ErrorCode error, size_t /*bytes*/) {
    const auto& head = parser_->get();
    const std::string target(head.target());
    request_ = {.id = request_id(std::string(head["x-request-id"])),
                .method = std::string(head.method_string()),
                .path = target.substr(0, target.find('?')),
                .authorization = std::string(head[http::field::authorization]),
                .api_key = std::string(head["x-api-key"]),
                .host = std::string(head[http::field::host]),
                .origin = std::string(head[http::field::origin]),
                .requested_headers = std::string(head[http::field::access_control_request_headers]),
                .arrived = Clock::now()};
    if (error) return on_unreadable(error);
    chunks_ = head.version() >= 11;
    unlogged_ = true;
    if (spare_ && !request_.is_probe()) return refuse(no_connection_free());
    if (std::optional<HttpResponse> response = shared_.routes.answer_head(request_)) {
      keep_alive_ = parser_->is_done() && parser_->keep_alive() && !spare_;
      return respond(std::move(*response));
    }
    if (parser_->content_length().value_or(0) > shared_.options.max_body_bytes) {
      return on_unreadable(http::error::body_limit);
    }
    share_ = std::make_shared<BodyBudget::Share>(shared_.budget);
    if (!claim(parser_->content_length().value_or(0))) return;
    if (chunks_ && boost::beast::iequals(head[http::field::expect], "100-continue")) {
      send("HTTP/1.1 100 Continue\r\n\r\n");
    }
    // Beast reads only as much as the buffer has room for, which at first is 512 bytes.
    inbox_.reserve(kReadBytes);
    start_deadline();
    on_body({}, 0);
  }

  /// Refuses the request, if the budget has no room for so much of its body.
  bool claim(size_t bytes) {
    if (share_->grow_to(bytes)) return true;
    refuse({429, "the server holds as many bytes of requests as it may; try again later"});
    return false;
  }

  /// After each read, as a chunked body announces no length.
  void on_body(ErrorCode error, size_t /*bytes*/) {
    if (error) return on_unreadable(error);
    if (!claim(parser_->get().body().size())) return;
    if (!parser_->is_done()) {
      return http::async_read_some(socket_, inbox_, *parser_, in_this_phase(&Connection::on_body));
    }
    keep_alive_ = parser_->keep_alive();
    HttpRequest request = request_;
    request.body = std::move(parser_->get().body());
    request.arrived = Clock::now();
    if (!writing_) stop_deadline();
    hand_to_worker([&routes = shared_.routes, request = std::move(request)] {
      return routes.answer(request);
    });
    watch_for_close();
  }

  void on_unreadable(ErrorCode error) {
    const ServerOptions& options = shared_.options;
    if (error == http::error::body_limit) {
      refuse({413, fmt::format("the body is over {} bytes; send less", options.max_body_bytes)});
    } else if (error == http::error::header_limit) {
      refuse(
          {431, fmt::format("the headers are over {} bytes; send less", options.max_header_bytes)});
    } else if (error == http::error::end_of_stream || error == http::error::partial_message ||
               error.category() != make_error_code(http::error::bad_method).category()) {
      close();
    } else {
      refuse({400, fmt::format("the request is not valid HTTP: {}; use plain HTTP/1.1",
                               error.message())});
    }
  }

  void refuse(const ApiError& error) {
    keep_alive_ = false;
    unlogged_ = true;
    if (request_.id.empty()) request_ = {.id = request_id({}), .arrived = Clock::now()};
    respond(HttpResponse::from(error, request_));
  }

  void hand_to_worker(std::function<HttpResponse()> work) {
    phase_ = Phase::kWorking;
    asio::post(share_->large() ? shared_.large_worker : shared_.workers,
               [weak = weak_from_this(), executor = executor_, work = std::move(work),
                request = request_, share = share_] {
                 if (weak.expired()) return;
                 HttpResponse response;
                 try {
                   response = work();
                 } catch (const std::exception& error) {
                   response = HttpResponse::from(error, request);
                 }
                 asio::post(executor, [weak, response = std::move(response)]() mutable {
                   const std::shared_ptr<Connection> self = weak.lock();
                   if (self && self->phase_ == Phase::kWorking)
                     self->on_worked(std::move(response));
                 });
               });
  }

  void on_worked(HttpResponse response) {
    if (!response.completion) return respond(std::move(response));
    phase_ = Phase::kGenerating;
    completion_ = std::move(response.completion);
    stream_begun_ = false;
    if (completion_->streams() && !completion_->constrained()) begin_stream();
    completion_->on_ready([this] { wake(); });
  }

  void begin_stream() {
    stream_begun_ = true;
    keep_alive_ = keep_alive_ && chunks_;
    HttpResponse response{.content_type = "text/event-stream; charset=utf-8",
                          .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}}};
    if (chunks_) response.headers.emplace_back("Transfer-Encoding", "chunked");
    send(head_of(response));
  }

  /// Reads while the answer is being made, as only a read sees the client leave.
  void watch_for_close() {
    socket_.async_wait(Socket::wait_read,
                       [self = shared_from_this(), serial = serial_](ErrorCode error) {
                         if (self->serial_ != serial || self->phase_ >= Phase::kDraining) return;
                         auto& inbox = self->inbox_;
                         if (!error)
                           inbox.commit(self->socket_.read_some(inbox.prepare(kReadBytes), error));
                         const bool gone = error && error != asio::error::would_block;
                         if (gone) return self->close();
                         // What is pipelined behind this request lies outside the budget.
                         if (inbox.size() < kPipelinedBytes) self->watch_for_close();
                       });
  }

  /// From the engine's thread. A step's tokens for one connection make one wake-up.
  void wake() {
    if (woken_.exchange(true)) return;
    asio::post(executor_, [weak = weak_from_this()] {
      if (const std::shared_ptr<Connection> self = weak.lock()) {
        self->woken_ = false;
        self->pump();
      }
    });
  }

  void pump() {
    // While a client is slow, its tokens wait in the engine, where they are smallest.
    if (phase_ != Phase::kGenerating || writing_) return;
    completion_->streams() ? pump_stream() : pump_whole();
  }

  void pump_stream() {
    Events events;
    try {
      if (completion_->advance(events)) wake();
      if (stopping_ && !completion_->done()) {
        log_ending(503, shutdown_error().cause());
        completion_->abort(events);
      }
    } catch (const std::exception& error) {
      if (!stream_begun_ && events.empty()) return respond(HttpResponse::from(error, request_));
      const ApiError reported = ApiError::from(error);
      log_ending(reported.status(), reported.cause());
      completion_->report(reported, events);
    }
    const bool done = completion_->done();
    if (events.empty()) return;
    if (!stream_begun_) begin_stream();
    if (phase_ == Phase::kClosed) return;
    std::string text;
    for (const std::string& event : events) text += event;
    if (chunks_) text = fmt::format("{:x}\r\n{}\r\n{}", text.size(), text, done ? "0\r\n\r\n" : "");
    if (done) {
      log_ending(200, {});
      completion_.reset();
      phase_ = Phase::kSending;
    }
    send(text);
  }

  void pump_whole() {
    try {
      Events no_events;
      if (completion_->advance(no_events)) wake();
    } catch (const std::exception& error) {
      return respond(HttpResponse::from(error, request_));
    }
    if (completion_->done()) {
      usage_ = completion_->usage();
      // With log-probabilities the body may run to many megabytes.
      hand_to_worker([completion = std::shared_ptr(std::move(completion_))] {
        return HttpResponse{.body = completion->body()};
      });
    } else if (stopping_) {
      respond(HttpResponse::from(shutdown_error(), request_));
    }
  }

  std::string head_of(HttpResponse& response) const {
    shared_.routes.finish(request_, response);
    const std::string reason(http::obsolete_reason(http::int_to_status(response.status)));
    std::string head =
        fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\nConnection: {}\r\n", response.status,
                    reason, response.content_type, keep_alive_ ? "keep-alive" : "close");
    for (const auto& [name, value] : response.headers) {
      if (!value.empty()) head += fmt::format("{}: {}\r\n", name, value);
    }
    return head + "\r\n";
  }

  void respond(HttpResponse response) {
    phase_ = Phase::kSending;
    log_ending(response.status, std::move(response.cause));
    completion_.reset();
    // So that the client's next try may reach another replica.
    if (response.status == 503) keep_alive_ = false;
    response.headers.emplace_back("Content-Length", std::to_string(response.body.size()));
    outbox_ += head_of(response);
    if (request_.method == "HEAD") response.body.clear();
    send(response.body);
  }

  void send(const std::string& text) {
    outbox_ += text;
    if (!writing_) write();
  }

  void write() {
    for (ErrorCode error; sent_ < outbox_.size();) {
      sent_ += socket_.write_some(asio::buffer(outbox_) + sent_, error);
      if (error == asio::error::would_block) return write_when_able();
      if (error) return close();
    }
    std::string().swap(outbox_);
    sent_ = 0;
    if (phase_ != Phase::kSending) return;
    share_.reset();
    keep_alive_ ? read_head() : drain();
  }

  void write_when_able() {
    writing_ = true;
    start_deadline();
    socket_.async_wait(Socket::wait_write, [self = shared_from_this()](ErrorCode error) {
      if (error || self->phase_ == Phase::kClosed) return self->close();
      self->writing_ = false;
      if (self->phase_ != Phase::kReading) self->stop_deadline();
      self->write();
      self->pump();
    });
  }

  /// Closing with input unread would reset the connection, and the client could lose the response.
  void drain() {
    if (stopping_) return close();
    phase_ = Phase::kDraining;
    ErrorCode ignored;
    socket_.cancel(ignored);
    socket_.shutdown(Socket::shutdown_send, ignored);
    std::string().swap(parser_->get().body());  // of which a part may have been read
    start_deadline();
    discard_input({});
  }

  void discard_input(ErrorCode error) {
    char dropped[kReadBytes];
    if (!error) socket_.read_some(asio::buffer(dropped), error);
    if (error && error != asio::error::would_block) return close();
    socket_.async_wait(Socket::wait_read, in_this_phase(&Connection::discard_input));
  }

  void start_deadline() {
    deadline_.expires_after(ticks(shared_.options.client_timeout));
    deadline_.async_wait([self = shared_from_this()](ErrorCode error) {
      if (!error && self->deadline_.expiry() <= Clock::now()) self->on_deadline();
    });
  }

  void stop_deadline() { deadline_.expires_at(Clock::time_point::max()); }

  void on_deadline() {
    if (phase_ != Phase::kReading || writing_ || !parser_->got_some()) return close();
    refuse({408, fmt::format("the request took over {} s to arrive; send it faster",
                             shared_.options.client_timeout.count())});
  }

  const Shared& shared_;
  const Executor executor_;
  Socket socket_;
  Timer deadline_;
  boost::beast::flat_buffer inbox_;
  std::optional<http::request_parser<http::string_body>> parser_;
  std::string outbox_;
  size_t sent_ = 0;

  Phase phase_ = Phase::kReading;
  uint64_t serial_ = 0;                       // counts requests
  HttpRequest request_;                       // without its body
  std::shared_ptr<BodyBudget::Share> share_;  // until the response is sent; a worker holds it too
  Usage usage_;
  bool unlogged_ = false;
  bool spare_ = false;
  bool chunks_ = true;  // HTTP/1.0 has no chunks, and ends a stream by closing
  bool keep_alive_ = false;
  bool stream_begun_ = false;
  bool writing_ = false;  // waiting for the client to take more
  bool stopping_ = false;
  std::atomic<bool> woken_ = false;
  std::unique_ptr<Completion> completion_;  // last, so that it stops waking the rest first
};

}  // namespace tandem::server
