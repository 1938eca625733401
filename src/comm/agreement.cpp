#include "comm/agreement.hpp"

#include <map>
#include <sstream>

#include "base/error.hpp"

namespace tandem {

void require_agreement(Control& control, const std::vector<Setting>& settings,
                       std::string_view remedy) {
  // As text, which reads the same in every build.
  std::string lines;
  for (const Setting& setting : settings) lines += setting.name + '\n' + setting.value + '\n';
  const std::vector<std::string> all = control.all_gather(lines);

  std::map<std::string, std::pair<std::string, int>> first_seen;
  for (int rank = 0; rank < control.size(); ++rank) {
    std::istringstream theirs(all[rank]);
    for (Setting one; std::getline(theirs, one.name) && std::getline(theirs, one.value);) {
      const auto& [value, holder] = first_seen.try_emplace(one.name, one.value, rank).first->second;
      if (value == one.value) continue;
      refuse("{} is \"{}\" on {} but \"{}\" on {}; {}", one.name, value, control.describe(holder),
             one.value, control.describe(rank), remedy);
    }
  }
}

}  // namespace tandem
