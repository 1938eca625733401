#pragma once

#include <termios.h>
#include <unistd.h>

#include <memory>
#include <optional>
#include <string>

struct editline;
struct history;

namespace tandem::cli {

/// Reads turns from the terminal on stdin with libedit. The history is never written to a file.
class LineEditor {
 public:
  LineEditor();

  /// Lines that are pasted together come as one. Nothing, at the end of the input.
  std::optional<std::string> read();

 private:
  std::unique_ptr<struct history, void (*)(struct history*)> history_;
  std::unique_ptr<editline, void (*)(editline*)> editor_;
};

/// For a process that may have to end while another of its threads is reading.
class TerminalMode {
 public:
  TerminalMode() : saved_(tcgetattr(STDIN_FILENO, &mode_) == 0) {}

  void restore() const {
    if (saved_) tcsetattr(STDIN_FILENO, TCSANOW, &mode_);
  }

 private:
  termios mode_{};
  bool saved_;
};

}  // namespace tandem::cli
