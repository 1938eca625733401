#include "checkpoint/module_patterns.hpp"

#include <fnmatch.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>

#include "checkpoint/aliases.hpp"

namespace tandem {

/// One that PCRE2 cannot compile, or that backtracks for long, matches nothing.
struct ModulePatterns::Regex {
  explicit Regex(const std::string& source) {
    const std::string bounded = "(*LIMIT_MATCH=10000)" + source;
    int error = 0;
    PCRE2_SIZE offset = 0;
    code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(bounded.data()), bounded.size(),
                             PCRE2_ANCHORED, &error, &offset, nullptr));
  }

  bool match(const std::string& text) const {
    const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> found(
        pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    return pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), 0, 0,
                       found.get(), nullptr) >= 0;
  }

  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code{nullptr, pcre2_code_free};
};

void ModulePatterns::add(const std::string& pattern) {
  if (pattern.starts_with("re:")) {
    regexes_.push_back(std::make_shared<Regex>(pattern.substr(3)));
  } else if (pattern.find('*') != std::string::npos) {
    globs_.push_back(without_language_model(pattern));
  } else {
    names_.push_back("." + without_language_model(pattern) + ".");
  }
}

bool ModulePatterns::match(const std::string& module) const {
  using std::ranges::any_of;
  const std::string dotted = "." + module + ".";
  const std::string nested =
      module.starts_with("model.") ? "model.language_model" + module.substr(5) : module;
  return any_of(names_, [&](auto& name) { return dotted.find(name) != std::string::npos; }) ||
         any_of(globs_,
                [&](auto& glob) { return fnmatch(glob.c_str(), module.c_str(), 0) == 0; }) ||
         any_of(regexes_,
                [&](auto& regex) { return regex->match(module) || regex->match(nested); });
}

}  // namespace tandem
