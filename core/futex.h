// Sleeping on a word of memory, which may be shared between processes.
// std::atomic::wait offers neither that nor a deadline.

#ifndef TANDEM_CORE_FUTEX_H_
#define TANDEM_CORE_FUTEX_H_

#include <atomic>
#include <cstdint>

#include "tandem/core/deadline.h"

namespace tandem::internal {

// Sleeps if `word` holds `expected`, until a wake-up or `deadline`. May return
// spuriously.
void FutexWait(const std::atomic<uint32_t>& word, uint32_t expected,
               Deadline deadline);

void FutexWakeAll(const std::atomic<uint32_t>& word);

}  // namespace tandem::internal

#endif  // TANDEM_CORE_FUTEX_H_
