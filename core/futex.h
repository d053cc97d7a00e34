// Sleeping on a word of memory, with Linux's futex. The word may be shared
// between processes, and the sleep has a deadline; std::atomic::wait offers
// neither.

#ifndef TANDEM_CORE_FUTEX_H_
#define TANDEM_CORE_FUTEX_H_

#include <atomic>
#include <cstdint>

#include "tandem/core/deadline.h"

namespace tandem::internal {

// Sleeps until FutexWakeAll is called on `word` or `deadline` passes. Returns
// at once unless `word` holds `expected`, and may return spuriously.
void FutexWait(const std::atomic<uint32_t>& word, uint32_t expected,
               Deadline deadline);

// Wakes every thread, of any process, that is in FutexWait on `word`.
void FutexWakeAll(const std::atomic<uint32_t>& word);

}  // namespace tandem::internal

#endif  // TANDEM_CORE_FUTEX_H_
