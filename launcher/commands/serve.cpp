#include <csignal>
#include <cstdlib>
#include <mutex>

#include "core/error.hpp"
#include "launcher/invocation.hpp"
#include "launcher/job.hpp"
#include "launcher/log.hpp"
#include "launcher/mpi/abandon.hpp"
#include "launcher/mpi/launch_context.hpp"
#include "launcher/mpi/supervisor.hpp"
#include "server/http/server.hpp"
#include "util/process.hpp"
#include "util/strings.hpp"

namespace tandem::cli {
namespace {

/// Each connection takes a file descriptor.
size_t connections_possible() {
  constexpr size_t kOtherFiles = 2 * server::kSpareConnections + 64;
  return std::max(raise_file_limit(), kOtherFiles + 1) - kOtherFiles;
}

constexpr const char* kKeyVariables[] = {"TANDEM_API_KEY", "VLLM_API_KEY"};

/// Collective. A variable that is set, on any rank and even to nothing, asks for a key.
std::string key_variable_in(Control& control) {
  std::string own;
  for (const char* name : kKeyVariables) {
    if (own.empty() && std::getenv(name) != nullptr) own = name;
  }
  for (const std::string& name : control.all_gather(own)) {
    if (!name.empty()) return name;
  }
  return "";
}

std::vector<std::string> api_keys(const ServeOptions& serve, const std::string& key_variable) {
  std::vector<std::string> keys = serve.api_keys;
  for (const char* name : kKeyVariables) {
    if (const auto key = environment(name); key && keys.empty()) keys.push_back(*key);
  }
  for (const std::string& key : keys) {
    if (key.empty()) refuse("--api-key is empty; give a key, or leave the option out");
  }
  if (keys.empty() && !key_variable.empty()) {
    refuse(
        "{0} is set, but rank 0 has no key in it; give it one (under mpirun, with -x {0}), or "
        "unset it",
        key_variable);
  }
  return keys;
}

/// vLLM takes these as one JSON array, which CLI11 splits and leaves quoted.
std::vector<std::string> origins(std::vector<std::string> given) {
  for (std::string& origin : given) std::erase(origin, '"');
  return given;
}

server::ServerOptions server_options(const ServeOptions& serve, const std::string& key_variable) {
  if (serve.max_queued_requests < 0) {
    refuse("--max-queued-requests is {}; give 0 or more", serve.max_queued_requests);
  }
  if (!(serve.client_timeout_seconds > 0 && serve.client_timeout_seconds <= 86400)) {
    refuse("--client-timeout is {}; give seconds above 0, up to 86400",
           serve.client_timeout_seconds);
  }
  server::ServerOptions options{.access = {.api_keys = api_keys(serve, key_variable),
                                           .allowed_origins = origins(serve.allowed_origins)},
                                .client_timeout = Seconds(serve.client_timeout_seconds)};
  if (serve.disable_log_stats) options.log_interval = {};
  options.max_connections = std::min(options.max_connections, connections_possible());
  return options;
}

void log_request(const server::RequestRecord& record, Console& console) {
  const server::Usage& usage = record.usage;
  std::string line = fmt::format("request {} {} {} in {:.2f} s", record.id, record.target,
                                 record.status, record.seconds);
  LogFields fields{
      {"request_id", record.id}, {"status", record.status}, {"seconds", record.seconds}};
  if (usage.prompt_tokens > 0) {
    line += fmt::format(", {} tokens in and {} out", usage.prompt_tokens, usage.completion_tokens);
    fields.insert(fields.end(), {{"prompt_tokens", usage.prompt_tokens},
                                 {"completion_tokens", usage.completion_tokens}});
  }
  if (!record.cause.empty()) {
    line += ": " + record.cause;
    fields.emplace_back("cause", record.cause);
  }
  console.log(record.level, line, fields);
}

/// What keeps the server from being ready. Any thread may call.
class Readiness {
 public:
  explicit Readiness(Job& job) : job_(job) {}

