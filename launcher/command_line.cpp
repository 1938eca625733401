#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.hpp"
#include "core/request_limits.hpp"
#include "launcher/arguments.hpp"
#include "launcher/command_options.hpp"
#include "launcher/foreign_flags.hpp"
#include "launcher/invocation.hpp"
#include "launcher/settings_file.hpp"

namespace tandem::cli {
namespace {

std::string help_of(const CLI::App& app) {
  using CLI::detail::find_and_replace;
  std::string help = find_and_replace(app.help(), "{false}", "");
  help = find_and_replace(help, "\n\n\n", "\n\n");
  return CLI::detail::rtrim(help) + "\n";
}

/// Sets what `words` give, and leaves all else as earlier calls set it.
void parse_words(CLI::App& app, std::vector<std::string> words) {
  const std::string name = words[0];
  std::ranges::reverse(words);
  try {
    app.parse(words);
  } catch (const CLI::Success&) {
    throw;
  } catch (const CLI::ExtrasError&) {
    refuse_unknown_flags(name, app.remaining(true));
  } catch (const CLI::ParseError& error) {
    refuse("{}; see tandem {} --help", error.what(), name);
  }
}

void apply_setting(CLI::App& app, const std::string& command, FileSetting setting) {
  const CLI::Option* option = app.get_subcommand(command)->get_option_no_throw(setting.option);
  // These two examine a job that another command runs.
  if (option == nullptr && is_among(command, {"plan", "doctor"})) {
    const auto takes_it = [&](const CLI::App* other) {
      return other->get_option_no_throw(setting.option) != nullptr;
    };
    if (!std::as_const(app).get_subcommands(takes_it).empty()) return;
  }
  if (option != nullptr && option->get_items_expected_max() == 0 && setting.words.size() > 1) {
    refuse("{}: this is a switch; give true or false", setting.place);
  }
  setting.words.insert(setting.words.begin(), command);
  try {
    parse_words(app, setting.words);
  } catch (const Error& error) {
    refuse("{}: {}", setting.place, error.what());
  }
}

/// The settings file goes first, so that the command line replaces its values.
void parse_with_settings(CLI::App& app, std::vector<std::string> words,
                         std::vector<std::string>& ignored) {
  const std::optional<std::string> path = value_of(words, "--config");
  std::vector<FileSetting> settings;
  if (path && !words[0].starts_with('-')) settings = read_settings_file(*path);
  std::vector<std::string> all = words;
  for (const FileSetting& setting : settings) {
    all.insert(all.end(), setting.words.begin(), setting.words.end());
  }
  refuse_per_node_flags(all);
  ignored = take_ignored_flags(all);
  for (FileSetting& setting : settings) {
    if (take_ignored_flags(setting.words).empty()) apply_setting(app, words[0], setting);
  }
  take_ignored_flags(words);
  parse_words(app, words);
}

std::string with_rope_scaling(const std::string& hf_overrides, const std::string& rope_scaling) {
  const auto object_in = [](const std::string& text, const char* option) {
    nlohmann::json object = nlohmann::json::parse(text, nullptr, false);
    if (object.is_object()) return object;
    refuse(R"({} is not a JSON object; write it like '{{"key": 1}}')", option);
  };
  nlohmann::json all = object_in(hf_overrides.empty() ? "{}" : hf_overrides, "--hf-overrides");
  if (!rope_scaling.empty()) all["rope_scaling"] = object_in(rope_scaling, "--rope-scaling");
  return all.empty() ? "" : all.dump();
}

/// What takes more than one option to tell, or is needed before the ranks start.
void settle(Invocation& invocation) {
  EngineOptions& engine = invocation.engine;
  engine.hf_overrides = with_rope_scaling(engine.hf_overrides, invocation.rope_scaling);
  invocation.parsers.check();
  require_within("--shutdown-timeout", invocation.serve.shutdown_timeout_seconds, 0.0, 86400.0);
  if (!invocation.bench.base_url.empty()) invocation.command = bench_server;
}

}  // namespace

Invocation parse_command_line(const std::vector<std::string>& arguments) {
  Invocation invocation;
  CLI::App app("Runs one language model across several GPUs and machines.", "tandem");
  app.get_formatter()->column_width(34);
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");
  app.set_version_flag("--version", "tandem " TANDEM_VERSION, "Print the version");
  app.require_subcommand(0, 1);
  bool goal_given = false;
  add_commands(app, invocation, goal_given);
  app.footer(
      "Try: tandem generate Qwen/Qwen2.5-0.5B-Instruct -p Hello\n     tandem COMMAND --help");

  constexpr const char* kCommands =
      "use generate, chat, serve, batch, tokenize, bench, plan or doctor, or see tandem --help";
  if (arguments.empty()) refuse("no command was given; {}", kCommands);
  const std::string& name = arguments[0];
  const auto is_named = [&](const CLI::App* command) { return command->get_name() == name; };
  if (name != "-h" && name != "--help" && name != "--version" &&
      std::as_const(app).get_subcommands(is_named).empty()) {
    refuse("\"{}\" is not a command; {}", name, kCommands);
  }
  try {
    parse_with_settings(app, respelled(arguments), invocation.ignored_flags);
  } catch (const CLI::CallForHelp&) {
    return {.reply = help_of(app)};
  } catch (const CLI::CallForVersion& version) {
    return {.reply = std::string(version.what()) + "\n"};
  }
  const bool many = is_among(name, {"serve", "batch"}) || invocation.bench.batch_size > 1 ||
                    invocation.plan.batch_size > 1;
  if (many && !goal_given) invocation.engine.optimize_for = Goal::kThroughput;
  settle(invocation);
  if (invocation.engine.model.empty() && invocation.command != doctor &&
      invocation.command != bench_server) {
    refuse(
        "no model was given; name a folder or hub id, as in: tandem {} Qwen/Qwen2.5-0.5B-Instruct",
        name);
  }
  return invocation;
}

}  // namespace tandem::cli
