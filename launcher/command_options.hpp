// For command_line.cpp alone, as CLI11 is slow to compile.
#pragma once

#include "launcher/arguments.hpp"
#include "launcher/invocation.hpp"
#include "launcher/section.hpp"
#include "launcher/speculation_options.hpp"

namespace tandem::cli {

inline void add_model_options(CLI::App& command, Invocation& to) {
  Section options(command, "Options");
  options.text("--model,--model-path", "MODEL", to.engine.model, "MODEL, given as an option");
  options.text("MODEL", "", to.engine.model, "A Hugging Face folder or hub id");
  options.text("--revision", "NAME", to.engine.revision, "A hub model's branch, tag or commit");
  options.text("--download-dir", "FOLDER", to.engine.download_dir,
               "In place of the Hugging Face cache");
  options.accepted("--config", "FILE", "Read options from a YAML file");
  options.choice<LogLevel>("--log-level", to.log_level,
                           {{"debug", LogLevel::kDebug},
                            {"info", LogLevel::kInfo},
                            {"warning", LogLevel::kWarning},
                            {"warn", LogLevel::kWarning},
                            {"error", LogLevel::kError}},
                           "debug|info|warning|error", "What goes to stderr (default info)");
  options.choice<LogFormat>("--log-format", to.log_format,
                            {{"text", LogFormat::kText}, {"json", LogFormat::kJson}}, "text|json",
                            "json writes an object on each line");
  options.accepted("--trust-remote-code", nullptr, "Does nothing: no model code is ever run");

  Section own(command, "In place of the model's own");
  EngineOptions& engine = to.engine;
  own.text("--tokenizer", "NAME", engine.tokenizer, "A folder or hub id");
  own.text("--chat-template", "FILE", engine.chat_template, "A Jinja file, or the template itself");
  own.text("--default-chat-template-kwargs", "JSON", engine.default_chat_template_kwargs,
           "Template variables, for requests that lack them");
  own.text("--hf-overrides", "JSON", engine.hf_overrides, "Keys of config.json");
  own.text("--rope-scaling", "JSON", to.rope_scaling, "That one key, as for YaRN");
  own.text("--generation-config", "auto|vllm|FOLDER", engine.generation_config,
           "Where sampling defaults come from; vllm is none");
  own.text("--override-generation-config", "JSON", engine.override_generation_config,
           "Sampling defaults, such as {\"temperature\": 0.6}");

  Section ranks(command, "Ranks");
  ranks.number<int>("-n,--ranks", to.launch.ranks, "Start this many ranks with mpirun");
  ranks.text("--hosts", "A[:N],B[:N]", to.launch.hosts, "Start N ranks (default 1) on each host");
  ranks.text("--hostfile", "FILE", to.launch.hostfile, "The same, with a host on each line");
}

inline void add_speculation_options(CLI::App& command, EngineOptions& to) {
  Section engine(command, "Engine");
  engine.option("--speculate", "ngram|mtp|MODEL",
                "Draft several tokens a step; the text is the same",
                [&](const std::string& value) { apply_speculate(value, to); });
  engine.option("--speculative-config", "JSON", "The same, with method, model and more as in vLLM",
                [&](const std::string& json) { apply_speculative_config(json, to); });

  // SGLang's. They take effect in this order, wherever they stand.
  Section hidden(command, "");
  hidden.option("--speculative-algorithm", "NAME", "",
                [&](const std::string& name) { apply_speculative_algorithm(name, to); });
  hidden.text("--speculative-draft-model-path,--speculative-draft-model", "MODEL", to.draft_model,
              "");
  hidden.number<int>("--speculative-num-draft-tokens", to.num_speculative_tokens, "");
  hidden.number<int>("--speculative-num-steps", to.num_speculative_tokens, "");
  hidden.accepted("--speculative-eagle-topk", "N");
}

inline void add_engine_options(CLI::App& command, EngineOptions& to) {
  Section layout(command, "Layout (with none given, it is chosen from measurements of the ranks)");
  layout.number<int>("--tensor-parallel-size,--tp,--tp-size", to.tensor_parallel_size,
                     "Also -tp. Ranks that share each layer");
  layout.number<int>("--pipeline-parallel-size,--pp,--pp-size", to.pipeline_parallel_size,
                     "Also -pp. Stages, each with a run of the layers");
  layout.number<int>("--data-parallel-size,--dp,--dp-size", to.data_parallel_size,
                     "Also -dp. Copies of the model");
  layout.flag("--enable-expert-parallel", to.enable_expert_parallel,
              "Deal out whole experts among the -tp times -dp ranks");
  layout.flag("--enable-dp-attention", to.enable_dp_attention,
              "-dp divides the -tp ranks' attention, and so the cache");
  layout.choice<Goal>("--optimize-for", to.optimize_for,
                      {{"latency", Goal::kLatency}, {"throughput", Goal::kThroughput}},
                      "latency|throughput",
                      "What to choose for (default throughput in serve and batch)");

  Section engine(command, "Engine");
  engine.choice<Device>("--device", to.device,
                        {{"auto", Device::kAuto}, {"cuda", Device::kCuda}, {"cpu", Device::kCpu}},
                        "auto|cuda|cpu", "auto is CUDA where the ranks have GPUs");
  engine.choice<Precision>("--dtype", to.dtype,
                           {{"auto", Precision::kAuto},
                            {"bfloat16", Precision::kBFloat16},
                            {"float16", Precision::kFloat16},
                            {"half", Precision::kFloat16},
                            {"float32", Precision::kFloat32},
                            {"float", Precision::kFloat32}},
                           "auto|bfloat16|float16|float32",
                           "Of GPU activations, the cache and traffic; float32 is CPU only");
  engine.choice<KvCacheDtype>("--kv-cache-dtype", to.kv_cache_dtype,
                              {{"auto", KvCacheDtype::kAuto},
                               {"fp8", KvCacheDtype::kFp8},
                               {"fp8_e4m3", KvCacheDtype::kFp8}},
                              "auto|fp8", "fp8 halves the KV cache, and changes answers slightly");
  engine.text("--quantization", "int4|int8|fp8", to.quantization,
              "Quantise a 16-bit model while it loads; a quantised one needs no option");
  engine.number<int>("--threads", to.threads, "CPU threads a rank (default its share of cores)");
  engine.option("--max-model-len", "N|auto", "Longest prompt and answer together, such as 32K",
                [&](const std::string& value) {
                  to.max_model_len.reset();
                  if (is_among(value, {"auto", "-1"})) return;
                  to.max_model_len = parse_tokens(value, "--max-model-len");
                });
  engine.number<int>("--max-num-seqs", to.max_num_seqs, "Most requests running at once");
  engine.tokens("--max-num-batched-tokens", to.max_num_batched_tokens,
                "Most tokens in a step (default 512, or 2048 on a GPU)");
  engine.number<double>("--gpu-memory-utilization", to.gpu_memory_utilization,
                        "Share of a GPU's memory to use (default 0.9)");
  engine.option(
      "--memory-limit", "SIZE", "What a rank may use on its device, such as 12G",
      [&](const std::string& size) { to.memory_limit = parse_size(size, "--memory-limit"); });
  engine.choice<LoadFormat>("--load-format", to.load_format,
                            {{"auto", LoadFormat::kSafetensors},
                             {"safetensors", LoadFormat::kSafetensors},
                             {"dummy", LoadFormat::kDummy}},
                            "safetensors|dummy", "dummy makes random weights from config.json");
  engine.number<double>("--stall-timeout", to.stall_timeout_seconds,
                        "Seconds that a rank may be silent or stuck (default 30)");
  engine.flag("--enable-prefix-caching,!--no-enable-prefix-caching", to.enable_prefix_caching,
              "Reuse the cache of earlier prompts that began alike (default on)");
  engine.flag("--enforce-eager", to.enforce_eager, "Use no CUDA graphs");
  engine.choice<WireDtype>("--wire-dtype", to.wire_dtype,
                           {{"auto", WireDtype::kAuto}, {"int8", WireDtype::kInt8}}, "auto|int8",
                           "int8 halves the bytes between hosts, and changes answers slightly");
  add_speculation_options(command, to);
  // vLLM needs this on several nodes.
  Section(command, "").accepted("--distributed-executor-backend", "NAME");
}

inline void add_template_options(CLI::App& command, Invocation& to) {
  Section prompt(command, "Prompt");
  prompt.text("--system", "TEXT", to.prompt.system, "A system message");
  prompt.text("--tools", "FILE", to.prompt.tools_file, "A JSON array of tool definitions");
  prompt.text("--chat-template-kwargs", "JSON", to.request.chat_template_kwargs_json,
              "Template variables, such as {\"enable_thinking\": false}");
}

inline void add_prompt_options(CLI::App& command, Invocation& to) {
  Section prompt(command, "Prompt");
  prompt.text("-p,--prompt", "TEXT", to.prompt.text, "The user's message");
  prompt.text("--prompt-file", "FILE", to.prompt.file, "The same from a file; - is stdin");
  prompt.text("--messages", "FILE", to.prompt.messages_file, "A JSON array of messages");
  prompt.text("--prompt-ids", "1,2,3", to.prompt.ids, "Token ids");
  prompt.flag("--raw", to.prompt.raw, "Continue the text, with no chat template");
  add_template_options(command, to);
}

inline void add_sampling_options(CLI::App& command, Request& to) {
  Section section(command, "Sampling (defaults come from generation_config.json)");
  Sampling& sampling = to.sampling;
  section.tokens("--max-tokens", to.max_tokens, "Longest answer");
  section.number<float>("--temperature", sampling.temperature, "0 is greedy");
  section.number<float>("--top-p", sampling.top_p, "Keep the likeliest tokens that add up to X");
  section.number<int>("--top-k", sampling.top_k, "Keep the N likeliest tokens; 0 keeps all");
  section.number<float>("--min-p", sampling.min_p, "Keep tokens at least X as likely as the best");
  section.number<float>("--repetition-penalty", sampling.repetition_penalty,
                        "Against tokens in the prompt or answer; 1 is none");
  section.number<float>("--presence-penalty", sampling.presence_penalty,
                        "Against tokens in the answer, -2 to 2");
  section.number<float>("--frequency-penalty", sampling.frequency_penalty,
                        "The same, for each time they occur");
  section.number<uint64_t>("--seed", sampling.seed, "Makes the draws repeatable");
  section.accepted("--stop", "TEXT", "End the answer before this text; may be repeated");
  section.flag("--ignore-eos", to.ignore_eos, "Go on past end-of-sequence tokens");
}

inline void add_constraint_options(CLI::App& command, Invocation& to) {
  Section form(command, "Constrained output");
  StructuredOutputs& outputs = to.request.structured_outputs;
  form.text("--json-schema", "JSON|FILE", to.prompt.json_schema,
            "Answer with JSON that matches this schema");
  form.text("--regex", "REGEX", outputs.regex, "Answer with text that matches this");
  form.list("--choice", "TEXT", outputs.choice, "Answer with one of these");
  form.text("--grammar", "FILE", to.prompt.grammar_file, "Answer within this EBNF or Lark grammar");
}

inline void add_server_options(CLI::App& command, ServeOptions& to) {
  Section server(command, "Server");
  server.text("--host", "ADDRESS", to.host, "Where to listen (default 127.0.0.1)");
  server.number<int>("--port", to.port, "0 takes a free one, and prints it (default 8000)");
  server.list("--api-key", "KEY", to.api_keys, "Require one of these (default $TANDEM_API_KEY)");
  server.list("--served-model-name", "NAME", to.model_names, "Names in the API (default MODEL)");
  server.list("--allowed-origins", "URL", to.allowed_origins,
              "Pages that may call, beside local ones");
  server.number<int>("--max-queued-requests", to.max_queued_requests,
                     "Beyond --max-num-seqs, before a 429 (default 1024)");
  server.number<double>("--client-timeout", to.client_timeout_seconds,
                        "Seconds to wait for a slow client (default 30)");
  server.number<double>("--shutdown-timeout", to.shutdown_timeout_seconds,
                        "Seconds for open requests after SIGTERM (default 25)");
  server.flag("--disable-log-stats", to.disable_log_stats, "Log no throughput lines");
  server.flag("--enable-log-requests,!--disable-log-requests", to.log_requests,
              "Log each answered request, and not only failed ones (default on)");
  server.choice<std::string>("--metrics-prefix", to.metrics_prefix,
                             {{"tandem", "tandem"}, {"vllm", "vllm"}}, "tandem|vllm",
                             "vllm suits its dashboards");

  // vLLM needs these to do what is always done here.
  Section hidden(command, "");
  for (const char* name : {"--enable-auto-tool-choice", "--enable-prompt-tokens-details",
                           "--enable-chunked-prefill"}) {
    hidden.accepted(name);
  }
}

inline void add_api_options(CLI::App& command, Invocation& to) {
  Section(command, "Options")
      .number<uint64_t>("--seed", to.engine.seed, "For requests that give none, in their order");
  Section parsers(command, "Parsers (the chat template usually shows them)");
  parsers.text("--reasoning-parser", "NAME", to.parsers.reasoning,
               "qwen3, deepseek_r1 or deepseek_v3");
  parsers.text("--tool-call-parser", "NAME", to.parsers.tool_call,
               "hermes, qwen3_xml, llama3_json or deepseek_v3, v31 or v32");
}

inline void add_server_load_options(CLI::App& command, Invocation& to) {
  Section load(command, "A running server, as in vllm bench serve");
  load.text("--base-url", "URL", to.bench.base_url, "Load this server, and run no model");
  load.number<int>("--num-prompts", to.bench.num_prompts, "Requests in all (default 1000)");
  load.number<int>("--max-concurrency", to.bench.max_concurrency,
                   "Most requests at once (default all, up to 1024)");
  load.number<double>("--request-rate", to.bench.request_rate,
                      "Poisson arrivals a second (default inf)");
  load.number<uint64_t>("--seed", to.engine.seed, "For the prompts (default a new one)");
  load.text("--result-filename", "FILE", to.bench.result_file, "Also write the JSON here");
  Section hidden(command, "");
  hidden.accepted("--ignore-eos");
  hidden.accepted("--percentile-metrics", "NAMES");
  hidden.flag("--save-result", to.bench.save_result, "");
}

inline void add_batch_options(CLI::App& command, BatchOptions& to) {
  Section batch(command, "Batch");
  batch.text("-i,--input-file", "FILE", to.input, "OpenAI batch lines; - is stdin");
  batch.text("-o,--output-file", "FILE", to.output, "For results, in input order (default stdout)");
  batch.flag("--resume", to.resume, "Keep the results in the output file, and add the rest");
  batch.list("--served-model-name", "NAME", to.model_names, "Names in the lines (default MODEL)");
}

inline void add_commands(CLI::App& app, Invocation& to, bool& goal_given) {
  const auto add = [&](const char* name, decltype(to.command) run, const char* help) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, help)->group("Commands");
    command.callback([&to, &goal_given, &command, run] {
      to.command = run;
      const CLI::Option* stop = command.get_option_no_throw("--stop");
      if (stop != nullptr && !stop->empty()) to.request.stop = stop->results();
      const CLI::Option* goal = command.get_option_no_throw("--optimize-for");
      goal_given |= goal != nullptr && !goal->empty();
    });
    add_model_options(command, to);
    return command;
  };
  const auto add_json = [&](CLI::App& command) {
    Section(command, "Output").flag("--json", to.json, "Print one JSON object");
  };

  CLI::App& generating = add("generate", generate, "Stream one answer");
  add_prompt_options(generating, to);
  add_sampling_options(generating, to.request);
  add_constraint_options(generating, to);
  add_engine_options(generating, to.engine);
  add_json(generating);
  Section(generating, "Output")
      .number<int>("--logprobs", to.logprobs, "Report each token's N likeliest alternatives");

  CLI::App& chatting = add("chat", chat, "Hold a conversation in the terminal");
  add_template_options(chatting, to);
  add_sampling_options(chatting, to.request);
  add_engine_options(chatting, to.engine);

  CLI::App& tokenizing = add("tokenize", tokenize, "Show a rendered prompt and its token ids");
  add_prompt_options(tokenizing, to);
  add_json(tokenizing);

  CLI::App& serving = add("serve", serve, "Serve the OpenAI API over HTTP");
  add_server_options(serving, to.serve);
  add_api_options(serving, to);
  add_engine_options(serving, to.engine);

  CLI::App& batching = add("batch", batch, "Answer a file of OpenAI requests");
  add_batch_options(batching, to.batch);
  add_api_options(batching, to);
  add_engine_options(batching, to.engine);

  CLI::App& measuring = add("bench", bench, "Measure prefill and decode speed");
  Section load(measuring, "Load");
  load.tokens("--input-len", to.bench.input_len, "Tokens in each prompt (default 128)");
  load.tokens("--output-len", to.bench.output_len, "Tokens in each answer (default 64)");
  load.number<int>("--batch-size", to.bench.batch_size, "Requests at once (default 1)");
  load.number<int>("--repeat", to.bench.repeat, "Runs to take the median of (default 3)");
  add_server_load_options(measuring, to);
  add_engine_options(measuring, to.engine);
  add_json(measuring);

  CLI::App& planning = add("plan", plan, "Predict each layout's memory and speed");
  Section(planning, "Ranks")
      .text("--cluster", "FILE", to.plan.cluster_file, "Describe the ranks, and measure nothing");
  Section assumed(planning, "Load");
  assumed.tokens("--input-len", to.plan.input_len, "Tokens in each prompt (default 128)");
  assumed.tokens("--output-len", to.plan.output_len, "Tokens in each answer (default 256)");
  assumed.number<int>("--batch-size", to.plan.batch_size,
                      "Requests at once, for throughput (default all that can run)");
  add_engine_options(planning, to.engine);
  add_json(planning);

  CLI::App& examining = add("doctor", doctor, "Check hosts, devices, links and, if given, MODEL");
  add_engine_options(examining, to.engine);
  add_json(examining);
}

}  // namespace tandem::cli
