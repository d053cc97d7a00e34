#ifndef TANDEM_C10D_SHM_CHANNEL_CACHE_LINE_H_
#define TANDEM_C10D_SHM_CHANNEL_CACHE_LINE_H_

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "tandem/c10d/operation.h"

namespace tandem::c10d::shm {

inline constexpr size_t kCacheLine = 64;

// Starts to fetch a line for writing, which takes it from all other caches.
inline void Claim(const void* line) {
#ifdef __x86_64__
  // The builtin gives a fetch for reading, unless the build names a processor.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(line)));
#else
  __builtin_prefetch(line, /*rw=*/1);
#endif
}

// Whether the sole reader of a shared line should also write to it.
//
// A line that was only read stays in both cores' caches, and its writer must
// revoke that copy before it can fill it again. On AMD's cores that takes four
// times as long as fetching a line that the reader has written to. On Intel's,
// the write slows an operation by a tenth. Ranks need not agree on this.
inline bool ReadersShouldWrite() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Copies out of shared bytes that no one else will read, and may spoil them.
inline void Take(std::byte* source, Bytes target) {
  size_t done = 0;
  if (ReadersShouldWrite()) {
    for (; done + kCacheLine <= target.size(); done += kCacheLine) {
      std::memcpy(target.data() + done, source + done, kCacheLine);
      *static_cast<volatile std::byte*>(source + done) = {};
    }
  }
  std::copy(source + done, source + target.size(), target.begin() + done);
}

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_CHANNEL_CACHE_LINE_H_
