#pragma once

#include <map>
#include <string_view>

namespace tandem::emulator {

/// A stand-in's functions, under the names by which the real library exports them.
using Exports = std::map<std::string_view, void*>;

const Exports& cublas_exports();
const Exports& nccl_exports();

}  // namespace tandem::emulator

#define EXPORTED(function) Exports::value_type(#function, reinterpret_cast<void*>(&(function)))
