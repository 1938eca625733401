#pragma once

#include <filesystem>
#include <string_view>

namespace tandem {

/// Refuses what a failed download leaves in a file's place: nothing, a Git LFS or git-annex
/// pointer, or a web page. `start` is the file's contents, or their first few hundred bytes.
void refuse_placeholder(const std::filesystem::path& file, std::string_view start);

}  // namespace tandem
