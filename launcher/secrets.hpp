#pragma once

// API keys stay out of the arguments that `ps` shows.

#include <string>
#include <vector>

namespace tandem::cli {

/// The command line, with the keys that `keys_in_environment` took out of it. It overwrites those
/// in `argv`.
std::vector<std::string> take_arguments(int argc, char** argv);

/// Moves each key to a TANDEM_ variable, and leaves its name.
std::vector<std::string> keys_in_environment(std::vector<std::string> arguments);

}  // namespace tandem::cli
