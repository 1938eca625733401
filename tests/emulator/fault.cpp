#include "tests/emulator/fault.hpp"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace tandem::emulator {

void print_finding(const std::string& message) {
  fmt::print(stderr, "CUDA emulator: {}\n", message);
}

void abort_with(const std::string& message) {
  print_finding(message);
  std::abort();
}

std::string source_of(const void* instruction) {
  Dl_info info{};
  link_map* module = nullptr;
  if (dladdr1(instruction, &info, reinterpret_cast<void**>(&module), RTLD_DL_LINKMAP) == 0) {
    return fmt::format("{}", instruction);
  }
  const std::string file =
      *module->l_name != '\0' ? module->l_name : fmt::format("/proc/{}/exe", getpid());
  const uintptr_t offset = reinterpret_cast<uintptr_t>(instruction) - module->l_addr;
  const std::string command = fmt::format("addr2line -Cfips -e '{}' {:#x} 2>&-", file, offset);

  std::string text;
  if (FILE* pipe = popen(command.c_str(), "r")) {
    for (int c = std::fgetc(pipe); c != EOF; c = std::fgetc(pipe)) text += static_cast<char>(c);
    pclose(pipe);
  }
  if (text.empty()) return fmt::format("{}+{:#x}", info.dli_fname, offset);
  text.pop_back();
  return text;
}

}  // namespace tandem::emulator
