#pragma once

#include "checkpoint/checkpoint.hpp"
#include "comm/communicator.hpp"
#include "comm/control.hpp"
#include "core/dtype.hpp"
#include "parallel/layout.hpp"
#include "tandem/options.hpp"

namespace tandem {

/// Refuses options that are wrong for any model.
void check_options(const EngineOptions& options);

/// Refuses a `max_model_len` beyond the `context` that `config_file` gives.
void check_context(const EngineOptions& options, int64_t context, const std::string& config_file);

/// Refuses ranks that would not stay in step, naming the setting and both values. Collective.
void check_ranks_agree(const EngineOptions& options, const ModelShape& shape, int64_t context,
                       DType type, Control& control);

/// The same for speculation, which decides what the ranks open together.
void check_speculation_agrees(const EngineOptions& options, Control& control);

/// Collective. It comes first, as other builds may not understand anything else.
void check_builds_agree(Control& control);
/// Compares the contents of each rank's copy of the model, wherever it lies. Collective.
void check_copies_agree(const std::filesystem::path& folder, const Checkpoint& checkpoint,
                        Control& control);
/// Refuses a host that lacks the memory for its GPU ranks' staging buffers and libraries.
void check_host_memory(const Control& control);
/// Runs an all-reduce with a known answer, in a group of two or more over host memory.
void check_sum(Communicator& group, int member, int members);

}  // namespace tandem
