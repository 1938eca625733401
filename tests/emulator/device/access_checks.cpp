// The compiler calls these functions before each load and store of a kernel; see prelude.hpp.

#include <link.h>

#include <cstdint>
#include <cstring>
#include <span>

#include "tests/emulator/device/block.hpp"

namespace tandem::emulator {
namespace {

bool within(const void* address, const void* start, size_t bytes) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start) < bytes;
}

/// Whether `address` is in a read-only part of the program, as a kernel's constant tables are.
bool is_constant(const void* address) {
  thread_local std::span<const std::byte> last_segment;
  if (within(address, last_segment.data(), last_segment.size())) return true;
  const auto visit = [](dl_phdr_info* module, size_t, void* wanted) {
    for (const auto& segment : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
      const auto* start = reinterpret_cast<const std::byte*>(module->dlpi_addr + segment.p_vaddr);
      if (segment.p_type == PT_LOAD && (segment.p_flags & PF_W) == 0 &&
          within(wanted, start, segment.p_memsz)) {
        last_segment = {start, segment.p_memsz};
        return 1;
      }
    }
    return 0;
  };
  return dl_iterate_phdr(visit, const_cast<void*>(address)) != 0;
}

[[gnu::noinline]] void check_unusual(const void* address, size_t bytes, AccessKind kind) {
  const bool reads = kind == AccessKind::kRead;
  if (reads && is_constant(address)) return;
  const int device = running.launch->device;
  if (running.early) kernel_fault("touches device memory before it waits for earlier kernels");
  const std::string thread = stop_running_thread();
  abort_kernel(thread, fmt::format("on device {} {} {}", device, reads ? "reads" : "writes",
                                   running.memory->describe(address, bytes)));
}

/// False unless the running thread may use these bytes as device memory.
[[gnu::always_inline]] inline bool check_device(const void* address, size_t bytes,
                                                AccessKind kind) {
  const RunningThread& thread = running;
  const Allocation* allocation = thread.memory->find(address);
  if (allocation == nullptr || thread.early ||
      !allocation->serves(address, bytes, thread.launch->device) ||
      !allocation->view_holds(address, bytes)) {
    return false;
  }
  thread.races->check(*allocation, address, bytes, kind, thread.index);
  return true;
}

[[gnu::always_inline]] inline void check(const void* address, size_t bytes, AccessKind kind) {
  RunningThread& thread = running;
  if (thread.launch == nullptr || within(address, thread.stack.data(), thread.stack.size()) ||
      within(address, thread.launch->call.closure, thread.launch->call.closure_bytes)) {
    return;
  }
  thread.instruction = call_before(__builtin_return_address(0));
  if (thread.shared->contains(address)) {
    thread.shared->check(address, bytes, kind, thread.index);
  } else if (!check_device(address, bytes, kind)) {
    check_unusual(address, bytes, kind);
  }
}

// The records that -fsanitize=alignment and -fsanitize=bounds pass, as laid out by GCC and Clang.

struct SourceLocation {
  const char* file;
  uint32_t line;
  uint32_t column;
};

struct TypeDescriptor {
  uint16_t kind;
  uint16_t info;  // for an integer: log2 of its bits, shifted left, and 1 if it is signed

  const char* name() const { return reinterpret_cast<const char*>(this + 1); }
};

struct Misalignment {
  SourceLocation location;
  const TypeDescriptor* type;
  unsigned char log2_alignment;
};

struct BadIndex {
  SourceLocation location;
  const TypeDescriptor* array_type;
  const TypeDescriptor* index_type;
};

}  // namespace

void check_atomic(const void* address, size_t bytes) { check(address, bytes, AccessKind::kAtomic); }

void check_run(const char* name, const void* address, Space space, AccessKind kind,
               const void* instruction, size_t bytes) {
  running.instruction = instruction;
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) {
    kernel_fault("gives {} the misaligned address {}, which needs a multiple of {}", name, address,
                 bytes);
  }
  if (running.shared->contains(address) != (space == Space::kShared)) {
    kernel_fault("gives {} an address that is not in {} memory", name,
                 space == Space::kShared ? "shared" : "global");
  }
  if (space == Space::kShared) {
    running.shared->check(address, bytes, kind, running.index);
  } else if (!check_device(address, bytes, kind)) {
    check_unusual(address, bytes, kind);
  }
}

void check_prefetch(const void* address, size_t bytes) {
  kernel_work.prefetched_bytes += static_cast<int64_t>(bytes);
  running.instruction = call_before(__builtin_return_address(0));
  if ((reinterpret_cast<uintptr_t>(address) | bytes) % 16 != 0 ||
      !running.memory->reachable(address, bytes, running.launch->device)) {
    kernel_fault("prefetches {} bytes at {}, which are not whole runs of device memory", bytes,
                 address);
  }
}

extern "C" {

void tandem_emulator_read1(const void* address) { check(address, 1, AccessKind::kRead); }
void tandem_emulator_read2(const void* address) { check(address, 2, AccessKind::kRead); }
void tandem_emulator_read4(const void* address) { check(address, 4, AccessKind::kRead); }
void tandem_emulator_read8(const void* address) { check(address, 8, AccessKind::kRead); }
void tandem_emulator_read16(const void* address) { check(address, 16, AccessKind::kRead); }
void tandem_emulator_read_range(const void* address, size_t bytes) {
  check(address, bytes, AccessKind::kRead);
}

void tandem_emulator_write1(const void* address) { check(address, 1, AccessKind::kWrite); }
void tandem_emulator_write2(const void* address) { check(address, 2, AccessKind::kWrite); }
void tandem_emulator_write4(const void* address) { check(address, 4, AccessKind::kWrite); }
void tandem_emulator_write8(const void* address) { check(address, 8, AccessKind::kWrite); }
void tandem_emulator_write16(const void* address) { check(address, 16, AccessKind::kWrite); }
void tandem_emulator_write_range(const void* address, size_t bytes) {
  check(address, bytes, AccessKind::kWrite);
}

void tandem_emulator_ignore() {}

void* tandem_emulator_memmove(void* target, const void* source, size_t bytes) {
  if (bytes == 0) return target;
  check(source, bytes, AccessKind::kRead);
  check(target, bytes, AccessKind::kWrite);
  return std::memmove(target, source, bytes);
}

void* tandem_emulator_memset(void* target, int value, size_t bytes) {
  if (bytes == 0) return target;
  check(target, bytes, AccessKind::kWrite);
  return std::memset(target, value, bytes);
}

[[noreturn]] void tandem_emulator_misaligned(const void* record, const void* address) {
  const auto& finding = *static_cast<const Misalignment*>(record);
  running.instruction = call_before(__builtin_return_address(0));
  kernel_fault("uses the misaligned address {} for {}, which needs a multiple of {}", address,
               finding.type->name(), 1U << finding.log2_alignment);
}

[[noreturn]] void tandem_emulator_bad_index(const void* record, int64_t index) {
  const auto& finding = *static_cast<const BadIndex*>(record);
  const bool is_int = finding.index_type->info == (5 << 1 | 1);
  running.instruction = call_before(__builtin_return_address(0));
  kernel_fault("uses index {} of {}, out of bounds", is_int ? static_cast<int32_t>(index) : index,
               finding.array_type->name());
}

}  // extern "C"

}  // namespace tandem::emulator
