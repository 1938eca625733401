#pragma once

// Numbers that the headers of older distributions lack. Callers cope with a kernel that does too.

#include <sys/mman.h>
#include <sys/syscall.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif
#ifndef SYS_pidfd_send_signal
#define SYS_pidfd_send_signal 424  // NOLINT(readability-identifier-naming)
#endif
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434  // NOLINT(readability-identifier-naming)
#endif
#ifndef SYS_pidfd_getfd
#define SYS_pidfd_getfd 438  // NOLINT(readability-identifier-naming)
#endif
#ifndef SYS_close_range
#define SYS_close_range 436  // NOLINT(readability-identifier-naming)
#endif
