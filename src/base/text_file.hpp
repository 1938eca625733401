#pragma once

#include <filesystem>
#include <string>

namespace tandem {

/// The bytes of a file or pipe. Refuses, with the system's reason, what cannot be read.
std::string read_file(const std::filesystem::path& path);

/// A file that a person may have saved, as UTF-8 with LF line ends and no byte-order mark.
/// UTF-16 with a mark, which Windows PowerShell writes, is converted.
std::string read_text_file(const std::filesystem::path& path);

}  // namespace tandem
