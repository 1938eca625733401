#include "server/http/server.hpp"

#include <algorithm>
#include <deque>
#include <thread>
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
constexpr Seconds kDrainInterval{0.02};
constexpr Seconds kAcceptRetry{0.1};

}  // namespace

class Server::Impl {
 public:
  Impl(Listener& listener, const ServerOptions& options, const Reporter& reporter)
      : options_(options),
        reporter_(reporter),
        routes_(options.access, options.why_not_ready),
        budget_(options.body_budget_bytes),
        acceptor_(io_.get_executor(),
                  listener.is_ipv6() ? asio::ip::tcp::v6() : asio::ip::tcp::v4(),
                  listener.release()),
        thread_(&Impl::run, this) {}

  ~Impl() {
    io_.stop();
    if (thread_.joinable()) thread_.join();
  }

  void serve(Api& api) {
    routes_.attach(api);
    asio::post(io_, [this, &api] {
      api_ = &api;
      logged_at_ = Clock::now();
      watch_engine();
    });
  }

  bool wait() {
    thread_.join();
    return !failed_;
  }

  void stop(Seconds patience) {
    asio::post(io_, [this, patience] {
      routes_.drain();
      drain_until_ = std::min(drain_until_, Clock::now() + ticks(patience));
      watch_draining();
    });
  }

 private:
  void run() {
    accept();
    while (!io_.stopped()) {
      try {
        io_.run();
      } catch (const std::exception& error) {  // out of memory, most likely
        reporter_.log(LogLevel::kWarning, "a connection was dropped: {}", error.what());
      }
    }
    // A connection that outlasted the grace must stop its engine from posting to io_.
    for (const std::shared_ptr<Connection>& connection : connections_) connection->close();
  }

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
      accept();
      admit(std::make_shared<Connection>(std::move(socket), shared_));
    });
  }

  void admit(const std::shared_ptr<Connection>& connection) {
    const bool spare = connections_.size() - spares_.size() >= options_.max_connections;
    connections_.insert(connection);
    if (spare) spares_.push_back(connection);
    // The oldest make way, so that idle clients cannot keep a probe out.
    if (spares_.size() > kSpareConnections)
      spares_[spares_.size() - 1 - kSpareConnections]->evict();
    connection->start(spare);
  }

  void forget(const std::shared_ptr<Connection>& connection) {
    connections_.erase(connection);
    std::erase(spares_, connection);
    if (stopping_ && connections_.empty()) end();
  }

  std::optional<EngineMetrics> read_engine() {
    try {
      return api_->engine().metrics();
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

  void watch_draining() {
    const bool busy = std::ranges::any_of(connections_, &Connection::busy);
    if (!busy || Clock::now() >= drain_until_) return begin_stopping();
    after(drain_timer_, kDrainInterval, &Impl::watch_draining);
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

  Api* api_ = nullptr;
  const ServerOptions options_;
  const Reporter reporter_;
  Routes routes_;
  BodyBudget budget_;
  asio::io_context io_{1};
  // Joined before io_, which they post to, is gone.
  asio::thread_pool workers_{kWorkerThreads};
  asio::thread_pool large_worker_{1};  // so that large bodies delay only each other
  const Connection::Shared shared_{
      routes_,  options_,      budget_,
      workers_, large_worker_, [this](const auto& connection) { forget(connection); }};
  asio::basic_socket_acceptor<asio::ip::tcp, Executor> acceptor_;
  Timer accept_timer_{io_.get_executor()};
  Timer watch_timer_{io_.get_executor()};
  Timer drain_timer_{io_.get_executor()};
  std::unordered_set<std::shared_ptr<Connection>> connections_;
  std::deque<std::shared_ptr<Connection>> spares_;  // among them, the oldest first
  Clock::time_point drain_until_ = Clock::time_point::max();
  EngineMetrics logged_;
  Clock::time_point logged_at_ = Clock::now();
  bool stopping_ = false;
  bool failed_ = false;
  std::thread thread_;
};

Server::Server(Listener& listener, const ServerOptions& options, const Reporter& reporter)
    : impl_(std::make_unique<Impl>(listener, options, reporter)) {}

Server::~Server() = default;

void Server::serve(Api& api) { impl_->serve(api); }
bool Server::wait() { return impl_->wait(); }
void Server::stop(Seconds patience) { impl_->stop(patience); }

}  // namespace tandem::server
