#include <sys/resource.h>

#include <csignal>
#include <cstdlib>

#include "core/error.hpp"
#include "launcher/invocation.hpp"
#include "launcher/job.hpp"
#include "launcher/log.hpp"
#include "launcher/mpi/abandon.hpp"
#include "server/http/server.hpp"
#include "util/process.hpp"

namespace tandem::cli {
namespace {

/// Each connection takes a file descriptor, and the usual soft limit is 1024.
void raise_file_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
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
  return options;
}

}  // namespace

void serve(const Invocation& invocation, Job& job) {
  const ServeOptions& serve = invocation.serve;
  server::ServerOptions options;
  std::optional<server::Listener> listener;
  const std::string key_variable = key_variable_in(job.control());
  job.on_leader([&] {
    options = server_options(serve, key_variable);
    listener.emplace(serve.host, serve.port);
    if (listener->is_loopback()) options.access.loopback_name = serve.host;
  });
  // mpirun and srun signal every rank. Rank 0 ends its streams, and then releases the others.
  job.leave_stopping_to_leader();

  job.with_engine(invocation.engine, [&](Engine& engine) {
    raise_file_limit();
    std::signal(SIGPIPE, SIG_IGN);  // a closed stream is no reason to drop the clients
    std::vector<std::string> names = serve.model_names;
    if (names.empty()) names = {invocation.engine.model};
    const int64_t replicas = engine.info().dp_attention ? 1 : engine.info().data_parallel_size;
    const int64_t places = replicas * invocation.engine.max_num_seqs + serve.max_queued_requests;
    server::Api api(engine, {names, places, invocation.engine.model, invocation.parsers});
    const Reporter reporter = job.console().reporter();
    server::Server server(api, *listener, options, reporter);
    const std::shared_ptr<void> stopping = job.on_stop_signal([&] {
      server.stop();
      reporter.log(LogLevel::kInfo, "stopping");
    });
    if (!listener->is_loopback() && options.access.api_keys.empty()) {
      reporter.log(LogLevel::kWarning,
                   "anyone who can reach {} may use the model; set --api-key to prevent that",
                   listener->url());
    }
    // With port 0 the address is a result, which a script needs whatever the log level.
    if (serve.port == 0) emit(listener->url() + "\n");
    reporter.log(LogLevel::kInfo, "serving {} at {}", names[0], listener->url());
    if (server.run()) return;
    flush_log();
    abandon_job();
  });
}

}  // namespace tandem::cli
