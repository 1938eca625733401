#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tandem {

/// A JSON object from a model's folder. An absent key and null both read as nothing. A value of
/// the wrong type is refused with the file and the key.
class Config {
 public:
  /// What a multimodal model keeps in `text_config` reads as if it stood outside, unless that has
  /// the key too. The keys of `overrides`, a JSON object as for --hf-overrides, replace both.
  static Config load(const std::filesystem::path& file, std::string_view overrides = {});
  /// Messages call the text `name`.
  static Config parse(std::string_view text, std::string name);

  /// The file's path, for messages.
  const std::string& file() const;

  /// Whether the key is there, if only as null.
  bool has(std::string_view key) const;

  std::vector<std::string> keys() const;

  /// A whole number that must be present and between 1 and 2^31 - 1.
  int64_t size(std::string_view key) const;
  int64_t size(std::string_view key, int64_t fallback) const;

  std::optional<int64_t> integer(std::string_view key) const;
  std::optional<double> number(std::string_view key) const;
  std::optional<bool> flag(std::string_view key) const;
  std::optional<std::string> text(std::string_view key) const;
  /// As JSON, for a key that takes several types.
  std::string json(std::string_view key) const;
  /// An empty object also reads as nothing.
  std::optional<Config> object(std::string_view key) const;
  /// A list, or one value in its place.
  std::vector<int64_t> integers(std::string_view key) const;
  std::vector<std::string> texts(std::string_view key) const;

 private:
  struct Node;
  explicit Config(std::shared_ptr<const Node> node);

  std::shared_ptr<const Node> node_;
};

}  // namespace tandem
