#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/log.hpp"
#include "server/protocol/dialect.hpp"
#include "tandem/options.hpp"
#include "tandem/request.hpp"

namespace tandem::cli {

class Job;

struct LaunchOptions {
  std::optional<int> ranks;
  std::optional<std::string> hosts;
  std::optional<std::string> hostfile;
};

struct PromptOptions {
  std::optional<std::string> text;
  std::optional<std::string> file;
  std::optional<std::string> messages_file;
  std::optional<std::string> ids;
  std::optional<std::string> system;
  std::optional<std::string> tools_file;
  bool raw = false;
  std::optional<std::string> json_schema;
  std::optional<std::string> grammar_file;
};

struct BenchOptions {
  int input_len = 128;
  int output_len = 64;
  int batch_size = 1;
  int repeat = 3;
  // For a running server.
  std::string base_url;
  int num_prompts = 1000;
  std::optional<int> max_concurrency;
  std::optional<double> request_rate;
  std::string result_file;
  bool save_result = false;
};

struct PlanOptions {
  std::optional<std::string> cluster_file;
  std::optional<int> input_len;
  std::optional<int> output_len;
  std::optional<int> batch_size;
};

struct ServeOptions {
  std::string host = "127.0.0.1";
  int port = 8000;
  std::vector<std::string> api_keys;
  std::vector<std::string> model_names;
  std::vector<std::string> allowed_origins;
  int max_queued_requests = 1024;
  double client_timeout_seconds = 30;
  double shutdown_timeout_seconds = 25;
  bool disable_log_stats = false;
  bool log_requests = true;
  std::string metrics_prefix = "tandem";
};

struct BatchOptions {
  std::string input;
  std::string output = "-";
  std::vector<std::string> model_names;
  bool resume = false;
};

/// A parsed command line.
struct Invocation {
  void (*command)(const Invocation&, Job&) = nullptr;
  /// What to print in place of running a command, for --help and --version.
  std::string reply;

  LaunchOptions launch;
  EngineOptions engine;
  PromptOptions prompt;
  Request request;  // all but the prompt
  BenchOptions bench;
  PlanOptions plan;
  ServeOptions serve;
  BatchOptions batch;
  server::NamedParsers parsers;
  bool json = false;
  std::optional<int> logprobs;
  LogLevel log_level = LogLevel::kInfo;
  LogFormat log_format = LogFormat::kText;
  std::string rope_scaling;                ///< Also within `engine.hf_overrides`.
  std::vector<std::string> ignored_flags;  ///< Other engines', which change nothing here.
};

/// `arguments` excludes the program's name.
Invocation parse_command_line(const std::vector<std::string>& arguments);

void generate(const Invocation& invocation, Job& job);
void chat(const Invocation& invocation, Job& job);
void tokenize(const Invocation& invocation, Job& job);
void serve(const Invocation& invocation, Job& job);
void batch(const Invocation& invocation, Job& job);
void doctor(const Invocation& invocation, Job& job);
void bench(const Invocation& invocation, Job& job);
void bench_server(const Invocation& invocation, Job& job);
void plan(const Invocation& invocation, Job& job);

}  // namespace tandem::cli
