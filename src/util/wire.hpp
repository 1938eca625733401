#pragma once

// The form in which values travel between ranks, which all run the same build. One function
// template lists a type's fields, and serves both a WireWriter and a WireReader.

#include <cstdint>
#include <string>
#include <string_view>

#include "core/error.hpp"

namespace tandem {

class WireWriter {
 public:
  explicit WireWriter(std::string& bytes) : bytes_(bytes) {}

  template <typename T>
  void run(const T* values, size_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    if (count > 0) bytes_.append(reinterpret_cast<const char*>(values), count * sizeof(T));
  }
  void values(const auto&... fields) { (run(&fields, 1), ...); }
  /// A list's length, which the reader resizes it to.
  void length(const auto& list) { values(static_cast<uint32_t>(list.size())); }
  void lists(const auto&... all) { ((length(all), run(all.data(), all.size())), ...); }
  /// Whether an optional has a value, which the reader makes room for.
  bool present(const auto& optional) {
    values(optional.has_value());
    return optional.has_value();
  }

 private:
  std::string& bytes_;
};

class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : bytes_(bytes) {}

  template <typename T>
  void run(T* values, size_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    require(count * sizeof(T));
    if (count > 0)
      bytes_.remove_prefix(bytes_.copy(reinterpret_cast<char*>(values), count * sizeof(T)));
  }
  void values(auto&... fields) { (run(&fields, 1), ...); }
  void length(auto& list) {
    uint32_t count = 0;
    values(count);
    require(count);
    list.resize(count);
  }
  void lists(auto&... all) { ((length(all), run(all.data(), all.size())), ...); }
  bool present(auto& optional) {
    bool has_value = false;
    values(has_value);
    if (has_value) optional.emplace();
    return has_value;
  }

 private:
  void require(size_t bytes) const {
    if (bytes <= bytes_.size()) return;
    fail(ErrorKind::kRank, "a rank sent a message in another format; run one build on all hosts");
  }

  std::string_view bytes_;
};

}  // namespace tandem
