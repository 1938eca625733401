#include "base/model_file.hpp"

#include "base/error.hpp"
#include "base/text_file.hpp"

namespace tandem {

namespace fs = std::filesystem;

std::string read_model_file(const fs::path& path, size_t max_bytes) {
  std::error_code error;  // reading gives the system's reason
  if (fs::is_other(path, error)) {
    refuse("{} is not a regular file; put the model's own file in its place", path.string());
  }
  if (const uintmax_t bytes = fs::file_size(path, error); !error && bytes > max_bytes) {
    refuse("{} has {} bytes, over the limit of {} MiB; restore the model's own file", path.string(),
           bytes, max_bytes >> 20);
  }
  return read_text_file(path);
}

}  // namespace tandem
