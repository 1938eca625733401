// Linked in place of src/backend/cuda/shared_library.cpp: it "loads" the stand-ins.

#include "backend/cuda/shared_library.hpp"

#include <cstdlib>

#include "core/error.hpp"
#include "tests/emulator/libraries/exports.hpp"

namespace tandem {
namespace {

const emulator::Exports* find_stand_in(std::string_view soname) {
  const char* missing = std::getenv("TANDEM_EMULATOR_MISSING");
  if (missing != nullptr && *missing != '\0' && soname.starts_with(missing)) return nullptr;
  if (soname.starts_with("libcublas.so")) return &emulator::cublas_exports();
#ifdef TANDEM_EMULATE_NCCL
  if (soname.starts_with("libnccl.so")) return &emulator::nccl_exports();
#endif
  return nullptr;
}

}  // namespace

SharedLibrary::SharedLibrary(const std::vector<std::string>& sonames, std::string_view remedy)
    : remedy_(remedy) {
  for (const std::string& soname : sonames) {
    handle_ = const_cast<emulator::Exports*>(find_stand_in(soname));
    if (handle_ != nullptr) {
      soname_ = soname;
      return;
    }
  }
  fail(ErrorKind::kDevice, "cannot load {}: the emulated machine lacks it; {}", sonames.at(0),
       remedy_);
}

void* SharedLibrary::address_of(const char* symbol) const {
  const auto& exports = *static_cast<const emulator::Exports*>(handle_);
  const auto found = exports.find(symbol);
  if (found == exports.end()) {
    fail(ErrorKind::kDevice, "the emulated {} has no function {}; add it to tests/emulator",
         soname_, symbol);
  }
  return found->second;
}

}  // namespace tandem
