#pragma once

#include <optional>
#include <string>
#include <vector>

namespace tandem {

/// What the user or the site has set for NCCL: in the environment, else in the file that
/// NCCL_CONF_FILE names or in ~/.nccl.conf, else in /etc/nccl.conf.
std::optional<std::string> nccl_setting(const char* name);

/// Gives a variable of NCCL's that `value`, unless it has a setting. NCCL prefers the environment
/// to its files, so a plain setenv would override them.
void set_nccl_default(const char* name, const std::string& value);

/// What to try when NCCL fails or hangs among ranks on these `hosts`, one for each rank.
std::string nccl_remedy(const std::vector<std::string>& hosts);

}  // namespace tandem
