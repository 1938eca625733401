#pragma once

#include <string>
#include <vector>

namespace tandem::cli {

/// One key of a `--config` file.
struct FileSetting {
  std::string place;  ///< The file, the line and the key as typed.
  std::string option;
  std::vector<std::string> words;  ///< The option and its values, as a command line has them.
};

/// Leaves out keys that ask for nothing.
std::vector<FileSetting> read_settings_file(const std::string& path);

}  // namespace tandem::cli
