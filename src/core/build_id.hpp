#pragma once

namespace tandem {

/// The version, and a hash of the source that was compiled.
const char* build_id();

}  // namespace tandem
