#include "launcher/arguments.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <optional>

#include "core/error.hpp"
#include "util/strings.hpp"

namespace tandem::cli {
namespace {

using Arguments = std::vector<std::string>;

std::string option_name(const std::string& argument) {
  return argument.substr(0, argument.find('='));
}

/// Of options that mean the same here.
constexpr std::pair<std::string_view, std::string_view> kOtherNames[] = {
    {"--context-length", "--max-model-len"},
    {"--max-running-requests", "--max-num-seqs"},
    {"--chunked-prefill-size", "--max-num-batched-tokens"},
    {"--mem-fraction-static", "--gpu-memory-utilization"},
    {"--disable-cuda-graph", "--enforce-eager"},
    {"--disable-radix-cache", "--no-enable-prefix-caching"},
    {"--json-model-override-args", "--hf-overrides"},
    {"--tokenizer-path", "--tokenizer"},
    {"--disable-uvicorn-access-log", "--disable-log-requests"},
    {"--no-enable-log-requests", "--disable-log-requests"},
    {"--log-requests", "--enable-log-requests"},
    {"-q", "--quantization"},
    {"--random-input-len", "--input-len"},
    {"--random-output-len", "--output-len"},
    {"--enable-ep-moe", "--enable-expert-parallel"}};

std::string respell(const std::string& argument) {
  std::string name = option_name(argument);
  const std::string value = argument.substr(name.size());
  if (is_among(name, {"-tp", "-pp", "-dp"})) return "-" + argument;
  if (name.starts_with("--")) std::ranges::replace(name, '_', '-');
  for (const auto& [theirs, ours] : kOtherNames) {
    if (name == theirs) name = ours;
  }
  return name + value;
}

/// The index of `option`, skipping free text.
std::optional<size_t> find_option(const Arguments& arguments, std::string_view option) {
  for (size_t i = 0; i < arguments.size(); i += takes_text(arguments[i]) ? 2 : 1) {
    if (option_name(arguments[i]) == option) return i;
  }
  return std::nullopt;
}

}  // namespace

bool takes_text(const std::string& argument) {
  return is_among(argument, {"-p", "--prompt", "--system", "--stop"});
}

std::optional<std::string> value_of(const Arguments& arguments, std::string_view option) {
  const std::optional<size_t> at = find_option(arguments, option);
  if (!at) return std::nullopt;
  if (arguments[*at] != option) return arguments[*at].substr(option.size() + 1);
  return *at + 1 < arguments.size() ? std::optional(arguments[*at + 1]) : std::nullopt;
}

void refuse_per_node_flags(const Arguments& arguments) {
  const auto count_of = [&](std::string_view option, long fallback) {
    const long count = std::strtol(value_of(arguments, option).value_or("").c_str(), nullptr, 10);
    return count > 0 && count <= 4096 ? count : fallback;
  };
  for (const char* flag : {"--nnodes", "--node-rank", "--dist-init-addr"}) {
    if (!find_option(arguments, flag)) continue;
    const long nodes = count_of("--nnodes", 2);
    const long ranks =
        count_of("--tensor-parallel-size", count_of("--tp-size", count_of("--tp", 1))) *
        count_of("--pipeline-parallel-size", count_of("--pp-size", count_of("--pp", 1)));
    const std::string each = ranks / nodes > 1 ? fmt::format(":{}", ranks / nodes) : "";
    const std::string address = value_of(arguments, "--dist-init-addr").value_or("HOST1");
    std::string hosts = address.substr(0, address.find(':')) + each;
    for (long node = 2; node <= nodes; ++node) hosts += fmt::format(",HOST{}{}", node, each);
    refuse("{} is not needed, as one command starts every node; run it once, with --hosts {}", flag,
           hosts);
  }
}

Arguments respelled(const Arguments& arguments) {
  Arguments words;
  bool is_text = false;
  for (const std::string& argument : arguments) {
    words.push_back(is_text ? argument : respell(argument));
    is_text = !is_text && takes_text(argument);
  }
  return words;
}

int parse_tokens(const std::string& text, const char* option) {
  char* unit = nullptr;
  const double number = std::strtod(text.c_str(), &unit);
  constexpr std::pair<std::string_view, double> kUnits[] = {
      {"", 1}, {"k", 1e3}, {"K", 1 << 10}, {"m", 1e6}, {"M", 1 << 20}};
  for (const auto& [name, factor] : kUnits) {
    const double count = std::round(number * factor);
    const bool whole = std::abs(number * factor - count) < 1e-6 && std::abs(count) <= INT32_MAX;
    if (name == unit && unit != text.c_str() && whole) return static_cast<int>(count);
  }
  refuse("{} is \"{}\"; give a whole number, as in 4096, 32k for 32,000 or 32K for 32,768", option,
         text);
}

uint64_t parse_size(const std::string& text, const char* option) {
  char* unit = nullptr;
  double bytes = std::strtod(text.c_str(), &unit);
  try {  // CLI11 knows the units, but takes no fraction
    std::string factor = "1 " + std::string(unit);
    CLI::AsSizeValue(/*kb_is_1000=*/false)(factor);
    bytes *= std::stod(factor);
  } catch (const CLI::ValidationError&) {
    bytes = 0;
  }
  if (!(bytes >= 1 && bytes < 0x1p63)) {
    refuse("{}: \"{}\" is not a size; write it as 12G or 512M", option, text);
  }
  return static_cast<uint64_t>(bytes);
}

}  // namespace tandem::cli
