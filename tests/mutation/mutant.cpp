#include "tests/mutation/mutant.hpp"

#include <cstdio>
#include <string>
#include <vector>

#include "tests/emulator/device/block.hpp"
#include "util/process.hpp"

namespace tandem::mutant {

bool is_on(int id) {
  static const int active = std::stoi(environment("TANDEM_MUTANT").value_or("-1"));
  if (emulator::running.launch == nullptr) return false;  // host code shares some helpers
  static std::vector<bool> noted(size_t{1} << 16);
  if (active < 0 && !noted.at(id)) {
    noted[id] = true;
    std::printf("\nmutant differs: %d\n", id);
  }
  return id == active;
}

bool declare(int id) {
  if (environment("TANDEM_LIST_MUTANTS")) std::printf("mutant exists: %d\n", id);
  return true;
}

}  // namespace tandem::mutant
