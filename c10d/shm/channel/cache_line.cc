#include "tandem/c10d/shm/channel/cache_line.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "absl/time/time.h"
#include "hwy/cache_control.h"
#include "tandem/core/deadline.h"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "c10d/shm/channel/cache_line.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::c10d::shm::
    HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Copies `lines` cache lines, and overwrites the first byte of each source
// line. Wide vectors matter here: the fewer instructions a line takes, the more
// lines the core fetches at once.
void CopyAndDirtyLines(uint8_t* source, uint8_t* target, size_t lines) {
  const hn::CappedTag<uint8_t, kCacheLine> bytes;
  for (; lines > 0; --lines, source += kCacheLine, target += kCacheLine) {
    HWY_UNROLL(4)
    for (size_t i = 0; i < kCacheLine; i += hn::Lanes(bytes)) {
      hn::StoreU(hn::LoadU(bytes, source + i), bytes, target + i);
    }
    *static_cast<volatile uint8_t*>(source) = 0;
  }
}

// Copies `lines` cache lines to an aligned `target`, with stores that bypass
// the caches.
void StreamLines(const uint8_t* source, uint8_t* target, size_t lines) {
  const hn::CappedTag<uint8_t, kCacheLine> bytes;
  for (size_t i = 0; i < lines * kCacheLine; i += hn::Lanes(bytes)) {
    hn::Stream(hn::LoadU(bytes, source + i), bytes, target + i);
  }
  hwy::FlushStream();
}

}  // namespace
}  // namespace tandem::c10d::shm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::c10d::shm {

HWY_EXPORT(CopyAndDirtyLines);
HWY_EXPORT(StreamLines);

namespace {

// A shorter copy never bypasses the caches: the time to reach memory would
// outweigh the gain.
constexpr size_t kMinStreamedBytes = size_t{16} << 10;

// Acts as memcpy, but writes the whole cache lines of `target` with
// StreamLines.
void CopyPastCaches(const std::byte* source, Bytes target) {
  const size_t head = std::min(
      -reinterpret_cast<uintptr_t>(target.data()) % kCacheLine, target.size());
  const size_t lines = (target.size() - head) / kCacheLine;
  const size_t tail = head + lines * kCacheLine;
  std::memcpy(target.data(), source, head);
  HWY_DYNAMIC_DISPATCH(StreamLines)
  (reinterpret_cast<const uint8_t*>(source + head),
   reinterpret_cast<uint8_t*>(target.data() + head), lines);
  std::memcpy(target.data() + tail, source + tail, target.size() - tail);
}

}  // namespace

void CopyForManyReaders(const std::byte* source, Bytes target) {
  if (ReadersShouldDirtyLines() && target.size() >= kMinStreamedBytes) {
    return CopyPastCaches(source, target);
  }
  std::memcpy(target.data(), source, target.size());
}

void CopyToTensor(const std::byte* source, Bytes target) {
  // Taking lines back from distant readers runs at under 2 GB/s, and a copy
  // otherwise at 8 GB/s or more. This limit is 4 GB/s.
  constexpr size_t kTimedBytes = size_t{8} << 10;
  constexpr absl::Duration kSlowTime = absl::Microseconds(2);
  if (ReadersShouldDirtyLines() &&
      target.size() >= kTimedBytes + kMinStreamedBytes) {
    const Stopwatch stopwatch;
    std::memcpy(target.data(), source, kTimedBytes);
    source += kTimedBytes;
    target.remove_prefix(kTimedBytes);
    if (stopwatch.Elapsed() > kSlowTime) return CopyPastCaches(source, target);
  }
  std::memcpy(target.data(), source, target.size());
}

void CopyAndDirtySource(std::byte* source, Bytes target) {
  const size_t lines =
      ReadersShouldDirtyLines() ? target.size() / kCacheLine : 0;
  if (lines > 0) {
    HWY_DYNAMIC_DISPATCH(CopyAndDirtyLines)
    (reinterpret_cast<uint8_t*>(source),
     reinterpret_cast<uint8_t*>(target.data()), lines);
  }
  const size_t done = lines * kCacheLine;
  std::memcpy(target.data() + done, source + done, target.size() - done);
}

}  // namespace tandem::c10d::shm
#endif