  void note(const Progress& progress) {
    set(fmt::format("{}, at {} of {}", progress.task, format_bytes(progress.done_bytes),
                    format_bytes(progress.total_bytes)));
  }
  void loaded() { set({}); }

  std::string obstacle() {
    const std::lock_guard lock(mutex_);
    return loading_.empty() ? job_.suspicion().value_or("") : loading_;
  }

 private:
  void set(std::string text) {
    const std::lock_guard lock(mutex_);
    loading_ = std::move(text);
  }

  Job& job_;
  std::mutex mutex_;
  std::string loading_ = "opening the model";
};

/// Serves until it is stopped. False after an engine fault.
bool serve_requests(const ServeOptions& serve, const std::string& url, server::Server& server,
                    Job& job) {
  const Reporter reporter = job.console().reporter();
  bool stopping = false;
  const std::shared_ptr<void> handling = job.on_stop_signal([&](StopSignal signal) {
    // mpirun kills its ranks a second after it has signalled them.
    const bool doomed = signal.number != kForwardedStop && signal.sender == open_mpi_ancestor();
    const bool impatient = stopping && signal.number == SIGINT;
    const double patience = doomed || impatient ? 0 : serve.shutdown_timeout_seconds;
    server.stop(Seconds(patience));
    if (std::exchange(stopping, true)) return;
    reporter.log(LogLevel::kInfo, "stopping; open requests have {:g} s to finish", patience);
  });
  announce(Sign::kServing);
  // With port 0 the address is a result, which a script needs whatever the log level.
  if (serve.port == 0) emit(url + "\n");
  reporter.log(LogLevel::kInfo, "serving {} at {}", serve.model_names[0], url);
  return server.wait();
}

}  // namespace

void serve(const Invocation& invocation, Job& job) {
  ServeOptions serve = invocation.serve;
  if (serve.model_names.empty()) serve.model_names = {invocation.engine.model};
  const Reporter reporter = job.console().reporter();
  Readiness readiness(job);
  std::string url;
  std::optional<server::Server> server;
  const std::string key_variable = key_variable_in(job.control());
  job.on_leader([&] {
    std::signal(SIGPIPE, SIG_IGN);  // a closed stream is no reason to drop the clients
    server::ServerOptions options = server_options(serve, key_variable);
    server::Listener listener(serve.host, serve.port);
    url = listener.url();
    if (listener.is_loopback()) {
      options.access.loopback_name = serve.host;
    } else if (options.access.api_keys.empty()) {
      reporter.log(LogLevel::kWarning,
                   "anyone who can reach {} may use the model; set --api-key to prevent that", url);
    }
    options.why_not_ready = [&] { return readiness.obstacle(); };
    options.on_request = [&](const server::RequestRecord& record) {
      if (record.level != LogLevel::kInfo || serve.log_requests) log_request(record, job.console());
    };
    server.emplace(listener, options, reporter);
  });
  // mpirun and srun signal every rank. Rank 0 ends its streams, and then releases the others.
  job.leave_stopping_to_leader();

  EngineOptions options = invocation.engine;
  options.on_progress = [&](const Progress& progress) { readiness.note(progress); };
  job.with_engine(options, [&](Engine& engine) {
    const int64_t replicas = engine.info().dp_attention ? 1 : engine.info().data_parallel_size;
    const int64_t places = replicas * options.max_num_seqs + serve.max_queued_requests;
    server::Api api(engine, {serve.model_names, places, options.model, invocation.parsers,
                             serve.metrics_prefix});
    const std::shared_ptr<void> attached(nullptr, [&](void*) { server.reset(); });
    readiness.loaded();
    server->serve(api);
    if (serve_requests(serve, url, *server, job)) return;
    flush_log();
    abandon_job();
  });
}

}  // namespace tandem::cli
