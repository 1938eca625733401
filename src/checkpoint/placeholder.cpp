#include "checkpoint/placeholder.hpp"

#include "core/error.hpp"

namespace tandem {

void refuse_placeholder(const std::filesystem::path& file, std::string_view start) {
  if (start.empty()) refuse("{} is empty; delete it and download it again", file.string());
  if (start.starts_with("version https://git-lfs")) {
    refuse("{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
           file.string());
  }
  if (start.starts_with("/annex/objects/")) {
    refuse("{} is a git-annex pointer, not the file itself; run `git annex get` in its folder",
           file.string());
  }
  for (const std::string_view tag : {"<!DOCTYPE", "<!doctype", "<html", "<HTML"}) {
    if (start.starts_with(tag)) {
      refuse(
          "{} is a web page, not the file itself; download it again, from the address that has "
          "/resolve/ in place of /blob/",
          file.string());
    }
  }
}

}  // namespace tandem
