#include "backend/cuda/shared_library.hpp"

#include <dlfcn.h>
#include <glob.h>

#include "core/error.hpp"
#include "util/process.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

/// The absolute paths in a variable such as PATH. Code is never loaded from the working folder.
std::vector<std::string> folders_in(const char* variable) {
  std::vector<std::string> folders = entries_of(environment(variable).value_or(""), ':');
  std::erase_if(folders, [](const std::string& folder) { return !folder.starts_with('/'); });
  return folders;
}

/// Patterns for the folders where a toolkit or pip keeps NVIDIA's libraries, unknown to the loader.
std::vector<std::string> nvidia_folders() {
  std::vector<std::string> prefixes;
  const auto add = [&](const char* variable, const char* suffix) {
    for (const std::string& folder : folders_in(variable)) prefixes.push_back(folder + suffix);
  };
  for (const char* name : {"CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"}) add(name, "");
  add("PATH", "/..");  // wherever nvcc or python3 is
  add("HOME", "/.local");
  add("HOME", "/.pyenv/versions/*");
  prefixes.insert(prefixes.end(), {"/usr/local/cuda*", "/usr/local", "/usr"});

  // Up to CUDA 12 each wheel has its own folder, such as nvidia/cublas. Later most share
  // nvidia/cu13.
  constexpr const char* kInWheels = "/nvidia/*/lib";
  std::vector<std::string> patterns;
  for (const std::string& folder : folders_in("PYTHONPATH")) patterns.push_back(folder + kInWheels);
  for (const std::string& prefix : prefixes) {
    patterns.insert(patterns.end(), {prefix + "/lib64", prefix + "/lib",
                                     prefix + "/lib/python3*/*-packages" + kInWheels});
  }
  return patterns;
}

std::vector<std::string> files_matching(const std::string& pattern) {
  glob_t found{};
  glob(pattern.c_str(), 0, nullptr, &found);
  std::vector<std::string> files(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return files;
}

}  // namespace

SharedLibrary::SharedLibrary(const std::vector<std::string>& sonames, std::string_view remedy)
    : remedy_(remedy) {
  std::string reasons;  // each starts with the file that the loader could not use
  const auto loads = [&](const std::string& file) {
    soname_ = file;
    handle_ = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return true;
    reasons += fmt::format("{}{}", reasons.empty() ? "" : ", and ", dlerror());
    return false;
  };
  for (const std::string& soname : sonames) {
    if (loads(soname)) return;
  }
  for (const std::string& folder : nvidia_folders()) {
    for (const std::string& file : files_matching(folder + "/" + sonames.at(0))) {
      if (loads(file)) return;
    }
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
