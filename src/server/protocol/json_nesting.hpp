#pragma once

namespace tandem::server {

/// Follows JSON text a byte at a time, far enough to tell strings from structure.
class JsonNesting {
 public:
  /// Whether `byte` lies outside every string.
  bool push(char byte) {
    if (in_string_) {
      // No string holds a line break, so one unclosed quote does not swallow all that follows.
      in_string_ = byte != '\n' && (escaped_ || byte != '"');
      escaped_ = !escaped_ && byte == '\\';
      return false;
    }
    in_string_ = byte == '"';
    if (byte == '{' || byte == '[') ++depth_;
    if (byte == '}' || byte == ']') --depth_;
    return !in_string_;
  }

  int depth() const { return depth_; }

 private:
  int depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

}  // namespace tandem::server
