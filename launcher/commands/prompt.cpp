#include "launcher/commands/answer.hpp"

#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <sstream>

#include "core/request_limits.hpp"
#include "launcher/log.hpp"
#include "launcher/mpi/launch_context.hpp"
#include "util/files.hpp"
#include "util/strings.hpp"

namespace tandem::cli {
namespace {

std::string read_whole(const std::string& path) {
  return read_text_file(path == "-" ? "/dev/stdin" : path);
}

/// Blank lines around the text, and the last line's end, are the editor's and not the author's.
std::string read_input(const std::string& path) {
  std::string text = read_whole(path);
  constexpr const char* kBlank = " \t\n";
  const size_t last = text.find_last_not_of(kBlank);
  if (last == std::string::npos) refuse("{} is empty; write the prompt in it", path);
  text.resize(std::min(text.find('\n', last), text.size()));
  return text.substr(text.rfind('\n', text.find_first_not_of(kBlank)) + 1);
}

/// Checked here, where the file's name is known and no model has been loaded yet.
std::string read_json_array(const std::string& path, const char* example) {
  std::string text = read_input(path);
  try {
    const auto keep_nothing_deep = [](int depth, auto, auto&) { return depth < 1; };
    if (!nlohmann::json::parse(text, keep_nothing_deep).is_array()) {
      refuse("{} is not a JSON array; write it as {}", path, example);
    }
  } catch (const nlohmann::json::exception& error) {
    refuse("{} is not valid JSON: {}; write it as {}", path, json_problem(error.what()), example);
  }
  return text;
}

std::vector<TokenId> parse_ids(std::string list) {
  std::ranges::replace_if(
      list, [](char c) { return c == ',' || c == '[' || c == ']'; }, ' ');
  std::istringstream words(list);
  std::vector<TokenId> ids;
  for (std::string word; words >> word;) {
    const auto parsed = std::from_chars(word.data(), word.data() + word.size(), ids.emplace_back());
    if (parsed.ec != std::errc() || parsed.ptr != word.data() + word.size()) {
      refuse("--prompt-ids: \"{}\" is not a token id; write them as 1,2,3", word);
    }
  }
  if (ids.empty()) refuse("--prompt-ids is empty; write ids as 1,2,3");
  return ids;
}

void read_constraint(const PromptOptions& prompt, StructuredOutputs& outputs) {
  const auto read = [](const std::string& path) {
    std::string text = read_whole(path);
    if (trimmed(text).empty()) refuse("{} is empty; write the schema or grammar in it", path);
    return text;
  };
  if (const auto& schema = prompt.json_schema) {
    outputs.json = trimmed(*schema).starts_with('{') ? *schema : read(*schema);
  }
  if (prompt.grammar_file) outputs.grammar = read(*prompt.grammar_file);
}

int count_sources(const PromptOptions& prompt) {
  return prompt.text.has_value() + prompt.file.has_value() + prompt.messages_file.has_value() +
         prompt.ids.has_value();
}

/// Waits for its first byte or its end.
bool stdin_has_text() {
  if (reaches_terminal(STDIN_FILENO)) return false;
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  if (poll(&input, 1, /*timeout=*/1000) == 0) {
    write_log(LogLevel::kInfo, "waiting for the prompt on stdin, as no -p was given");
    poll(&input, 1, -1);
  }
  int bytes = 0;
  return ioctl(STDIN_FILENO, FIONREAD, &bytes) == 0 && bytes > 0;
}

void check_combination(const Invocation& invocation, const PromptOptions& prompt) {
  const int sources = count_sources(prompt);
  if (sources != 1) {
    refuse("{} given; use one of -p, --prompt-file, --messages and --prompt-ids",
           sources == 0 ? "no prompt was" : "several prompts were");
  }
  if (prompt.messages_file && (prompt.raw || prompt.system)) {
    refuse("{} does not go with --messages; leave it out, and put all messages in the file",
           prompt.raw ? "--raw" : "--system");
  }
  const bool for_template =
      prompt.system || prompt.tools_file || !invocation.request.chat_template_kwargs_json.empty();
  if (for_template && (prompt.raw || prompt.ids)) {
    refuse(
        "--system, --tools and --chat-template-kwargs need the chat template, which {} skips; "
        "leave one out",
        prompt.raw ? "--raw" : "--prompt-ids");
  }
}

}  // namespace

Request request_without_prompt(const Invocation& invocation) {
  Request request = invocation.request;
  request.top_logprobs = invocation.logprobs.value_or(0);
  check_settings(request);
  if (const auto& file = invocation.prompt.tools_file) {
    request.tools_json = read_json_array(*file, R"([{"type": "function", "function": {...}}])");
  }
  return request;
}

Request read_request(const Invocation& invocation) {
  PromptOptions prompt = invocation.prompt;
  if (count_sources(prompt) == 0 && stdin_has_text()) prompt.file = "-";
  check_combination(invocation, prompt);
  Request request = request_without_prompt(invocation);
  read_constraint(prompt, request.structured_outputs);
  if (prompt.ids) {
    request.prompt_token_ids = parse_ids(*prompt.ids);
  } else if (prompt.messages_file) {
    request.messages_json =
        read_json_array(*prompt.messages_file, R"([{"role": "user", "content": "Hi"}])");
  } else if (prompt.raw) {
    request.prompt = prompt.text ? *prompt.text : read_whole(*prompt.file);
    if (request.prompt.empty()) refuse("the prompt is empty; give some text to continue");
  } else {
    if (prompt.system) request.messages.push_back({"system", *prompt.system});
    request.messages.push_back({"user", prompt.text ? *prompt.text : read_input(*prompt.file)});
  }
  return request;
}

}  // namespace tandem::cli
