#pragma once

#include <memory>
#include <string>
#include <vector>

namespace tandem {

/// Modules, as a quantisation config lists them.
class ModulePatterns {
 public:
  /// Consecutive parts of a dotted name, a glob, or after "re:" a regular expression.
  void add(const std::string& pattern);
  bool match(const std::string& module) const;

 private:
  struct Regex;

  std::vector<std::string> names_;  // each between dots
  std::vector<std::string> globs_;
  std::vector<std::shared_ptr<const Regex>> regexes_;
};

}  // namespace tandem
