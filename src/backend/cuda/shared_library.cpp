#include "backend/cuda/shared_library.hpp"

#include <dlfcn.h>

#include "base/error.hpp"

namespace tandem {

SharedLibrary::SharedLibrary(const std::vector<std::string>& sonames, std::string_view remedy)
    : remedy_(remedy) {
  std::string reasons;  // each starts with the file that the loader could not use
  for (const std::string& soname : sonames) {
    handle_ = dlopen(soname.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) {
      soname_ = soname;
      return;
    }
    reasons += fmt::format("{}{}", reasons.empty() ? "" : ", and ", dlerror());
  }
  fail(ErrorKind::kDevice, "cannot load {}; {}", reasons, remedy_);
}

void* SharedLibrary::address_of(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr) {
    fail(ErrorKind::kDevice, "{} has no function {}; {}", soname_, symbol, remedy_);
  }
  return address;
}

}  // namespace tandem
