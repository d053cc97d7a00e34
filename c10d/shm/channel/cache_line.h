// Helpers that control how cache lines of shared memory move between cores.
// They affect only speed.

#ifndef TANDEM_C10D_SHM_CHANNEL_CACHE_LINE_H_
#define TANDEM_C10D_SHM_CHANNEL_CACHE_LINE_H_

#include <cstddef>

#include "tandem/c10d/operation.h"

namespace tandem::c10d::shm {

// The size of a cache line, in bytes.
inline constexpr size_t kCacheLine = 64;

// Cores fetch cache lines in adjacent pairs, so data that different cores write
// must lie this many bytes apart to avoid false sharing.
inline constexpr size_t kCacheLinePair = 128;

// Starts to fetch a cache line for writing, which removes it from the caches of
// all other cores. A later store to the line then need not wait for that.
inline void PrefetchForWrite(const void* line) {
#ifdef __x86_64__
  // On x86 the builtin compiles to a prefetch for reading, unless the build
  // targets a specific processor.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(line)));
#else
  __builtin_prefetch(line, /*rw=*/1);
#endif
}

// Returns whether, on this processor, the only reader of a shared cache line
// should write to the line after reading it.
//
// A line that was only read stays in both cores' caches, and its writer must
// invalidate the reader's copy before it can refill the line. On AMD's cores
// that takes four times as long as fetching a line that the reader has written
// to. On Intel's cores the extra write slows an operation by a tenth. Ranks
// need not agree on the answer.
inline bool ReadersShouldDirtyLines() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Copies target.size() bytes from the shared memory at `source`. If
// ReadersShouldDirtyLines(), it also overwrites one byte in each whole cache
// line of the source, so the caller must be the only reader of those bytes.
void CopyAndDirtySource(std::byte* source, Bytes target);

// Copies target.size() bytes to a shared buffer that several ranks will read,
// so that none can dirty it. If ReadersShouldDirtyLines(), a large copy
// therefore bypasses the caches, which is faster than taking each line back
// from its last readers.
void CopyForManyReaders(const std::byte* source, Bytes target);

// Copies target.size() bytes to a user's tensor. Peers may have read that in
// place, as when a rank passes on what it receives, and so hold its lines. So
// if ReadersShouldDirtyLines(), this times the start of a large copy, and
// bypasses the caches for the rest if that was slow.
void CopyToTensor(const std::byte* source, Bytes target);

}  // namespace tandem::c10d::shm

#endif  // TANDEM_C10D_SHM_CHANNEL_CACHE_LINE_H_
