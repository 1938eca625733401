// What the system tells a process about itself.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace tandem {

/// An environment variable that is set and not empty.
std::optional<std::string> environment(const char* name);

std::string host_name();

/// Lifts the limit on open files, usually 1024, as far as is allowed, and returns it.
size_t raise_file_limit();

/// The word after `label` in a file such as /proc/self/status, or with no label its first word.
/// Empty if there is none.
std::string word_after(const std::filesystem::path& file, std::string_view label = {});

}  // namespace tandem
