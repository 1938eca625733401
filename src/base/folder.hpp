#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace tandem {

/// Whether anything is at `path`, if only a dangling link.
bool is_present(const std::filesystem::path& path);

/// The sorted names in `folder` that end in `suffix`. None if it cannot be listed.
std::vector<std::string> names_in(const std::filesystem::path& folder,
                                  std::string_view suffix = "");

}  // namespace tandem
