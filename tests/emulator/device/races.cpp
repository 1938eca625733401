#include "tests/emulator/device/races.hpp"

#include "tests/emulator/device/block.hpp"

namespace tandem::emulator {

const char* verb(AccessKind kind) {
  return kind == AccessKind::kRead ? "reads" : kind == AccessKind::kWrite ? "writes" : "updates";
}

void Barriers::report(const Access& earlier, const Access& later, const char* memory) {
  kernel_fault("{} {} memory that thread {} {}, with no barrier between them", verb(later.kind),
               memory, earlier.thread, verb(earlier.kind));
}

}  // namespace tandem::emulator
