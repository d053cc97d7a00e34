#include "tandem/c10d/shm/channel/cache_line.h"

#include <cstdint>
#include <cstring>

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

}  // namespace
}  // namespace tandem::c10d::shm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::c10d::shm {

HWY_EXPORT(CopyAndDirtyLines);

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
