#include "server/http/server.hpp"

#include <unordered_set>

#include "server/http/connection.hpp"

namespace tandem::server {
namespace {

constexpr size_t kWorkerThreads = 4;
constexpr Seconds kHealthInterval{0.25};
/// How long /health reports a fault before the server gives up.
constexpr Seconds kFaultNotice{2};
/// How long a slow client may delay the end. mpirun kills a second after its SIGTERM.
constexpr Seconds kStopGrace{0.5};
constexpr Seconds kAcceptRetry{0.1};

}  // namespace

class Server::Impl {
 public:
  Impl(Api& api, Listener& listener, const ServerOptions& options, const Reporter& reporter)
      : api_(api),
        options_(options),
        reporter_(reporter),
        routes_(api, options.access, reporter),
        acceptor_(io_.get_executor(),
                  listener.is_ipv6() ? asio::ip::tcp::v6() : asio::ip::tcp::v4(),
                  listener.listen()) {}

  bool run() {
    accept();
    watch_engine();
    io_.run();
    // A connection that outlasted the grace must stop its engine from posting to io_.
    for (const std::shared_ptr<Connection>& connection : connections_) connection->close();
    return !failed_;
  }

  void stop() {
    asio::post(io_, [this] { begin_stopping(); });
  }

 private:
  void after(Timer& timer, Seconds delay, void (Impl::*method)()) {
    timer.expires_after(ticks(delay));
    timer.async_wait([this, method](ErrorCode error) {
      if (!error) (this->*method)();
    });
  }

  void accept() {
    if (stopping_) return;
    acceptor_.async_accept([this](ErrorCode error, Socket socket) {
      if (stopping_) return;
      // Out of file descriptors, most likely. The client waits in the backlog meanwhile.
      if (error) return after(accept_timer_, kAcceptRetry, &Impl::accept);
      const auto connection = std::make_shared<Connection>(std::move(socket), shared_);
      connections_.insert(connection);
      connection->start(connections_.size() > options_.max_connections);
      accept();
    });
  }

  void forget(const std::shared_ptr<Connection>& connection) {
    connections_.erase(connection);
    if (stopping_ && connections_.empty()) end();
  }

  std::optional<EngineMetrics> read_engine() {
    try {
      return api_.engine().metrics();
    } catch (const std::exception& error) {
      if (!std::exchange(failed_, true)) reporter_.log(LogLevel::kError, "{}", error.what());
      return std::nullopt;
    }
  }

  void watch_engine() {
    if (stopping_) return;
    const std::optional<EngineMetrics> now = read_engine();
    if (!now) return after(watch_timer_, kFaultNotice, &Impl::begin_stopping);
    const Seconds elapsed = Clock::now() - logged_at_;
    if (options_.log_interval > Seconds(0) && elapsed >= options_.log_interval) {
      const std::string line = status_line(logged_, *now, elapsed);
      if (!line.empty()) reporter_.log(LogLevel::kInfo, "{}", line);
      logged_ = *now;
      logged_at_ = Clock::now();
    }
    after(watch_timer_, kHealthInterval, &Impl::watch_engine);
  }

  void begin_stopping() {
    if (std::exchange(stopping_, true)) return;
    ErrorCode ignored;
    acceptor_.close(ignored);
    for (const std::shared_ptr<Connection>& connection : connections_) connection->stop();
    after(watch_timer_, connections_.empty() ? Seconds(0) : kStopGrace, &Impl::end);
  }

  void end() {
    read_engine();
    io_.stop();
  }

  Api& api_;
  const ServerOptions options_;
  const Reporter reporter_;
  const Routes routes_;
  asio::io_context io_{1};
  asio::thread_pool workers_{kWorkerThreads};  // joined before io_, which they post to, is gone
  const Connection::Shared shared_{routes_, options_, workers_,
                                   [this](const auto& connection) { forget(connection); }};
  asio::basic_socket_acceptor<asio::ip::tcp, Executor> acceptor_;
  Timer accept_timer_{io_.get_executor()};
  Timer watch_timer_{io_.get_executor()};
  std::unordered_set<std::shared_ptr<Connection>> connections_;
  EngineMetrics logged_;
  Clock::time_point logged_at_ = Clock::now();
  bool stopping_ = false;
  bool failed_ = false;
};

Server::Server(Api& api, Listener& listener, const ServerOptions& options, const Reporter& reporter)
    : impl_(std::make_unique<Impl>(api, listener, options, reporter)) {}

Server::~Server() = default;

bool Server::run() { return impl_->run(); }
void Server::stop() { impl_->stop(); }

}  // namespace tandem::server
