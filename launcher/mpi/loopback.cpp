#include "launcher/mpi/mpirun.hpp"

#include <sys/mman.h>

#include <cstdlib>

#include "core/error.hpp"
#include "util/descriptor.hpp"
#include "util/process.hpp"

// The library made from loopback_bind.cpp travels inside the program, which can be copied alone.
asm(".pushsection .rodata\n"
    "loopback_bind_begin: .incbin \"" TANDEM_LOOPBACK_BIND
    "\"\n"
    "loopback_bind_end:\n"
    ".popsection");
extern "C" [[gnu::visibility("hidden")]] const char loopback_bind_begin[], loopback_bind_end[];

namespace tandem::cli {

std::vector<std::string> keep_mpirun_on_loopback() {
  const int library = memfd_create("loopback_bind", MFD_CLOEXEC);
  if (library < 0 || !write_all(library, {loopback_bind_begin, loopback_bind_end})) {
    fail(ErrorKind::kSystem, "cannot prepare mpirun: {}; start the ranks with your own mpirun",
         errno_text());
  }
  const std::string usual = environment("LD_PRELOAD").value_or(":");
  setenv("LD_PRELOAD", fmt::format("{}:/proc/{}/fd/{}", usual, getpid(), library).c_str(), 1);
  return {"-x", "LD_PRELOAD=" + usual};  // a server binds where it is told to
}

}  // namespace tandem::cli
