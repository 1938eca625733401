#pragma once

#include <filesystem>
#include <string>

#include "util/poll.hpp"

namespace tandem::hub {

/// What the environment says about the hub, with huggingface_hub's names and defaults.
struct Settings {
  std::filesystem::path cache;
  std::string endpoint;              // with no slash at the end
  std::string offline_variable;      // the one that forbids the network, if any does
  std::string token;                 // HF_TOKEN
  std::filesystem::path token_file;  // read only if there is no `token`
  std::string ca_file;
  std::string ca_folder;
  Seconds answer_timeout{};  // for a question about a file
  Seconds stall_timeout{};   // for the next byte of a download
  bool symlinks = true;
  bool progress = true;

  static Settings from_environment();

  /// Empty if the user has none.
  std::string bearer_token() const;
};

/// `path` with a leading ~ replaced, for those that no shell has seen.
std::filesystem::path expand_home(const std::string& path);

}  // namespace tandem::hub
