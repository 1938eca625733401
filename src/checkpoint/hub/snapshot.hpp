#pragma once

#include <string>

#include "checkpoint/hub/settings.hpp"
#include "checkpoint/locate.hpp"

namespace tandem::hub {

/// The cached snapshot of `model` at `revision`, after downloading whichever of `files` it lacks.
ModelFolder obtain_snapshot(const std::string& model, const std::string& revision,
                            const std::string& commit, ModelFiles files, const Settings& settings,
                            const Reporter& reporter);

}  // namespace tandem::hub
