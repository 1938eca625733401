#include "launcher/secrets.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "util/process.hpp"
#include "util/strings.hpp"

namespace tandem::cli {
namespace {

constexpr std::string_view kKeyReference = "$TANDEM_ARGUMENT_";

/// Calls visit(index, offset) for where each value of --api-key begins.
void for_each_key(const std::vector<std::string>& arguments, const auto& visit) {
  bool in_list = false;
  bool value_is_due = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string name = arguments[i].substr(0, arguments[i].find('='));
    if (value_is_due || (in_list && !name.starts_with('-'))) {
      value_is_due = false;
      visit(i, 0);
      continue;
    }
    in_list = is_among(name, {"--api-key", "--api_key"});
    value_is_due = in_list && name == arguments[i];
    if (in_list && !value_is_due) visit(i, name.size() + 1);
  }
}

}  // namespace

std::vector<std::string> take_arguments(int argc, char** argv) {
  std::vector<std::string> arguments(argv + 1, argv + argc);
  for_each_key(arguments, [&](size_t index, size_t offset) {
    char* shown = argv[index + 1] + offset;
    if (std::string_view(shown).starts_with(kKeyReference)) {
      arguments[index].resize(offset);
      arguments[index] += environment(shown + 1).value_or("");
    }
    std::fill_n(shown, std::strlen(shown), '*');
  });
  return arguments;
}

std::vector<std::string> keys_in_environment(std::vector<std::string> arguments) {
  for_each_key(arguments, [&](size_t index, size_t offset) {
    const std::string reference = fmt::format("{}{}", kKeyReference, index);
    setenv(reference.c_str() + 1, arguments[index].c_str() + offset, 1);
    arguments[index].resize(offset);
    arguments[index] += reference;
  });
  return arguments;
}

}  // namespace tandem::cli
