// Implements core/futex.h. The calls leave out FUTEX_PRIVATE_FLAG, so that they
// work on memory that processes share.

#include "tandem/core/futex.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace tandem::internal {

void FutexWait(const std::atomic<uint32_t>& word, uint32_t expected,
               Deadline deadline) {
  const timespec timeout = absl::ToTimespec(deadline.Remaining());
  syscall(SYS_futex, &word, FUTEX_WAIT, expected,
          deadline == Deadline::Never() ? nullptr : &timeout);
}

void FutexWakeAll(const std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX);
}

}  // namespace tandem::internal
