// Runs a target over a folder of inputs, with no fuzzer. Exactly those named refused-* must fail.

#include <fmt/format.h>

#include "tests/fuzz/target.hpp"
#include "util/files.hpp"

int main(int count, char** arguments) {
  if (count != 2) {
    fmt::print(stderr, "usage: {} FOLDER\n", arguments[0]);
    return 2;
  }
  int right = 0;
  int wrong = 0;
  for (const auto& entry : std::filesystem::directory_iterator(arguments[1])) {
    const std::string name = entry.path().filename();
    fmt::print(stderr, "{}: ", name);
    const bool accepted = tandem::fuzz::accepts(tandem::read_file(entry.path()));
    const bool as_named = accepted != name.starts_with("refused-");
    fmt::print(stderr, "{}{}\n", accepted ? "accepted" : "refused", as_named ? "" : ", WRONGLY");
    ++(as_named ? right : wrong);
  }
  return right > 0 && wrong == 0 ? 0 : 1;
}
