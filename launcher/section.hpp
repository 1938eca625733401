// For command_line.cpp alone, as CLI11 is slow to compile.
#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <utility>

#include "core/error.hpp"
#include "launcher/arguments.hpp"
#include "util/strings.hpp"

namespace tandem::cli {

/// Adds options under one heading of a command's help.
class Section {
 public:
  Section(CLI::App& command, std::string heading)
      : command_(command), heading_(std::move(heading)) {}

  /// Calls `use` with the option's last value.
  void option(const std::string& names, const char* type, const std::string& help,
              const std::function<void(const std::string&)>& use) {
    command_.add_option_function<std::string>(names, use, help)
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast)
        ->type_name(type)
        ->group(heading_);
  }

  template <typename Target>
  void text(const std::string& names, const char* type, Target& target, const std::string& help) {
    option(names, type, help, [&target](const std::string& value) { target = value; });
  }

  template <typename Number, typename Target>
  void number(const std::string& names, Target& target, const std::string& help) {
    constexpr bool kWhole = std::is_integral_v<Number>;
    option(names, kWhole ? "N" : "X", help, [&target, names](const std::string& value) {
      Number parsed{};
      const auto result = std::from_chars(value.data(), value.data() + value.size(), parsed);
      if (result.ec != std::errc() || result.ptr != value.data() + value.size()) {
        refuse("{} is \"{}\"; give a {}number{}", long_name(names), value, kWhole ? "whole " : "",
               result.ec == std::errc::result_out_of_range ? " nearer to zero" : "");
      }
      target = parsed;
    });
  }

  template <typename Target>
  void tokens(const char* name, Target& target, const std::string& help) {
    option(name, "N", help,
           [&target, name](const std::string& value) { target = parse_tokens(value, name); });
  }

  template <typename Value>
  void choice(const std::string& name, Value& target,
              const std::vector<std::pair<std::string, Value>>& choices, const char* shown,
              const std::string& help) {
    option(name, shown, help, [&target, name, choices, shown](const std::string& value) {
      const auto chosen =
          std::ranges::find(choices, lower_case(value), &std::pair<std::string, Value>::first);
      if (chosen == choices.end()) refuse("{} is \"{}\"; give one of {}", name, value, shown);
      target = chosen->second;
    });
  }

  /// Takes one or more values, and may be repeated.
  void list(const std::string& name, const char* type, std::vector<std::string>& target,
            const std::string& help) {
    command_.add_option(name, target, help)->type_name(type)->group(heading_);
  }

  void flag(const std::string& name, bool& target, const std::string& help) {
    command_.add_flag(name, target, help)->group(heading_);
  }
  /// An option whose value is read elsewhere, or never. With no `type` it takes none.
  void accepted(const std::string& name, const char* type = nullptr, const std::string& help = "") {
    if (type != nullptr) return option(name, type, help, [](const std::string&) {});
    command_.add_flag(name)->description(help)->group(heading_);
  }

 private:
  static std::string long_name(const std::string& names) {
    const size_t begin = names.find("--");
    return names.substr(begin, names.find(',', begin) - begin);
  }

  CLI::App& command_;
  std::string heading_;
};

}  // namespace tandem::cli
