// locate_model as a program, so that tests can run it against a mock hub:
//   locate_driver MODEL [everything|description] [REVISION]
// It prints the folder and the commit; logs, progress and errors go to stderr.

#include <fmt/format.h>

#include <string>
#include <vector>

#include "checkpoint/locate.hpp"
#include "tandem/error.hpp"

int main(int argc, char** argv) {
  using namespace tandem;
  std::vector<std::string> arguments(argv + 1, argv + argc);
  arguments.resize(3);
  const Reporter reporter{
      [](LogLevel, std::string_view line) { fmt::print(stderr, "log: {}\n", line); },
      [](const Progress& progress) {
        fmt::print(stderr, "progress: {} {}/{}\n", progress.task, progress.done_bytes,
                   progress.total_bytes);
      }};
  const ModelFiles files =
      arguments[1] == "description" ? ModelFiles::kDescription : ModelFiles::kEverything;
  try {
    const ModelFolder folder = locate_model(arguments[0], arguments[2], files, reporter);
    fmt::print("{}\n{}\n", folder.path.string(), folder.commit);
    return 0;
  } catch (const Error& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return error.kind() == ErrorKind::kInput ? 2 : 1;
  }
}
