#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

namespace tandem::test {

/// A fresh folder, removed with its contents on destruction.
class TempFolder {
 public:
  TempFolder();
  ~TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  /// Creates `name`, and its parent folders, and returns its full path.
  std::filesystem::path write(const std::filesystem::path& name, std::string_view contents) const;

 private:
  std::filesystem::path path_;
};

/// The trained toy checkpoint that ships with the source.
std::filesystem::path demo_model();

/// The folder of published configs and tokenizers named by TANDEM_TEST_MODELS, if that is set.
std::optional<std::filesystem::path> published_models();

}  // namespace tandem::test
