// A test double that is preloaded into ranks. SIGUSR2 makes the thread that gets it hang for ever,
// once it holds no mutex: storage and devices hang outside those that clients' errors pass through.
// On the rank in SABOTAGE_RANK, each call named in SABOTAGE_CALL is slow, and touches
// SABOTAGE_MARK: "index" is opening a weight file's header, "read" is mapping its data, and "init"
// and "finalize" are MPI_Init_thread and MPI_Finalize, which hang for ever.
// With "trace", nothing is slow, and the offset and size of each mapped window go into that file.

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "util/linux_calls.hpp"

namespace {

constexpr useconds_t kDelay = 300'000;

std::string_view setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

[[gnu::tls_model("initial-exec")]] thread_local std::atomic<int> mutexes_held;
[[gnu::tls_model("initial-exec")]] thread_local std::atomic<bool> must_hang;

void hang() {
  for (;;) pause();
}

void hang_when_unlocked(int /*signal*/) {
  must_hang = true;
  if (mutexes_held == 0) hang();
}

void count_unlock() {
  if (mutexes_held > 0) --mutexes_held;  // timed locks are not counted
  if (must_hang && mutexes_held == 0) hang();
}

bool chosen(std::string_view call) {
  return setting("SABOTAGE_CALL") == call &&
         setting("SABOTAGE_RANK") == setting("OMPI_COMM_WORLD_RANK");
}

bool sabotaged(std::string_view call) {
  if (!chosen(call)) return false;
  close(creat(std::getenv("SABOTAGE_MARK"), 0600));
  usleep(kDelay);
  return true;
}

template <typename Function>
Function* original(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

[[gnu::constructor]] void listen_for_orders() { std::signal(SIGUSR2, hang_when_unlocked); }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility push(default)
extern "C" {

int pthread_mutex_lock(pthread_mutex_t* mutex) noexcept {
  static const auto lock = original<int(pthread_mutex_t*)>("pthread_mutex_lock");
  ++mutexes_held;
  return lock(mutex);
}

int pthread_mutex_trylock(pthread_mutex_t* mutex) noexcept {
  static const auto try_lock = original<int(pthread_mutex_t*)>("pthread_mutex_trylock");
  ++mutexes_held;
  const int error = try_lock(mutex);
  if (error != 0) count_unlock();
  return error;
}

int pthread_mutex_unlock(pthread_mutex_t* mutex) noexcept {
  static const auto unlock = original<int(pthread_mutex_t*)>("pthread_mutex_unlock");
  const int error = unlock(mutex);
  count_unlock();
  return error;
}

ssize_t pread(int file, void* to, size_t bytes, off_t offset) {
  constexpr off_t kHeaderOffset = 8;
  if (offset == kHeaderOffset) sabotaged("index");
  return original<decltype(pread)>("pread")(file, to, bytes, offset);
}

int madvise(void* address, size_t bytes, int advice) noexcept {
  if (advice == MADV_POPULATE_READ) sabotaged("read");
  return original<int(void*, size_t, int)>("madvise")(address, bytes, advice);
}

void* mmap(void* address, size_t bytes, int access, int flags, int file, off_t offset) noexcept {
  if (access == PROT_READ && flags == MAP_PRIVATE && chosen("trace")) {
    const int trace = open(std::getenv("SABOTAGE_MARK"), O_WRONLY | O_CREAT | O_APPEND, 0600);
    dprintf(trace, "%ld %zu\n", offset, bytes);
    close(trace);
  }
  return original<void*(void*, size_t, int, int, int, off_t)>("mmap")(address, bytes, access, flags,
                                                                      file, offset);
}

int MPI_Init_thread(int* count, char*** words, int wanted, int* provided) {
  if (sabotaged("init")) hang();
  return original<decltype(MPI_Init_thread)>("MPI_Init_thread")(count, words, wanted, provided);
}

int MPI_Finalize() {
  if (sabotaged("finalize")) hang();
  return original<decltype(MPI_Finalize)>("MPI_Finalize")();
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
